package kv

import (
	"errors"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/multishard"
)

// attemptLocked goes on with a transaction on one slot that has met a lock.
func (p *Pending) attemptLocked(s host.Shard, locked lockedError) error {
	if !p.logged && p.oneKey {
		again := *p
		again.setView(func(v *view) { v.passes = locked.number })
		again.waiting = true
		err := p.store.keys.WhileLocked(p.ctx, p.outcome.Shard, func() error { return again.attempt(s) })
		p.outcome = again.outcome
		return err
	}
	// As a transaction it gets a place in the lock's queue. The host's table of results has the
	// refusal under its ID, so a retry comes here too, and the shard's receipts make it count once.
	t := multishard.Transaction{Parts: []multishard.Part{{Key: p.key, Command: p.request}}}
	if p.logged {
		p.store.passSequence(locked.number)
		t.ID, t.SinceShard = p.id, p.sinceOf
	}
	ended, err := p.store.transact(p.ctx, t, p.writes)
	if err != nil {
		return err
	}
	p.outcome.Shard, p.outcome.Index = ended.Shard, ended.Index
	d := newDecoder(ended.Results[0])
	if err := d.status(); err != nil {
		return err
	}
	return p.decode(&d)
}

// Blocked waits for the answer to the transaction's first attempt, and reports whether [Pending.Wait]
// may have to wait for another transaction. A caller that waits for several can then leave this one
// to another goroutine.
func (p *Pending) Blocked() bool {
	if p.across != nil {
		return true
	}
	if p.first == nil {
		return false
	}
	reply, err := p.first.Wait()
	return err == nil && len(reply) > 0 && reply[0] == statusLocked
}

func isLocked(err error) (lockedError, bool) {
	if err == nil {
		return lockedError{}, false
	}
	return errors.AsType[lockedError](err)
}
