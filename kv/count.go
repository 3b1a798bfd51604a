package kv

import (
	"bytes"
	"context"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// countKeys and countBytes bound one count query, which holds up its shard.
const (
	countKeys  = 50_000
	countBytes = 64 << 20
)

// Count returns the number of keys. It reads them all, and not at one instant.
func (s *Store) Count(ctx context.Context) (int64, error) { return s.CountSlots(ctx, 0, ops.Slots) }

// CountSlots is Count for n slots, starting with the first.
func (s *Store) CountSlots(ctx context.Context, first, n int) (int64, error) {
	slots, err := slotsOf(&ops.Scan{FirstSlot: first, SlotCount: n})
	if err != nil || n == 0 {
		return 0, err
	}
	return s.count(ctx, slots, ops.Range{})
}

// CountRange is Count for the keys of a range. Unless that is the zero Range, the
// cluster must be at level 2, or the error is [shard.ErrNeedsUpgrade].
func (s *Store) CountRange(ctx context.Context, keys ops.Range) (int64, error) {
	scan := keys.Scan()
	slots, err := slotsOf(&scan)
	if err != nil {
		return 0, err
	}
	return s.count(ctx, slots, keys)
}

func (s *Store) count(ctx context.Context, slots span, keys ops.Range) (int64, error) {
	kind := typeCountRange
	if err := s.needRanges(ctx, "counting a range of keys"); err != nil {
		if kind = typeCount; !keys.IsZero() {
			return 0, err
		}
	}
	var total atomic.Int64
	err := s.each(ctx, slots, func(ctx context.Context, id shard.ID, slots span) error {
		var sum uint64
		for q, more := (countQuery{span: slots, keys: keys}), true; more; {
			d, err := s.query(ctx, id, false, func(v view) []byte { return q.encode(kind, v) })
			if err != nil {
				return err
			}
			t := d.countReply(kind)
			if err := d.finish(); err != nil {
				return err
			}
			sum += t.keys
			more = q.advance(t)
		}
		total.Add(int64(sum))
		return nil
	})
	if err != nil {
		return 0, err
	}
	return total.Load(), nil
}

// A countQuery asks one shard to count some of a range's keys.
//
// A count takes several queries, and their replicas may not all have an index. One
// that has counts in order of keys, and moves the range's start. One that has not counts
// in order of slots, and then the rest must be counted that way too.
type countQuery struct {
	span
	keys ops.Range
	// stored is the stored key at which a count in order of slots goes on.
	stored []byte
}

// encode gives a typeCount all the keys.
func (q *countQuery) encode(kind byte, v view) []byte {
	b := appendBytes(q.appendTo(v.appendTo([]byte{kind})), q.stored)
	if kind == typeCount {
		return b
	}
	return appendBytes(appendBytes(appendBytes(b, q.keys.Prefix), q.keys.From), q.keys.End)
}

func (d *decoder) countQuery(kind byte) countQuery {
	q := countQuery{span: d.span(), stored: d.Bytes()}
	if kind == typeCountRange {
		q.keys = ops.Range{Prefix: d.Bytes(), From: d.Bytes(), End: d.Bytes()}
	}
	return q
}

// advance reports whether keys are left.
func (q *countQuery) advance(t countReply) bool {
	if q.stored = t.stored; len(t.from) > 0 {
		q.keys.From = t.from
	}
	return len(t.stored)+len(t.from) > 0
}

// A countReply answers a countQuery. If keys are left, stored or from says where they start.
type countReply struct {
	keys         uint64
	stored, from []byte
	overdue      bool
}

func (t *countReply) encode(kind byte) []byte {
	if t.overdue {
		return []byte{statusOverdue}
	}
	b := appendBytes(appendNumbers([]byte{statusOK}, t.keys), t.stored)
	if kind == typeCount {
		return b
	}
	return appendBytes(b, t.from)
}

func (d *decoder) countReply(kind byte) countReply {
	t := countReply{keys: d.Uint(), stored: d.Bytes()}
	if kind == typeCountRange {
		t.from = d.Bytes()
	}
	return t
}

func (t *countReply) add(expires, clock int64, v view) {
	switch r := (record{expires: expires}); {
	case r.expiredBy(v.expiryCutoff(clock)):
	case r.expiredBy(v.now):
		t.overdue = true
	default:
		t.keys++
	}
}

func (m *machine) count(d *decoder, kind byte, v view) ([]byte, error) {
	q := d.countQuery(kind)
	if err := d.finish(); err != nil || !m.covers(q.span) {
		return []byte{statusWrongRange}, err
	}
	if m.hasLocks() && m.blocksRead(intervalOf(q.keys).lock(), v) {
		return m.lockedRead(), nil
	}
	var t countReply
	var err error
	switch {
	case intervalOf(q.keys).empty():
	case kind == typeCountRange && len(q.stored) == 0 && m.indexServes(q.span, q.keys):
		t, err = m.countByIndex(&q, v)
	default:
		t, err = m.countBySlots(&q, v)
	}
	return t.encode(kind), err
}

func (m *machine) countByIndex(q *countQuery, v view) (t countReply, err error) {
	err = iterate(m.committed(), m.keyIndex.bounds(intervalOf(q.keys)), func(it *pebble.Iterator) error {
		keys, size := 0, 0
		for ok := it.First(); ok && !t.overdue; ok = it.Next() {
			key := it.Key()[shardPrefixBytes:]
			if keys++; keys > countKeys || size > countBytes {
				t.from = bytes.Clone(key)
				break
			}
			e, err := m.indexedAt(it, key, detailBare, v, false)
			if err != nil {
				return err
			}
			if size += len(key); e.Version != 0 && e.size < describedBytes {
				size += max(e.size, pebbledb.TableBlockBytes) // the block that its record was read from
			}
			t.add(e.Expires, m.clock, v)
		}
		return nil
	})
	return t, err
}

func (m *machine) countBySlots(q *countQuery, v view) (t countReply, err error) {
	err = iterate(m.committed(), q.bounds(prefixData), func(it *pebble.Iterator) error {
		w, keys, size := slotWalk{it: it, slots: q.span, keys: intervalOf(q.keys)}, 0, 0
		for ok := w.settle(it.SeekGE(q.stored)); ok && !t.overdue; ok = w.next() {
			if keys++; keys > countKeys || size > countBytes {
				t.stored = bytes.Clone(it.Key())
				break
			}
			r, err := recordAt(it)
			if err != nil {
				return err
			}
			size += len(r.value)
			t.add(r.expires, m.clock, v)
		}
		return nil
	})
	return t, err
}
