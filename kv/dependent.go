package kv

import (
	"context"
	"fmt"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

// A transaction that copies a key to another slot, or chains operations across slots, takes two
// rounds. The first locks its keys and fetches them. This host then runs the operations as a shard
// would, and the second round gives each shard its changes.

// A fetchedKey is a key as its shard had it when it was locked.
type fetchedKey struct {
	txnRecord
	absentToken uint64
}

// fetches returns a transaction for each share, with its guards and a read of each of its keys.
func (p *spread) fetches() []ops.Txn {
	fetches, places := make([]ops.Txn, len(p.shares)), map[string]int{}
	fetch := func(key []byte, withValue bool) {
		t := &fetches[p.places[ops.Slot(key)]]
		i, seen := places[string(key)]
		if !seen {
			i, places[string(key)] = len(t.Ops), len(t.Ops)
			t.Ops = append(t.Ops, ops.Op{Kind: ops.Stat, Key: key})
		}
		if withValue {
			t.Ops[i].Kind = ops.Get
		}
	}
	for i := range p.txn.Ops {
		o := &p.txn.Ops[i]
		if fetch(o.Key, needsValue(o)); o.Kind == ops.Copy {
			fetch(o.Value, true)
		}
	}
	for i := range fetches {
		fetches[i].Guards = p.shares[i].txn.Guards
	}
	return fetches
}

func (p *spread) partsOfFetches(fetches []ops.Txn) ([]multishard.Part, error) {
	parts := make([]multishard.Part, len(fetches))
	for i := range fetches {
		if _, err := fetches[i].Check(); err != nil {
			return nil, err
		}
		parts[i] = multishard.Part{Key: ops.SlotKey(p.shares[i].slot), Command: encodeTxn(&fetches[i], view{})}
		parts[i].Command[0] = typeFetch
	}
	return parts, nil
}

func (p *spread) fetchAndStore(ctx context.Context) (ops.Outcome, error) {
	fetches := p.fetches()
	parts, err := p.partsOfFetches(fetches)
	if err != nil {
		return ops.Outcome{}, err
	}
	outcome, replies, err := p.transact(ctx, multishard.Transaction{Parts: parts, Then: func(fetched [][]byte) [][]byte {
		commands, _ := p.stores(fetches, fetched)
		return commands
	}})
	if err != nil {
		return outcome, err
	}
	// The first share's reply brings back the results, so that a retry through another host gets them too.
	lastVersions := make([]uint64, len(replies))
	var d decoder
	for i := len(replies) - 1; i >= 0; i-- {
		d = newDecoder(replies[i])
		d.require(d.byte() == statusOK)
		lastVersions[i] = d.Uint()
	}
	d.require(d.byte() == statusOK)
	outcome.Time, outcome.Results = d.time(), make([]ops.Result, len(p.txn.Ops))
	d.require(d.upTo(ops.MaxOps) == len(p.txn.Ops) && len(replies) == len(p.shares))
	for i := 0; i < len(p.txn.Ops) && d.Err() == nil; i++ {
		r, last := d.result(), lastVersions[p.places[ops.Slot(p.txn.Ops[i].Key)]]
		if r.Version = realVersion(r.Version, last); p.txn.Ops[i].Kind == ops.Watch {
			r.N = int64(realVersion(uint64(r.N)>>1, last)<<1 | uint64(r.N)&1)
		}
		outcome.Results[i] = r
	}
	if err := d.finish(); err != nil {
		return ops.Outcome{}, fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, err)
	}
	return outcome, nil
}

// stores runs the operations on what was fetched, and returns each share's typeStore, and whether
// none failed. It returns nil, which aborts the transaction, if the replies make no sense.
func (p *spread) stores(fetches []ops.Txn, replies [][]byte) (commands [][]byte, succeeds bool) {
	x := &execution{
		m: &machine{db: p.store.db}, txn: ops.Txn{Ops: p.txn.Ops, Partial: p.txn.Partial}, version: firstPlaceholder, fetched: map[string]fetchedKey{},
	}
	for i, reply := range replies {
		d := newDecoder(reply)
		d.require(d.byte() == statusOK)
		x.time = max(x.time, d.time())
		results := make([]ops.Result, d.upTo(ops.MaxOps))
		for j := range results {
			results[j] = d.result()
		}
		if len(results) != len(fetches[i].Ops) {
			return nil, false
		}
		for j, r := range results {
			c := txnRecord{record: record{r.Version, r.Expires, r.Value}, size: int(r.N)}
			x.fetched[string(fetches[i].Ops[j].Key)] = fetchedKey{c, d.Uint()}
		}
		if d.finish() != nil {
			return nil, false
		}
	}
	failure := x.evaluate()
	if failure != nil {
		var err error
		if x.reply, err = x.refuse(failure); err != nil {
			return nil, false
		}
		x.changes = nil
	}
	commands = make([][]byte, len(p.shares))
	for i, memo := 0, x.reply; i < len(commands); i, memo = i+1, nil {
		commands[i] = appendBytes(appendNumbers([]byte{typeStore}, x.version-firstPlaceholder), memo)
	}
	for i := range x.changes {
		c := &x.changes[i]
		c.alive = x.fetched[string(c.key)].version != 0
		place := p.places[ops.Slot(c.key)]
		commands[place] = appendChange(commands[place], c)
	}
	return commands, failure == nil
}
