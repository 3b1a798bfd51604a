package main

import (
	"encoding/binary"
	"encoding/json"
	"fmt"

	"github.com/rafthost/raft-host/shard"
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

// A question asks for the balances whose keys start with Prefix, or for what is owed.
type question struct {
	Prefix string
	Owed   bool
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

// Names hold no '/', so one account's prefix is never another's.
func balanceKey(account string) string { return "balance/" + account + "/" }
func owedKey(t transfer) string        { return "owed/" + t.From + "/" + t.ID }

// A book is one shard's accounts. Its storage has the rest of shard.DurableLogic.
type book struct{ *storage }

func (b book) Apply(s step, _ shard.Stamp) (receipt, error) {
	t := s.Transfer
	switch s.Op {
	case debit:
		return b.once("debit/"+t.From+"/"+t.ID, t, t.From, -t.Amount)
	case credit:
		return b.once("credit/"+t.To+"/"+t.From+"/"+t.ID, t, t.To, t.Amount)
	case settle:
		return receipt{}, b.delete(owedKey(t))
	}
	// Only a newer build sends another step. Stopping is better than diverging.
	return receipt{}, fmt.Errorf("unknown step %q", s.Op)
}

// once changes a balance, unless the record under key says that it has been tried.
func (b book) once(key string, t transfer, account string, change int64) (receipt, error) {
	stored, err := b.get(key)
	if err != nil {
		return receipt{}, err
	}
	r := record{Transfer: t}
	if stored != nil {
		if err = json.Unmarshal(stored, &r); err == nil && r.Transfer != t {
			err = errReused
		}
		return r.Receipt, err
	}
	if stored, err = b.get(balanceKey(account)); err != nil {
		return receipt{}, err
	}
	balance, _ := binary.Varint(stored)
	r.Receipt.Refused = balance+change < 0
	if stored, err = json.Marshal(r); err != nil {
		return receipt{}, err
	}
	if err := b.set(key, stored); err != nil || r.Receipt.Refused {
		return r.Receipt, err
	}
	if change < 0 {
		if err := b.set(owedKey(t), stored); err != nil {
			return receipt{}, err
		}
	}
	return r.Receipt, b.set(balanceKey(account), binary.AppendVarint(nil, balance+change))
}

// maxOwed keeps an answer small. The rest is found once these are settled.
const maxOwed = 1000

func (b book) Query(q question) (s statement, err error) {
	if q.Owed {
		err = b.scan("owed/", func(value []byte) (bool, error) {
			var r record
			err := json.Unmarshal(value, &r)
			s.Owed = append(s.Owed, r.Transfer)
			return len(s.Owed) < maxOwed, err
		})
		return s, err
	}
	err = b.scan(q.Prefix, func(value []byte) (bool, error) {
		balance, _ := binary.Varint(value)
		s.Sum += balance
		return true, nil
	})
	return s, err
}
