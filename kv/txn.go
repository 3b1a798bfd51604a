package kv

import (
	"bytes"
	"encoding/binary"
	"errors"
	"sync"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

const (
	// maxTouchedBytes bounds the values that one transaction reads and writes,
	// which small operations on large values would otherwise multiply.
	maxTouchedBytes = 64 << 20
	// maxEntryBytes does the same for the values and replies that one log entry's
	// transactions leave in memory. Past it, each may leave about its own size.
	maxEntryBytes = 128 << 20
	slackBytes    = 1 << 10
	// pooledOps and pooledReplyBytes bound the buffers that are kept for reuse.
	pooledOps        = 256
	pooledReplyBytes = 64 << 10
)

// An execution runs transactions, one at a time. A transaction's changes stay
// here until it can no longer be refused.
type execution struct {
	m    *machine
	txn  ops.Txn
	slot int
	// time is when keys count as expired, and now when they count as overdue.
	time, now int64
	version   uint64
	touched   int
	short     bool // it is a read that must leave large values to a view
	broken    bool // a condition of the latest op did not hold
	changes   []change
	byKey     map[string]int // places in changes; only for several ops
	key       []byte
	reply     []byte
	entry     entryLoad
	// fetched, unless nil, has every key that the transaction uses, in place of the machine.
	fetched map[string]fetchedKey
}

// entryLoad is what one log entry has produced. It takes no account of commits,
// which differ between replicas.
type entryLoad struct {
	index uint64
	bytes int
	// large has the size of each large value, which is staged once however
	// often it changes.
	large map[string]int
}

// admit accounts for the evaluated transaction, unless there is no room for it.
func (x *execution) admit(requestBytes int) error {
	load, size := &x.entry, len(x.reply)
	for i := range x.changes {
		c := &x.changes[i]
		if size += c.size; c.isLarge(c.owned) {
			size -= min(c.size, load.large[string(c.key)])
		}
	}
	if load.bytes > maxEntryBytes && size > requestBytes+slackBytes {
		return ops.ErrOverloaded
	}
	load.bytes += size
	for i := range x.changes {
		if c := &x.changes[i]; c.isLarge(c.owned) {
			if load.large == nil {
				load.large = map[string]int{}
			}
			load.large[string(c.key)] = c.size
		}
	}
	return nil
}

// A txnRecord is a key's record as a transaction sees it.
type txnRecord struct {
	record
	// size is the value's length, even if the value was not loaded.
	size int
	// indexed is the expiry under which the stored record is indexed, if known.
	indexed int64
	// stored describes the stored record's value, if that was looked at.
	stored storedValue
	// owned reports that the value is not part of the command.
	owned bool
}

type storedValue struct {
	found bool
	size  int
}

type change struct {
	key []byte
	txnRecord
	// op is the last operation that changed the key, leaving out a Renew unless there was no other.
	op ops.Kind
	// alive reports that a transaction across slots found the key present, so it does not count as
	// expired when that commits.
	alive bool
}

var executions = sync.Pool{New: func() any { return new(execution) }}

func newExecution(m *machine) *execution {
	x := executions.Get().(*execution)
	x.m, x.entry = m, entryLoad{}
	return x
}

func (x *execution) release() {
	if cap(x.txn.Ops) > pooledOps || cap(x.txn.Guards) > pooledOps || cap(x.reply) > pooledReplyBytes {
		return
	}
	clear(x.txn.Ops[:cap(x.txn.Ops)])
	clear(x.txn.Guards[:cap(x.txn.Guards)])
	clear(x.changes[:cap(x.changes)])
	x.m, x.byKey = nil, nil
	executions.Put(x)
}

// run returns a reply that is valid until x is next used. A refusal is a reply;
// an error is the replica's own failure.
func (x *execution) run(d *decoder, v view, mayWrite bool) (reply []byte, err error) {
	requestBytes := len(d.Unread())
	if x.slot, err = d.txn(&x.txn); err != nil {
		return nil, err
	}
	if !mayWrite && x.txn.Writes() {
		return nil, errMalformed
	}
	if !x.m.holds(x.slot) {
		return []byte{statusWrongRange}, nil
	}
	if x.m.participant.Stalled(v.sequence) {
		return x.m.lockedWrite(v.sequence), nil
	}
	if x.m.hasLocks() {
		if reply := x.m.blocked(&x.txn, v, mayWrite); reply != nil {
			return reply, nil
		}
	}
	x.begin(v)
	if err := x.evaluate(); err != nil {
		return x.refuse(err)
	}
	if err := x.admit(requestBytes); err != nil {
		return x.refuse(err)
	}
	return x.reply, x.stage()
}

func (x *execution) begin(v view) {
	x.time, x.now, x.version = v.expiryCutoff(x.m.clock), v.now, x.m.version
	x.short = v.isShort()
	x.touched, x.broken, x.changes, x.byKey = 0, false, x.changes[:0], nil
}

func (x *execution) refuse(err error) ([]byte, error) {
	if errors.Is(err, errOverdue) {
		return []byte{statusOverdue}, nil
	}
	if errors.Is(err, errNoRoom) {
		return []byte{statusNoRoom}, nil
	}
	refusal, ok := errors.AsType[ops.Refusal](err)
	if !ok {
		return nil, err
	}
	guard, ok := errors.AsType[*ops.GuardError](err)
	if !ok {
		guard = &ops.GuardError{}
	}
	return appendNumbers(append(x.reply[:0], statusRefused, byte(refusal)), uint64(guard.Guard), guard.Version), nil
}

func (x *execution) evaluate() error {
	for i := range x.txn.Guards {
		if err := x.guard(i); err != nil {
			return err
		}
	}
	x.reply = appendNumbers(append(x.reply[:0], statusOK), uint64(max(x.time, x.now)), uint64(len(x.txn.Ops)))
	for i := range x.txn.Ops {
		result, err := x.operate(&x.txn.Ops[i])
		if err != nil {
			return err
		}
		if result.Err != 0 && !x.txn.Partial {
			return result.Err
		}
		x.reply = appendResult(x.reply, &result)
		if len(x.reply) > shard.MaxCommandBytes || x.touched > maxTouchedBytes {
			return ops.ErrTxnTooLarge
		}
	}
	return nil
}

func (x *execution) guard(i int) error {
	g := &x.txn.Guards[i]
	c, err := x.load(g.Key, false)
	if err != nil {
		return err
	}
	holds := c.version == g.N
	switch g.Test {
	case ops.HasVersion:
	case ops.Exists:
		holds = c.version != 0
	case ops.Unchanged:
		token, err := x.token(g.Key, &c)
		if err != nil {
			return err
		}
		holds = token == g.N
	}
	if !holds {
		return &ops.GuardError{Guard: i, Version: c.version}
	}
	return nil
}

// token changes whenever the key does. An absent key has no record to show that
// it came and went, but it went by a delete, an expiry or a flush, and each of
// those leaves a stamp.
func (x *execution) token(key []byte, c *txnRecord) (uint64, error) {
	if c.version != 0 {
		return c.version<<1 | 1, nil
	}
	if i, ok := x.byKey[string(key)]; ok && x.changes[i].version == 0 {
		return x.version << 1, nil
	}
	return x.absentToken(key)
}

// absentToken is the token of a key that was absent before the transaction.
func (x *execution) absentToken(key []byte) (uint64, error) {
	if x.fetched != nil {
		return x.fetched[string(key)].absentToken, nil
	}
	stamp := x.m.flushed
	x.key = appendStampKey(x.key[:0], x.slot, key)
	err := x.m.get(x.key, func(value []byte) error {
		d := newDecoder(value)
		stamp = max(stamp, d.Uint())
		return d.finish()
	})
	return stamp << 1, err
}

// load returns a key's record. Its value must not be changed in place.
func (x *execution) load(key []byte, withValue bool) (c txnRecord, err error) {
	if i, ok := x.byKey[string(key)]; ok {
		return x.changes[i].txnRecord, nil
	}
	if x.fetched != nil {
		return x.fetched[string(key)].txnRecord, nil
	}
	if x.short && (x.touched>>shortRoom != 0 || x.m.db.sizes.of(key)>>shortRoom != 0) {
		return c, errNoRoom
	}
	x.key = appendDataKey(x.key[:0], x.slot, key)
	err = x.m.getRecord(x.key, func(r record) {
		if c.indexed, c.stored = r.expires, (storedValue{true, len(r.value)}); r.expiredBy(x.time) {
			return
		}
		c.version, c.expires, c.size = r.version, r.expires, len(r.value)
		if withValue {
			c.value, c.owned = bytes.Clone(r.value), true
			x.touched += c.size
		}
	})
	x.m.db.sizes.note(key, c.stored.size)
	if err == nil && c.expiredBy(x.now) {
		err = errOverdue
	}
	return c, err
}

// stat is load for an operation that changes nothing and needs no value. Pebble reads
// a value whole to find its record, so the index answers for large ones.
func (x *execution) stat(key []byte) (c txnRecord, err error) {
	if _, changed := x.byKey[string(key)]; changed {
		return x.load(key, false)
	}
	e, described, err := x.m.keyIndex.describe(key)
	if err != nil {
		return c, err
	} else if !described {
		return x.load(key, false)
	}
	if c.version, c.expires, c.size = e.version, e.expires, e.size; c.expiredBy(x.time) {
		return txnRecord{}, nil
	} else if c.expiredBy(x.now) {
		err = errOverdue
	}
	return c, err
}

// store records a key's new state, under a new version if the key exists and is not just renewed.
func (x *execution) store(o *ops.Op, c *txnRecord, exists bool) {
	key, op, renews := o.Key, o.Kind, o.Kind == ops.Renew && exists
	if !renews {
		x.version++
		c.version = x.version
	}
	if c.size = len(c.value); !exists {
		*c = txnRecord{indexed: c.indexed, stored: c.stored}
	}
	x.touched += c.size
	x.m.db.sizes.note(key, c.size)
	if i, ok := x.byKey[string(key)]; ok {
		c.indexed, c.stored = x.changes[i].indexed, x.changes[i].stored
		if x.changes[i].txnRecord = *c; !renews {
			x.changes[i].op = op
		}
		return
	}
	if len(x.txn.Ops) > 1 {
		if x.byKey == nil {
			x.byKey = map[string]int{}
		}
		x.byKey[string(key)] = len(x.changes)
	}
	x.changes = append(x.changes, change{key: key, txnRecord: *c, op: op})
}

// stage is the one place where transactions change keys, so it also emits their events.
func (x *execution) stage() error {
	m := x.m
	m.version = x.version
	for i := range x.changes {
		c := &x.changes[i]
		x.key = appendDataKey(x.key[:0], x.slot, c.key)
		if m.recording() && (c.op != ops.Renew || c.version == 0) {
			if err := m.emitChange(x.key, c); err != nil {
				return err
			}
		}
		var err error
		if c.version == 0 {
			err = m.delete(x.key, c.stored.size)
		} else {
			err = m.putRecord(x.key, c.record, c.owned)
		}
		if err := errors.Join(err, x.reindex(c), m.keyIndex.update(c)); err != nil {
			return err
		}
		if c.version != 0 && c.expires == 0 {
			continue
		}
		var stamp [binary.MaxVarintLen64]byte
		x.key = appendStampKey(x.key[:0], x.slot, c.key)
		if err := m.set(x.key, appendNumbers(stamp[:0], x.version), nil); err != nil {
			return err
		}
	}
	return nil
}

func (x *execution) reindex(c *change) error {
	if c.indexed == c.expires {
		return nil
	}
	if c.indexed != 0 {
		x.key = appendExpiryKey(x.key[:0], x.slot, c.indexed, c.key)
		if err := x.m.delete(x.key, 0); err != nil {
			return err
		}
	}
	if c.expires == 0 {
		return nil
	}
	x.key = appendExpiryKey(x.key[:0], x.slot, c.expires, c.key)
	x.m.sweep.note(c.expires)
	return x.m.set(x.key, nil, nil)
}
