package kv

import (
	"bytes"
	"cmp"
	"container/heap"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

const (
	defaultPageEntries = 1000
	// fetchParallel bounds the reads of values that were too large to be listed.
	fetchParallel = 16
)

// Scan returns one page of keys in bytewise order. Each shard's part is
// linearizable, but the page is not of one instant.
func (s *Store) Scan(ctx context.Context, scan ops.Scan) (_ ops.Page, err error) {
	ctx, end := s.host.Span(ctx, "scan")
	defer func() { end(err) }()
	slots, err := slotsOf(&scan)
	if err != nil || slots.first > slots.last {
		return ops.Page{}, err
	}
	m, err := s.currentMap(ctx)
	if err != nil {
		return ops.Page{}, err
	}
	scan.Limit = min(cmp.Or(scan.Limit, defaultPageEntries), ops.MaxPageEntries)
	// Keys fall on shards at random, so few shards hold more of a page than this.
	shards := len(m.Ranges(ops.SlotKey(slots.first), ops.SlotKey(slots.last+1)))
	share := float64(scan.Limit) / float64(shards)
	quota := min(scan.Limit, int(share+3*math.Sqrt(share))+2)

	g := merge{store: s, scan: &scan}
	g.parts.less = func(a, b *part) bool { return bytes.Compare(a.head(), b.head()) < 0 }
	if !scan.KeysOnly {
		g.inline = min(2*ops.MaxPageBytes/(shards*quota), ops.MaxPageBytes)
	}
	if err := g.list(ctx, slots, scan.From, quota); err != nil {
		return ops.Page{}, err
	}
	l, err := g.merge(ctx)
	if err != nil {
		return ops.Page{}, err
	}
	return g.page(ctx, l)
}

func slotsOf(scan *ops.Scan) (span, error) {
	switch {
	case max(len(scan.Prefix), len(scan.From)) > ops.MaxKeyBytes:
		return span{}, ops.ErrKeyTooLarge
	case scan.Limit < 0:
		return span{}, fmt.Errorf("%w: the limit is negative", ops.ErrInvalid)
	case scan.FirstSlot < 0 || scan.SlotCount < 0 || scan.SlotCount > ops.Slots-scan.FirstSlot:
		return span{}, fmt.Errorf("%w: slots run from 0 to %d", ops.ErrInvalid, ops.Slots-1)
	}
	slots := span{last: ops.Slots - 1}
	if scan.SlotCount != 0 {
		slots = span{first: scan.FirstSlot, last: scan.FirstSlot + scan.SlotCount - 1}
	}
	if ops.Tag(scan.Prefix) != nil {
		slot := ops.Slot(scan.Prefix)
		slots = span{first: max(slots.first, slot), last: min(slots.last, slot)}
	}
	return slots, nil
}

// A merge builds one page from the shards' listings.
type merge struct {
	store  *Store
	scan   *ops.Scan
	inline int
	parts  heapOf[part]
}

// A part is what is left of one shard's listing. It has entries or a next key.
type part struct {
	listing
	slots span
	quota int
}

func (p *part) head() []byte {
	if len(p.entries) > 0 {
		return p.entries[0].Key
	}
	return p.next
}

func (g *merge) list(ctx context.Context, slots span, from []byte, quota int) error {
	var mu sync.Mutex
	return g.store.each(ctx, slots, func(ctx context.Context, s host.Shard, slots span) error {
		q := listQuery{slots, g.scan.Prefix, from, quota, g.inline}
		d, err := query(ctx, s, g.scan.Stale, q.encode)
		if err != nil {
			return err
		}
		l := d.listing()
		if err := d.finish(); err != nil || len(l.entries) == 0 {
			return err
		}
		mu.Lock()
		defer mu.Unlock()
		g.parts.push(part{l, slots, quota})
		return nil
	})
}

// merge takes the lowest entries, and goes back to a shard whose part runs out.
func (g *merge) merge(ctx context.Context) (l listing, err error) {
	for size := 0; g.parts.Len() > 0; {
		p := &g.parts.items[0]
		if len(p.entries) > 0 {
			size += g.weight(&p.entries[0])
		}
		switch {
		case len(l.entries) == g.scan.Limit || len(l.entries) > 0 && size > ops.MaxPageBytes:
			l.next = p.head()
			return l, nil
		case len(p.entries) == 0:
			dry := g.parts.pop()
			if err := g.list(ctx, dry.slots, dry.next, min(4*dry.quota, g.scan.Limit-len(l.entries))); err != nil {
				return l, err
			}
		default:
			l.entries, p.entries = append(l.entries, p.entries[0]), p.entries[1:]
			if len(p.entries) == 0 && len(p.next) == 0 {
				g.parts.pop()
			} else {
				heap.Fix(&g.parts, 0)
			}
		}
	}
	return l, nil
}

func (g *merge) weight(e *listed) int {
	if g.scan.KeysOnly {
		return len(e.Key)
	}
	return len(e.Key) + e.size
}

// page fetches the values that were not listed. Their keys may have changed since.
func (g *merge) page(ctx context.Context, l listing) (ops.Page, error) {
	fetches, ctx := errgroup.WithContext(ctx)
	fetches.SetLimit(fetchParallel)
	for i := range l.entries {
		if e := &l.entries[i]; !g.scan.KeysOnly && len(e.Value) < e.size {
			fetches.Go(func() error { return g.fetch(ctx, e) })
		}
	}
	if err := fetches.Wait(); err != nil {
		return ops.Page{}, err
	}
	l.entries = slices.DeleteFunc(l.entries, func(e listed) bool { return e.Version == 0 })
	page := ops.Page{Entries: make([]ops.Entry, 0, len(l.entries)), Next: l.next}
	size := 0
	for i := range l.entries {
		e := &l.entries[i]
		if size += g.weight(e); i > 0 && size > ops.MaxPageBytes {
			page.Next = e.Key
			break
		}
		page.Entries = append(page.Entries, e.Entry)
	}
	return page, nil
}

func (g *merge) fetch(ctx context.Context, e *listed) error {
	txn := ops.Txn{Ops: []ops.Op{{Kind: ops.Get, Key: e.Key}}}
	if g.scan.Stale {
		txn.Consistency = ops.Stale
	}
	outcome, err := g.store.Do(ctx, txn)
	if err == nil {
		r := &outcome.Results[0]
		e.Value, e.Version, e.Expires, e.size = r.Value, r.Version, r.Expires, len(r.Value)
	}
	return err
}

// Count returns the number of keys. It reads them all, and not at one instant.
func (s *Store) Count(ctx context.Context) (int64, error) { return s.CountSlots(ctx, 0, ops.Slots) }

// CountSlots is Count for n slots, starting with the first.
func (s *Store) CountSlots(ctx context.Context, first, n int) (int64, error) {
	slots, err := slotsOf(&ops.Scan{FirstSlot: first, SlotCount: n})
	if err != nil || n == 0 {
		return 0, err
	}
	var total atomic.Int64
	err = s.each(ctx, slots, func(ctx context.Context, s host.Shard, slots span) error {
		var keys uint64
		for from := appendSlot(nil, prefixData, slots.first); len(from) > 0; {
			d, err := query(ctx, s, false, func(v view) []byte {
				return appendBytes(slots.appendTo(v.appendTo([]byte{typeCount})), from)
			})
			if err != nil {
				return err
			}
			keys += d.number()
			from = d.bytes()
			if err := d.finish(); err != nil {
				return err
			}
		}
		total.Add(int64(keys))
		return nil
	})
	if err != nil {
		return 0, err
	}
	return total.Load(), nil
}

// Flush deletes every key, atomically in each shard but not across them.
func (s *Store) Flush(ctx context.Context) error {
	var begun atomic.Bool
	err := s.each(ctx, span{last: ops.Slots - 1}, func(ctx context.Context, s host.Shard, slots span) error {
		begun.Store(true)
		_, err := replyOf(s.Write(ctx, slots.appendTo([]byte{typeFlush})))
		return err
	})
	if err != nil && begun.Load() && !errors.Is(err, shard.ErrOutcomeUnknown) {
		return fmt.Errorf("%w: some shards may have been flushed: %w", shard.ErrOutcomeUnknown, err)
	}
	return err
}

// each runs a request on every shard that owns some of the slots.
func (s *Store) each(ctx context.Context, slots span, request func(context.Context, host.Shard, span) error) error {
	return s.keys.Each(ctx, ops.SlotKey(slots.first), ops.SlotKey(slots.last+1), func(ctx context.Context, s host.Shard, to router.Target) error {
		first, last := ops.SlotSpan(to.From, to.To)
		return request(ctx, s, span{first, last, to.Generation})
	})
}

// query reads from a shard. If it meets an overdue key, it commits the time and
// reads by the shard's clock alone.
func query(ctx context.Context, s host.Shard, stale bool, encode func(view) []byte) (*decoder, error) {
	read := s.Read
	if stale {
		read = s.ReadStale
	}
	d, err := replyOf(read(ctx, encode(view{now: time.Now().UnixMilli(), stale: stale})))
	if !errors.Is(err, errOverdue) {
		return d, err
	}
	if _, err := s.Write(ctx, []byte{typeTick}); err != nil {
		return nil, err
	}
	return replyOf(s.Read(ctx, encode(view{})))
}

func replyOf(reply []byte, err error) (*decoder, error) {
	if err != nil {
		return nil, err
	}
	d := &decoder{rest: reply}
	return d, d.status()
}
