package kv

import (
	"bytes"
	"errors"
	"time"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// A transaction across slots has a part for each. Its command is a typeTxn, a typeFlush, or one of
//
//	typeFetch   as typeTxn. It locks every key for writing, and each op's token follows the reply.
//	typeStore   versions, memo, changes. The reply is statusOK, the last version before them, and the memo.
//
// An effect is a typeFlush, or typeStore and changes. A change is
//
//	key, operation:1, alive:1, version, expiry, value
//
// In a typeStore command, the nth new version is firstPlaceholder+n.

// firstPlaceholder is above every real version, and leaves room for the bit of a token.
const firstPlaceholder = 1<<63 - 1<<32

// A partMachine is a replica as its participant sees it.
type partMachine struct{ x *execution }

func (p partMachine) Keys() router.Range {
	return p.x.m.keys()
}

// Prepare gives out the versions at once, since the caller is told them before the commit.
func (p partMachine) Prepare(part multishard.Part, _ bool, _ shard.Stamp) (multishard.Prepared, error) {
	d := newDecoder(part.Command)
	switch kind := d.byte(); kind {
	case typeTxn, typeFetch:
		d.view()
		return p.x.prepare(&d, kind == typeFetch)
	case typeStore:
		return p.x.prepareStore(&d)
	case typeFlush:
		if slots := d.span(); d.finish() == nil && !p.x.m.covers(slots) {
			return multishard.Prepared{Refused: true, Result: []byte{statusWrongRange}}, nil
		}
		return multishard.Prepared{Locks: []multishard.Lock{allKeys}, Result: []byte{statusOK}, Effect: bytes.Clone(part.Command)}, d.err()
	}
	return multishard.Prepared{}, errMalformed
}

func (x *execution) prepare(d *decoder, fetch bool) (done multishard.Prepared, err error) {
	requestBytes := len(d.Unread())
	if x.slot, err = d.txn(&x.txn); err != nil {
		return done, err
	}
	if !x.m.holds(x.slot) {
		return done, errMalformed
	}
	x.begin(view{})
	if done.Locks, err = x.locks(fetch); err != nil {
		return done, err
	}
	if err = x.evaluate(); err == nil {
		err = x.admit(requestBytes)
	}
	if err != nil {
		reply, err := x.refuse(err)
		done.Refused, done.Result = true, bytes.Clone(reply)
		return done, err
	}
	done.Result = bytes.Clone(x.reply)
	for i := 0; fetch && i < len(x.txn.Ops); i++ {
		token, err := x.absentToken(x.txn.Ops[i].Key)
		if done.Result = appendNumbers(done.Result, token); err != nil {
			return done, err
		}
	}
	if len(x.changes) > 0 {
		x.m.version, done.Effect = x.version, []byte{typeStore}
		expiring := map[string]bool{}
		for _, l := range done.Locks {
			if l.Note != 0 {
				expiring[l.Key] = true
			}
		}
		for i := range x.changes {
			x.changes[i].alive = expiring[string(x.changes[i].key)]
			done.Effect = appendChange(done.Effect, &x.changes[i])
		}
	}
	return done, nil
}

// locks takes a key that expires for writing even if it is only read. Others must not see it
// expire before the transaction, which saw it alive, has ended.
func (x *execution) locks(writeAll bool) (locks []multishard.Lock, err error) {
	var places map[string]int
	if len(x.txn.Guards)+len(x.txn.Ops) > 1 {
		places = map[string]int{}
	}
	for key, write := range eachLock(&x.txn) {
		if i, seen := places[string(key)]; seen {
			locks[i].Write = locks[i].Write || write
			continue
		}
		l := multishard.Lock{Key: string(key), Write: write || writeAll}
		if x.m.sweep.due != 0 { // or else no key expires
			c, err := x.stat(key)
			if err != nil {
				return nil, err
			}
			l.Note, l.Write = uint64(c.expires), l.Write || c.expires != 0
		}
		if places != nil {
			places[l.Key] = len(locks)
		}
		locks = append(locks, l)
	}
	return locks, nil
}

// prepareStore needs no locks beyond those of the typeFetch before it.
func (x *execution) prepareStore(d *decoder) (done multishard.Prepared, err error) {
	m := x.m
	versions, memo := d.upTo(ops.MaxOps), d.Bytes()
	if len(memo) > 0 && memo[0] != statusOK {
		return multishard.Prepared{Refused: true, Result: bytes.Clone(memo)}, d.finish()
	}
	done.Result = append(appendNumbers([]byte{statusOK}, m.version), memo...)
	if d.More() {
		done.Effect = []byte{typeStore}
	}
	for d.More() {
		c := d.change()
		c.version = realVersion(c.version, m.version)
		d.require(m.holds(ops.Slot(c.key)))
		done.Effect = appendChange(done.Effect, &c)
	}
	m.version += uint64(versions)
	return done, d.err()
}

// realVersion replaces a placeholder.
func realVersion(version, last uint64) uint64 {
	if version >= firstPlaceholder {
		return last + version - firstPlaceholder
	}
	return version
}

func appendChange(b []byte, c *change) []byte {
	b = append(appendBytes(b, c.key), byte(c.op), bit(c.alive))
	return appendBytes(appendNumbers(b, c.version, uint64(c.expires)), c.value)
}

func (d *decoder) change() change {
	c := change{key: d.Bytes(), op: ops.Kind(d.byte()), alive: d.flag()}
	c.record = record{version: d.Uint(), expires: d.time(), value: d.Bytes()}
	c.size = len(c.value)
	return c
}

func (p partMachine) Commit(effects [][]byte, _ shard.Stamp) error {
	m := p.x.m
	if m.history != nil {
		// One command can commit several transactions, and their events must not look like one's.
		m.history.at.Time = m.history.at.Time.Add(time.Microsecond)
	}
	for _, effect := range effects {
		var err error
		if d := newDecoder(effect); d.byte() == typeFlush {
			err = errors.Join(m.flush(d.span()), d.finish())
		} else {
			err = p.x.commit(&d)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// commit stages the changes of one slot.
func (x *execution) commit(d *decoder) error {
	m := x.m
	// Stamps and deletions take a new version, since other keys have changed since the vote.
	x.changes, x.version = x.changes[:0], m.version
	for d.More() {
		c := d.change()
		if x.slot = ops.Slot(c.key); c.version == 0 || c.expires != 0 {
			x.version = m.version + 1
		}
		if c.version == 0 || m.sweep.due != 0 {
			x.key = appendDataKey(x.key[:0], x.slot, c.key)
			if err := m.getRecord(x.key, func(r record) { c.indexed, c.stored = r.expires, storedValue{true, len(r.value)} }); err != nil {
				return err
			}
		}
		x.changes = append(x.changes, c)
	}
	if err := d.err(); err != nil {
		return err
	}
	return x.stage()
}
