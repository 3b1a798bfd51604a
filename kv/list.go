package kv

import (
	"bytes"
	"container/heap"
	"slices"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/kv/ops"
)

// countKeys and countBytes bound one count query, which holds up its shard.
const (
	countKeys  = 50_000
	countBytes = 64 << 20
)

// A listQuery asks one shard for its lowest keys.
type listQuery struct {
	span
	prefix, from []byte
	limit        int
	// inline is the size under which a value is sent along.
	inline int
}

func (q *listQuery) encode(v view) []byte {
	b := appendBytes(appendBytes(q.appendTo(v.appendTo([]byte{typeScan})), q.prefix), q.from)
	return appendNumbers(b, uint64(q.limit), uint64(q.inline))
}

// A listed entry lacks its value if size is more than the value's length.
type listed struct {
	ops.Entry
	size int
}

// A listing is the answer to a listQuery. next is the lowest key left out, if any.
type listing struct {
	entries []listed
	next    []byte
}

func (l *listing) encode() []byte {
	b := appendNumbers(appendBytes([]byte{statusOK}, l.next), uint64(len(l.entries)))
	for _, e := range l.entries {
		b = appendNumbers(appendBytes(appendBytes(b, e.Key), e.Value), e.Version, uint64(e.Expires), uint64(e.size))
	}
	return b
}

func (d *decoder) listing() listing {
	l := listing{next: d.bytes(), entries: make([]listed, d.upTo(ops.MaxPageEntries))}
	for i := range l.entries {
		l.entries[i] = listed{ops.Entry{Key: d.bytes(), Value: d.bytes(), Version: d.number(), Expires: d.time()}, d.upTo(ops.MaxValueBytes)}
	}
	return l
}

// A heapOf has its least item first.
type heapOf[T any] struct {
	items []T
	less  func(a, b *T) bool
}

func (h *heapOf[T]) Len() int           { return len(h.items) }
func (h *heapOf[T]) Less(i, j int) bool { return h.less(&h.items[i], &h.items[j]) }
func (h *heapOf[T]) Swap(i, j int)      { h.items[i], h.items[j] = h.items[j], h.items[i] }

// Push and Pop leave the items to push and pop, which do not box them.
func (h *heapOf[T]) Push(any) {}
func (h *heapOf[T]) Pop() any { return nil }

func (h *heapOf[T]) push(item T) {
	h.items = append(h.items, item)
	heap.Push(h, nil)
}

func (h *heapOf[T]) pop() T {
	heap.Pop(h)
	item := h.items[len(h.items)-1]
	h.items = h.items[:len(h.items)-1]
	return item
}

// A selection keeps the lowest keys that it is offered, within a page's limits.
type selection struct {
	kept  heapOf[listed] // highest first
	bytes int
	// next is the lowest key dropped so far. It is never the empty key, since a
	// lower one is kept.
	next []byte
}

func (s *selection) wants(key []byte) bool { return s.next == nil || bytes.Compare(key, s.next) < 0 }

func (s *selection) offer(q *listQuery, key []byte, r record) {
	e := listed{ops.Entry{Key: bytes.Clone(key), Version: r.version, Expires: r.expires}, len(r.value)}
	if e.size < q.inline {
		e.Value = bytes.Clone(r.value)
	}
	s.kept.push(e)
	s.bytes += len(e.Key) + len(e.Value)
	for s.kept.Len() > max(q.limit, 1) || s.kept.Len() > 1 && s.bytes > ops.MaxPageBytes {
		e = s.kept.pop()
		s.bytes -= len(e.Key) + len(e.Value)
		s.next = e.Key
	}
}

// scan makes one forward pass over the slots. It jumps over empty ones, and
// leaves each at its first key that is too high to be selected.
func (m *machine) scan(d *decoder, v view) ([]byte, error) {
	q := listQuery{d.span(), d.bytes(), d.bytes(), d.upTo(ops.MaxPageEntries), d.upTo(ops.MaxPageBytes)}
	if err := d.finish(); err != nil || !m.covers(q.span) {
		return []byte{statusWrongRange}, err
	}
	if bytes.Compare(q.from, q.prefix) < 0 {
		q.from = q.prefix
	}
	s := selection{kept: heapOf[listed]{less: func(a, b *listed) bool { return bytes.Compare(a.Key, b.Key) > 0 }}}
	err := iterate(m.pebble, q.bounds(prefixData), func(it *pebble.Iterator) error {
		var target []byte
		seek := func(slot int) bool {
			target = appendDataKey(target[:0], slot, q.from)
			return it.SeekGE(target)
		}
		for ok := seek(q.first); ok; {
			slot, key := slotOf(it.Key()), it.Key()[slotKeyBytes:]
			switch {
			case bytes.Compare(key, q.from) < 0:
				ok = seek(slot)
			case !bytes.HasPrefix(key, q.prefix) || !s.wants(key):
				ok = seek(slot + 1)
			default:
				r, err := recordAt(it)
				if err != nil {
					return err
				}
				if !r.expiredBy(v.hides(m.clock)) {
					s.offer(&q, key, r)
				}
				ok = it.Next()
			}
		}
		return nil
	})
	l := listing{s.kept.items, s.next}
	if err != nil || slices.ContainsFunc(l.entries, func(e listed) bool { return e.Expires != 0 && e.Expires <= v.now }) {
		return []byte{statusOverdue}, err
	}
	slices.SortFunc(l.entries, func(a, b listed) int { return bytes.Compare(a.Key, b.Key) })
	return l.encode(), nil
}

func recordAt(it *pebble.Iterator) (record, error) {
	value, err := it.ValueAndErr()
	if err != nil {
		return record{}, err
	}
	return decodeRecord(value)
}

// count answers with a number of keys, and the stored key at which to go on.
func (m *machine) count(d *decoder, v view) ([]byte, error) {
	part, from := d.span(), d.bytes()
	if err := d.finish(); err != nil || !m.covers(part) {
		return []byte{statusWrongRange}, err
	}
	var live uint64
	var next []byte
	status := statusOK
	err := iterate(m.pebble, part.bounds(prefixData), func(it *pebble.Iterator) error {
		keys, size := 0, 0
		for ok := it.SeekGE(from); ok; ok = it.Next() {
			if keys++; keys > countKeys || size > countBytes {
				next = bytes.Clone(it.Key())
				break
			}
			r, err := recordAt(it)
			switch size += len(r.value); {
			case err != nil:
				return err
			case r.expiredBy(v.hides(m.clock)):
			case r.expiredBy(v.now):
				status = statusOverdue
				return nil
			default:
				live++
			}
		}
		return nil
	})
	return appendBytes(appendNumbers([]byte{status}, live), next), err
}
