package kv

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/internal/base/cursor"
	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/router"
)

// Commands, queries and replies are encoded by hand, so that a put is decoded
// without allocating or copying. Numbers are varints, and bytes follow their
// length. A request starts with its type:
//
//	typeTxn    view, partial, n × (test, N, key), n × (kind, if, return, mode, millis, N, end, key, value)
//	typeTick   (only moves the shard's clock)
//	typeSweep  (a tick, after which each replica drops expired keys and goes on building its index)
//	typeFlush  span
//	typeScan   view, span, prefix, from, limit, inline
//	typeCount  view, span, from
//	typeLoad   span, least last version, pairs as in a snapshot
//
// These queries need level 2. Their numbers leave room for more commands:
//
//	typeScanRange   as typeScan, then end, reverse, detail, share
//	typeCountRange  as typeCount, then prefix, from, end
//	typeProgress    view, span, wait
const (
	typeTxn byte = iota + 1
	typeTick
	typeSweep
	typeFlush
	typeScan
	typeCount
	typeLoad
	// These are only parts of transactions across slots: see part.go.
	typeFetch
	typeStore
)

const (
	typeScanRange byte = iota + 64
	typeCountRange
	typeProgress
)

// A reply starts with its status. That of a transaction goes on:
//
//	statusOK       time, n × (refusal, found, changed, version, N, expiry, value)
//	statusRefused  refusal, guard, version
//	statusLocked   the number of a lockedError
const (
	statusOK byte = iota
	statusRefused
	statusWrongRange
	statusOverdue
	statusNoRoom
	statusLocked
)

var (
	errMalformed = pebbledb.ErrMalformed
	// errOverdue means that a read met a key whose expiry has come by the
	// reader's clock, but not yet by the shard's.
	errOverdue = errors.New("a key is overdue")
)

func appendNumbers(b []byte, numbers ...uint64) []byte {
	for _, n := range numbers {
		b = binary.AppendUvarint(b, n)
	}
	return b
}

func appendBytes(b, data []byte) []byte {
	return append(binary.AppendUvarint(b, uint64(len(data))), data...)
}

func bit(set bool) byte {
	if set {
		return 1
	}
	return 0
}

// A decoder yields zeros after its first error. The bytes that it returns are
// part of its input.
type decoder struct{ cursor.Cursor }

func newDecoder(b []byte) decoder { return decoder{cursor.New(b)} }

func (d *decoder) err() error {
	if d.Err() != nil {
		return errMalformed
	}
	return nil
}

func (d *decoder) require(ok bool) bool {
	if !ok {
		d.Fail(errMalformed)
	}
	return ok
}

func (d *decoder) byte() byte {
	if b := d.Take(1); b != nil {
		return b[0]
	}
	return 0
}

func (d *decoder) signed() int64 {
	v := d.Uint()
	return int64(v>>1) ^ -int64(v&1)
}

func (d *decoder) upTo(limit int) int {
	if n := d.Uint(); d.require(n <= uint64(limit)) {
		return int(n)
	}
	return 0
}

func (d *decoder) flag() bool  { return d.byte() != 0 }
func (d *decoder) time() int64 { return int64(d.Uint()) }
func (d *decoder) slot() int   { return d.upTo(ops.Slots - 1) }

func (d *decoder) finish() error {
	d.require(!d.More())
	return d.err()
}

// A view is how a query treats keys that expire between the shard's clock and
// the reader's. A stale one hides them; any other reports them as overdue.
type view struct {
	now   int64
	stale bool
	// room, unless zero, limits a transaction's reply to 1<<room bytes.
	room byte
	// These need level 2. A query passes the locks whose numbers are above passes, unless that is
	// zero. A command belongs to a sequence, unless that is zero.
	passes, sequence uint64
}

// A view's flags are its room, between these.
const flagStale, flagPasses, flagSequence = 1, 1 << 6, 1 << 7

func (v view) appendTo(b []byte) []byte {
	b = append(appendNumbers(b, uint64(v.now)), v.room<<1|bit(v.stale)|bit(v.passes != 0)*flagPasses|bit(v.sequence != 0)*flagSequence)
	if v.passes != 0 {
		b = appendNumbers(b, v.passes)
	}
	if v.sequence != 0 {
		b = appendNumbers(b, v.sequence)
	}
	return b
}

func (d *decoder) view() view {
	now, flags := d.time(), d.byte()
	v := view{now: now, stale: flags&flagStale != 0, room: flags % flagPasses >> 1}
	if flags&flagPasses != 0 {
		v.passes = d.Uint()
	}
	if flags&flagSequence != 0 {
		v.sequence = d.Uint()
	}
	return v
}

// expiryCutoff returns the time by which keys are absent.
func (v view) expiryCutoff(clock int64) int64 {
	if v.stale {
		return max(clock, v.now)
	}
	return clock
}

func encodeTxn(t *ops.Txn, v view) []byte {
	size := 24
	for i := range t.Guards {
		size += 16 + len(t.Guards[i].Key)
	}
	for i := range t.Ops {
		size += 24 + len(t.Ops[i].Key) + len(t.Ops[i].Value)
	}
	b := v.appendTo(append(make([]byte, 0, size), typeTxn))
	b = appendNumbers(append(b, bit(t.Partial)), uint64(len(t.Guards)))
	for _, g := range t.Guards {
		b = appendBytes(appendNumbers(append(b, byte(g.Test)), g.N), g.Key)
	}
	b = appendNumbers(b, uint64(len(t.Ops)))
	for i := range t.Ops {
		o := &t.Ops[i]
		b = append(b, byte(o.Kind), byte(o.If), bit(o.Return), byte(o.Expiry.Mode))
		b = binary.AppendVarint(binary.AppendVarint(binary.AppendVarint(b, o.Expiry.Millis), o.N), o.End)
		b = appendBytes(appendBytes(b, o.Key), o.Value)
	}
	return b
}

// txn decodes into t, whose slices it reuses.
func (d *decoder) txn(t *ops.Txn) (slot int, err error) {
	t.Partial, t.Guards, t.Ops = d.flag(), t.Guards[:0], t.Ops[:0]
	for range d.upTo(ops.MaxOps) {
		t.Guards = append(t.Guards, ops.Guard{Test: ops.Test(d.byte()), N: d.Uint(), Key: d.Bytes()})
	}
	for range d.upTo(ops.MaxOps) {
		t.Ops = append(t.Ops, ops.Op{
			Kind: ops.Kind(d.byte()), If: ops.Condition(d.byte()), Return: d.flag(),
			Expiry: ops.Expiry{Mode: ops.ExpiryMode(d.byte()), Millis: d.signed()},
			N:      d.signed(), End: d.signed(), Key: d.Bytes(), Value: d.Bytes(),
		})
	}
	if err := d.finish(); err != nil {
		return 0, err
	}
	return t.Check()
}

func appendResult(b []byte, r *ops.Result) []byte {
	b = appendNumbers(append(b, byte(r.Err), bit(r.Found), bit(r.Changed)), r.Version)
	return appendBytes(appendNumbers(binary.AppendVarint(b, r.N), uint64(r.Expires)), r.Value)
}

func (d *decoder) result() ops.Result {
	return ops.Result{
		Err: ops.Refusal(d.byte()), Found: d.flag(), Changed: d.flag(),
		Version: d.Uint(), N: d.signed(), Expires: d.time(), Value: d.Bytes(),
	}
}

// status reads the start of a reply, and returns the error that it stands for.
func (d *decoder) status() error {
	switch status := d.byte(); status {
	case statusOK:
		return d.err()
	case statusWrongRange:
		return router.ErrWrongRange
	case statusOverdue:
		return errOverdue
	case statusNoRoom:
		return errNoRoom
	case statusLocked:
		return lockedError{d.Uint()}
	case statusRefused:
		refusal, guard, version := ops.Refusal(d.byte()), d.upTo(ops.MaxOps), d.Uint()
		if err := d.finish(); err != nil {
			return err
		} else if refusal == ops.ErrGuard {
			return &ops.GuardError{Guard: guard, Version: version}
		}
		return refusal
	default:
		return fmt.Errorf("%w: status %d", errMalformed, status)
	}
}
