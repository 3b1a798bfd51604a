package kv

import (
	"errors"
	"fmt"
	"iter"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

// The name of a lock is the user's key. Its note is when the key expires, if it does.

var allKeys = multishard.Lock{Range: true, Write: true}

// A lockedError means that a request met a transaction's lock, and did nothing. For a read, number
// is that of the shard's newest lock. For a write it is the sequence that a new one must pass.
type lockedError struct{ number uint64 }

func (lockedError) Error() string { return multishard.ErrLocked.Error() }
func (lockedError) Unwrap() error { return multishard.ErrLocked }

// eachLock yields the locks that a transaction needs, some perhaps more than once.
func eachLock(t *ops.Txn) iter.Seq2[[]byte, bool] {
	return func(yield func(key []byte, write bool) bool) {
		for i := range t.Guards {
			if !yield(t.Guards[i].Key, false) {
				return
			}
		}
		for i := range t.Ops {
			if o := &t.Ops[i]; !yield(o.Key, o.Kind.Writes()) || o.Kind == ops.Copy && !yield(o.Value, false) {
				return
			}
		}
	}
}

// hasLocks is all that a request pays while no transaction is under way.
func (m *machine) hasLocks() bool {
	return m.participant != nil && !m.participant.Idle() || m.frozenLocks != nil
}

func (m *machine) writers(keys multishard.Lock) iter.Seq[multishard.Holding] {
	if m.frozen != nil {
		return m.frozenLocks.Writers(keys)
	}
	return m.participant.Writers(keys)
}

// blocksRead reports whether a query must wait before it reads some keys.
//
// A transaction whose lock is newer than the query cannot have been acknowledged before the query
// began, so a key may be read as it was before. Otherwise a stream of transactions could keep a read
// out for good. That does not hold once the key is due to expire, since the transaction may renew it.
func (m *machine) blocksRead(keys multishard.Lock, v view) bool {
	if v.stale {
		return false
	}
	for h := range m.writers(keys) {
		if v.passes == 0 || h.Number <= v.passes || h.Note != 0 && int64(h.Note) <= max(m.clock, v.now) {
			return true
		}
	}
	return false
}

// lockedRead is the answer to a query that must wait.
func (m *machine) lockedRead() []byte {
	var newest uint64
	for h := range m.writers(allKeys) {
		newest = max(newest, h.Number)
	}
	return appendNumbers([]byte{statusLocked}, newest)
}

// lockedWrite is the result of a command that must be sent again.
func (m *machine) lockedWrite(sequence uint64) []byte {
	m.participant.Stall(sequence)
	return appendNumbers([]byte{statusLocked}, m.participant.StalledUpTo())
}

// blocked returns the reply to a transaction on one slot that cannot run now, or nil.
func (m *machine) blocked(t *ops.Txn, v view, logged bool) []byte {
	for key, write := range eachLock(t) {
		switch l := (multishard.Lock{Key: string(key), Write: write}); {
		case logged && m.participant.Blocks(l):
			return m.lockedWrite(v.sequence)
		case !logged && m.blocksRead(l, v):
			return m.lockedRead()
		}
	}
	return nil
}

func (i interval) lock() multishard.Lock {
	return multishard.Lock{Key: string(i.from), End: string(i.end), Range: true}
}

func appendParticipantKey(b []byte, id shard.ID, name []byte) []byte {
	return append(appendShardID(append(b, prefixParticipant), id), name...)
}

func participantBounds(id shard.ID) *pebble.IterOptions {
	return &pebble.IterOptions{LowerBound: appendParticipantKey(nil, id, nil), UpperBound: appendParticipantKey(nil, id, []byte{0xff})}
}

func eachParticipantPair(r pebble.Reader, id shard.ID, use func(name, value []byte) error) error {
	return iterate(r, participantBounds(id), func(it *pebble.Iterator) error {
		for ok := it.First(); ok; ok = it.Next() {
			value, err := it.ValueAndErr()
			if err == nil {
				err = use(it.Key()[shardPrefixBytes:], value)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func (m *machine) ensureParticipant() *multishard.Participant {
	if m.participant == nil {
		m.participant = multishard.NewDurable()
		m.participant.Track(&m.db.transactions, m.id)
	}
	return m.participant
}

func (m *machine) dropParticipant() {
	m.participant = nil
	m.db.transactions.Forget(m.id)
}

func (m *machine) loadParticipant() error {
	m.dropParticipant()
	err := eachParticipantPair(m.pebble, m.id, func(name, value []byte) error { return m.ensureParticipant().Load(name, value) })
	if err != nil {
		return fmt.Errorf("reading the transactions of shard %d: %w", m.id, err)
	}
	return nil
}

func (m *machine) stageParticipant(id shard.ID, p *multishard.Participant) (err error) {
	if p == nil {
		return nil
	}
	var room [32]byte
	for name, value := range p.Unsaved() {
		if key := appendParticipantKey(room[:0], id, name); len(value) == 0 {
			err = errors.Join(err, m.writer().Delete(key, nil))
		} else {
			err = errors.Join(err, m.set(key, value, nil))
		}
	}
	return err
}

// restoreParticipant takes a pair of a snapshot.
func (m *machine) restoreParticipant(key, value []byte) error {
	if err := m.ensureParticipant().Load(key[1:], value); err != nil {
		return err
	}
	return m.set(appendParticipantKey(nil, m.id, key[1:]), value, nil)
}
