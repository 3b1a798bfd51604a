package main

import (
	"fmt"

	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/statedb"
)

// A transfer moves money between accounts. With no From it is a deposit. Its ID
// is the client's choice, and is the same in every retry.
type transfer struct {
	ID     string `json:"id"`
	From   string `json:"from"`
	To     string `json:"to"`
	Amount int64  `json:"amount"`
}

// A step is the part of a transfer that one shard does. Each can be repeated
// without effect, by any host, at any later time.
type step struct {
	Op       string
	Transfer transfer
}

const (
	debit  = "debit"  // on From's shard: take the money, and note that it is owed
	credit = "credit" // on To's shard: add the money
	settle = "settle" // on From's shard: drop the note
)

// A receipt is a step's result. Lack of funds is recorded, not rejected, so that
// a late copy of a refused transfer cannot succeed.
type receipt struct{ Refused bool }

// A question asks for the balance of one Account. With none, it asks for the sum of the
// balances of some Accounts, or for what they owe.
type question struct {
	Account  string
	Accounts statedb.Range
	Owed     bool
}

type statement struct {
	Sum  int64
	Owed []transfer
}

const errReused = shard.Rejection("the id was used for another transfer")

// A record is kept for good for each debit and credit.
type record struct {
	Transfer transfer
	Receipt  receipt
}

// Each key starts with an account, so that a split keeps the account's keys together.
var (
	balances = statedb.NewTable[int64]("balances")
	debits   = statedb.NewTable[record]("debits")
	credits  = statedb.NewTable[record]("credits")
	owed     = statedb.NewTable[transfer]("owed")
)

// A book is the logic of each shard of accounts.
type book struct{}

func (book) Apply(tx *statedb.Tx, s step, _ shard.Stamp) (receipt, error) {
	t := s.Transfer
	switch s.Op {
	case debit:
		return once(tx, debits, statedb.Key(t.From, t.ID), t, t.From, -t.Amount)
	case credit:
		return once(tx, credits, statedb.Key(t.To, t.From, t.ID), t, t.To, t.Amount)
	case settle:
		owed.Delete(tx, statedb.Key(t.From, t.ID))
		return receipt{}, nil
	}
	return receipt{}, fmt.Errorf("unknown step %q", s.Op)
}

// once changes a balance, unless the record under key says that it has been tried.
func once(tx *statedb.Tx, records statedb.Table[record], key string, t transfer, account string, change int64) (receipt, error) {
	if r, tried := records.Get(tx, key); tried && r.Transfer != t {
		return receipt{}, errReused
	} else if tried {
		return r.Receipt, nil
	}
	balance, _ := balances.Get(tx, account)
	r := receipt{Refused: balance+change < 0}
	if records.Set(tx, key, record{t, r}); r.Refused {
		return r, nil
	}
	if balances.Set(tx, account, balance+change); change < 0 {
		owed.Set(tx, key, t)
	}
	return r, nil
}

// maxOwed keeps an answer small. The rest is found once these are settled.
const maxOwed = 1000

func (book) Query(view *statedb.View, q question) (s statement, err error) {
	switch {
	case q.Account != "":
		s.Sum, _ = balances.Get(view, q.Account)
	case q.Owed:
		for _, t := range owed.Scan(view, q.Accounts) {
			if s.Owed = append(s.Owed, t); len(s.Owed) == maxOwed {
				break
			}
		}
	default:
		for _, balance := range balances.Scan(view, q.Accounts) {
			s.Sum += balance
		}
	}
	return s, nil
}

// IsLong keeps the scans from holding up transfers.
func (book) IsLong(q question) bool { return q.Account == "" }
