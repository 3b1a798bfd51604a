package kv

import (
	"bytes"
	"container/heap"
	"fmt"
	"math"
	"slices"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/kv/ops"
)

// A detail is how much a scan wants to know of each key.
type detail byte

const (
	detailValues detail = iota
	detailVersions
	detailBare
)

// A listQuery asks one shard for the first keys of a range.
type listQuery struct {
	span
	keys  ops.Range
	limit int
	// inline is the size under which a value is sent along, when there is no index.
	inline  int
	reverse bool
	detail  detail
	// share is the bytes of the page that are likely to be this shard's.
	share int
}

// encode gives a typeScan no end, and always the forward order.
func (q *listQuery) encode(kind byte, v view) []byte {
	b := appendBytes(appendBytes(q.appendTo(v.appendTo([]byte{kind})), q.keys.Prefix), q.keys.From)
	if b = appendNumbers(b, uint64(q.limit), uint64(q.inline)); kind == typeScan {
		return b
	}
	return appendNumbers(appendBytes(b, q.keys.End), uint64(bit(q.reverse)), uint64(q.detail), uint64(q.share))
}

func (d *decoder) listQuery(kind byte) listQuery {
	q := listQuery{span: d.span(), keys: ops.Range{Prefix: d.Bytes(), From: d.Bytes()}, share: ops.MaxPageBytes}
	q.limit, q.inline = max(d.upTo(ops.MaxPageEntries), 1), d.upTo(ops.MaxPageBytes)
	if kind == typeScanRange {
		q.keys.End, q.reverse, q.detail, q.share = d.Bytes(), d.flag(), detail(d.upTo(int(detailBare))), d.upTo(ops.MaxPageBytes)
	} else if q.inline == 0 {
		q.detail = detailVersions
	}
	return q
}

// order compares two keys in the order of a scan.
func order(reverse bool, a, b []byte) int {
	if reverse {
		return bytes.Compare(b, a)
	}
	return bytes.Compare(a, b)
}

// withMargin is how many entries to take from a shard that is expected to have so many
// on a page. Keys fall on shards at random, so few have more.
func withMargin(expected float64) int { return int(expected+3*math.Sqrt(expected)) + 2 }

// A listed entry lacks its value if size is more than the value's length.
type listed struct {
	ops.Entry
	size int
}

// weight is what an entry takes of a page.
func (e *listed) weight(d detail) int {
	if d == detailValues {
		return entryFramingBytes + len(e.Key) + e.size
	}
	return entryFramingBytes + len(e.Key)
}

// A listing is the answer to a listQuery. If the range has more keys, next is the From
// of the rest, or in reverse its End. Neither can be the empty key.
type listing struct {
	entries []listed
	next    []byte
}

// stopAt ends a listing, which has an entry, before a key.
func (l *listing) stopAt(key []byte, reverse bool) {
	if l.next = key; reverse {
		l.next = l.entries[len(l.entries)-1].Key
	}
}

// covered returns the keys that the listing says are present or absent.
func (l *listing) covered(q *listQuery) interval {
	keys := intervalOf(q.keys)
	if len(l.next) > 0 && q.reverse {
		keys.from = l.next
	} else if len(l.next) > 0 {
		keys.end = l.next
	}
	return keys
}

func (l *listing) encode() []byte {
	b := appendNumbers(appendBytes([]byte{statusOK}, l.next), uint64(len(l.entries)))
	for _, e := range l.entries {
		b = appendNumbers(appendBytes(appendBytes(b, e.Key), e.Value), e.Version, uint64(e.Expires), uint64(e.size))
	}
	return b
}

func (d *decoder) listing() listing {
	l := listing{next: d.Bytes(), entries: make([]listed, d.upTo(ops.MaxPageEntries))}
	for i := range l.entries {
		l.entries[i] = listed{ops.Entry{Key: d.Bytes(), Value: d.Bytes(), Version: d.Uint(), Expires: d.time()}, d.upTo(ops.MaxValueBytes)}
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

func (m *machine) scan(d *decoder, kind byte, v view) ([]byte, error) {
	q := d.listQuery(kind)
	if err := d.finish(); err != nil || !m.covers(q.span) {
		return []byte{statusWrongRange}, err
	}
	var l listing
	var err error
	switch {
	case intervalOf(q.keys).empty():
	case m.indexServes(q.span, q.keys):
		l, err = m.listByIndex(&q, v)
	default:
		l, err = m.listBySlots(&q, v)
	}
	if err == nil && m.hasLocks() && m.blocksRead(l.covered(&q).lock(), v) {
		return m.lockedRead(), nil
	}
	if err != nil || slices.ContainsFunc(l.entries, func(e listed) bool { return e.Expires != 0 && e.Expires <= v.now }) {
		return []byte{statusOverdue}, err
	}
	return l.encode(), nil
}

// indexServes reports whether the index has just those keys of a range that are in the slots.
func (m *machine) indexServes(slots span, keys ops.Range) bool {
	return m.keyIndex.phase == indexWhole && (slots == m.span || ops.Tag(keys.Prefix) != nil && slots.holds(ops.Slot(keys.Prefix)))
}

// listByIndex reads no further than the page is likely to reach, in entries or in bytes.
func (m *machine) listByIndex(q *listQuery, v view) (l listing, err error) {
	err = iterate(m.committed(), m.keyIndex.bounds(intervalOf(q.keys)), func(it *pebble.Iterator) error {
		first, next := it.First, it.Next
		if q.reverse {
			first, next = it.Last, it.Prev
		}
		weight, sent := 0, 0
		for ok := first(); ok; ok = next() {
			key := bytes.Clone(it.Key()[shardPrefixBytes:])
			if n := len(l.entries); n == q.limit || sent > ops.MaxPageBytes ||
				weight > q.share && n >= withMargin(float64(n)*float64(q.share)/float64(weight)) {
				l.stopAt(key, q.reverse)
				break
			}
			e, err := m.indexedAt(it, key, q.detail, v, sent < 2*q.share)
			if err != nil {
				return err
			}
			if e.Expires == 0 || e.Expires > v.expiryCutoff(m.clock) {
				l.entries = append(l.entries, e)
				weight, sent = weight+e.weight(q.detail), sent+len(e.Key)+len(e.Value)
			}
		}
		return nil
	})
	return l, err
}

// indexedAt returns the key of an index entry, and reads its record only if the entry
// says too little. An expiry that has come is always in the result.
func (m *machine) indexedAt(it *pebble.Iterator, key []byte, wanted detail, v view, inline bool) (listed, error) {
	value, err := it.ValueAndErr()
	if err != nil {
		return listed{}, err
	}
	e := listed{Entry: ops.Entry{Key: key}}
	switch entry, err := decodeIndexEntry(value); {
	case err != nil:
		return e, err
	case entry.describes():
		e.Version, e.Expires, e.size = entry.version, entry.expires, entry.size
		return e, nil
	case wanted == detailBare && (entry.expires == 0 || entry.expires > max(m.clock, v.now)):
		return e, nil
	}
	found, err := lookUp(m.committed(), appendDataKey(nil, ops.Slot(key), key), func(value []byte) error {
		r, err := decodeRecord(value)
		if e.Version, e.Expires, e.size = r.version, r.expires, len(r.value); inline && wanted == detailValues {
			e.Value = bytes.Clone(r.value)
		}
		return err
	})
	if err == nil && !found {
		err = fmt.Errorf("the index of shard %d has a key that is not stored", m.id)
	}
	return e, err
}

// A selection keeps the first keys that it is offered, within a page's limits.
type selection struct {
	query *listQuery
	kept  heapOf[listed] // last first
	bytes int
	// dropped is the first key that did not fit, or nil.
	dropped []byte
}

func (s *selection) wants(key []byte) bool {
	return s.dropped == nil || order(s.query.reverse, key, s.dropped) < 0
}

func (s *selection) offer(key []byte, r record) {
	e := listed{ops.Entry{Key: bytes.Clone(key), Version: r.version, Expires: r.expires}, len(r.value)}
	if e.size < s.query.inline {
		e.Value = bytes.Clone(r.value)
	}
	s.kept.push(e)
	s.bytes += len(e.Key) + len(e.Value)
	for s.kept.Len() > s.query.limit || s.kept.Len() > 1 && s.bytes > ops.MaxPageBytes {
		e = s.kept.pop()
		s.bytes -= len(e.Key) + len(e.Value)
		s.dropped = e.Key
	}
}

// listBySlots needs no index. It leaves each slot at its first key that is too late
// to be selected.
func (m *machine) listBySlots(q *listQuery, v view) (listing, error) {
	s := selection{query: q, kept: heapOf[listed]{less: func(a, b *listed) bool { return order(q.reverse, a.Key, b.Key) > 0 }}}
	err := iterate(m.committed(), q.bounds(prefixData), func(it *pebble.Iterator) error {
		w := slotWalk{it: it, slots: q.span, keys: intervalOf(q.keys), reverse: q.reverse}
		for ok := w.first(); ok; {
			key := it.Key()[slotKeyBytes:]
			if !s.wants(key) {
				ok = w.nextSlot()
				continue
			}
			r, err := recordAt(it)
			if err != nil {
				return err
			}
			if !r.expiredBy(v.expiryCutoff(m.clock)) {
				s.offer(key, r)
			}
			ok = w.next()
		}
		return nil
	})
	l := listing{entries: s.kept.items}
	slices.SortFunc(l.entries, func(a, b listed) int { return order(q.reverse, a.Key, b.Key) })
	if s.dropped != nil {
		l.stopAt(s.dropped, q.reverse)
	}
	return l, err
}

func recordAt(it *pebble.Iterator) (record, error) {
	value, err := it.ValueAndErr()
	if err != nil {
		return record{}, err
	}
	return decodeRecord(value)
}
