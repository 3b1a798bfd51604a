package main

import (
	"cmp"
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

// A step is the part of a transfer that one account's shard does.
type step struct {
	Op       string
	Transfer transfer
}

const (
	debit  = "debit"  // on From's shard: take the money
	credit = "credit" // on To's shard: add the money
	refuse = "refuse" // on From's shard: note that the money was lacking
)

// A receipt is a step's result.
type receipt struct{ Balance int64 }

// A question asks for the balance of one Account, or with none for the sum of those of some Accounts.
type question struct {
	Account  string
	Accounts statedb.Range
}

const (
	errFunds   = shard.Rejection("the account lacks the money")
	errDone    = shard.Rejection("the transfer has been made")
	errRefused = shard.Rejection("insufficient funds")
	errReused  = shard.Rejection("the id was used for another transfer")
)

// A record is kept for good for each transfer, with the account that pays, or for a deposit with
// the one that is paid.
type record struct {
	Transfer transfer
	Refused  bool
}

// Each key starts with an account, so that a split keeps the account's keys together.
var (
	balances = statedb.NewTable[int64]("balances")
	records  = statedb.NewTable[record]("records")
)

// A book is the logic of each shard of accounts. A step that it rejects stops the whole transfer.
type book struct{}

func (book) Apply(tx *statedb.Tx, s step, _ shard.Stamp) (receipt, error) {
	t := s.Transfer
	if s.Op != credit || t.From == "" {
		if err := recordOnce(tx, record{t, s.Op == refuse}); err != nil {
			return receipt{}, err
		}
	}
	switch s.Op {
	case debit:
		return add(tx, t.From, -t.Amount)
	case credit:
		return add(tx, t.To, t.Amount)
	case refuse:
		return receipt{}, nil
	}
	return receipt{}, fmt.Errorf("unknown step %q", s.Op)
}

// recordOnce rejects a transfer that has a record, and says how that ended.
func recordOnce(tx *statedb.Tx, r record) error {
	t := r.Transfer
	key := statedb.Key(cmp.Or(t.From, t.To), t.From, t.ID)
	switch old, found := records.Get(tx, key); {
	case !found:
		records.Set(tx, key, r)
		return nil
	case old.Transfer != t:
		return errReused
	case old.Refused:
		return errRefused
	}
	return errDone
}

func add(tx *statedb.Tx, account string, amount int64) (receipt, error) {
	balance, _ := balances.Get(tx, account)
	if balance += amount; balance < 0 {
		return receipt{}, errFunds
	}
	balances.Set(tx, account, balance)
	return receipt{balance}, nil
}

func (book) Query(view *statedb.View, q question) (sum int64, err error) {
	if q.Account != "" {
		sum, _ = balances.Get(view, q.Account)
		return sum, nil
	}
	for _, balance := range balances.Scan(view, q.Accounts) {
		sum += balance
	}
	return sum, nil
}

// IsLong lets a scan run beside the shard's commands.
func (book) IsLong(q question) bool { return q.Account == "" }
