package kv

import (
	"cmp"
	"container/heap"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

const (
	defaultPageEntries = 1000
	// fetchParallel bounds the reads of values that were too large to be listed.
	fetchParallel = 16
	// entryFramingBytes is more than the API adds to an entry's key and value.
	entryFramingBytes = 40
	// pageBytes leaves room for the next page's key and the message around the page, so
	// that it all fits in ops.MaxPageBytes, which is also gRPC's default limit.
	pageBytes = ops.MaxPageBytes - ops.MaxKeyBytes - 1<<10
)

// Scan returns one page of keys in bytewise order, or its reverse. Each key is read
// linearizably, but the page is not of one instant. For an End or Reverse the cluster
// must be at level 2, or the error is [shard.ErrNeedsUpgrade].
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
	g := merge{store: s, scan: &scan, kind: typeScanRange}
	if err := s.needRanges(ctx, "a scan with an end, or in reverse,"); err != nil {
		if g.kind = typeScan; scan.Reverse || len(scan.End) > 0 {
			return ops.Page{}, err
		}
	}
	scan.Limit = min(cmp.Or(scan.Limit, defaultPageEntries), ops.MaxPageEntries)
	shards := len(m.Ranges(ops.SlotKey(slots.first), ops.SlotKey(slots.last+1)))
	q := listQuery{
		span: slots, keys: ops.Range{Prefix: scan.Prefix, From: scan.From, End: scan.End}, reverse: scan.Reverse,
		limit: min(scan.Limit, withMargin(float64(scan.Limit)/float64(shards))), share: pageBytes / shards,
	}
	switch {
	case scan.Bare:
		g.detail = detailBare
	case scan.KeysOnly:
		g.detail = detailVersions
	default:
		q.inline = min(2*ops.MaxPageBytes/(shards*q.limit), ops.MaxPageBytes)
	}
	q.detail = g.detail
	g.parts.less = func(a, b *part) bool { return order(scan.Reverse, a.head(), b.head()) < 0 }
	if err := g.list(ctx, q); err != nil {
		return ops.Page{}, err
	}
	l, err := g.merge(ctx)
	if err != nil {
		return ops.Page{}, err
	}
	return g.page(ctx, l)
}

// needRanges says why typeScanRange and typeCountRange may not be sent, or returns nil.
func (s *Store) needRanges(ctx context.Context, what string) error {
	if _, err := s.currentMap(ctx); err != nil {
		return err
	}
	if s.host.Level() < indexLevel {
		return fmt.Errorf("%s needs level %d: %w", what, indexLevel, shard.ErrNeedsUpgrade)
	}
	return nil
}

func slotsOf(scan *ops.Scan) (span, error) {
	switch {
	case max(len(scan.Prefix), len(scan.From), len(scan.End)) > ops.MaxKeyBytes:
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
	kind   byte
	detail detail
	parts  heapOf[part]
}

// A part is what is left of one shard's listing. It has entries or a next key.
type part struct {
	listing
	query *listQuery
}

// head is a key that none of the shard's remaining keys comes before.
func (p *part) head() []byte {
	if len(p.entries) > 0 {
		return p.entries[0].Key
	}
	return p.next
}

// rest asks for more of the shard's keys, as far as the page has room for them.
func (p *part) rest(entries, bytes int) listQuery {
	q := *p.query
	q.limit, q.share = min(4*q.limit, entries), min(4*q.share, bytes)
	if q.reverse {
		q.keys.End = p.next
	} else {
		q.keys.From = p.next
	}
	return q
}

func (g *merge) list(ctx context.Context, all listQuery) error {
	var mu sync.Mutex
	return g.store.each(ctx, all.span, func(ctx context.Context, id shard.ID, slots span) error {
		q := all
		q.span = slots
		d, err := g.store.query(ctx, id, g.scan.Stale, func(v view) []byte { return q.encode(g.kind, v) })
		if err != nil {
			return err
		}
		l := d.listing()
		if err := d.finish(); err != nil || len(l.entries) == 0 {
			return err
		}
		mu.Lock()
		defer mu.Unlock()
		g.parts.push(part{l, &q})
		return nil
	})
}

// merge takes the first entries. It goes back to a shard whose part runs out, unless
// the page already has half its bytes.
func (g *merge) merge(ctx context.Context) (l listing, err error) {
	for size := 0; g.parts.Len() > 0; {
		p := &g.parts.items[0]
		room := pageBytes / 2
		if len(p.entries) > 0 {
			size, room = size+p.entries[0].weight(g.detail), pageBytes
		}
		switch {
		case len(l.entries) == g.scan.Limit || len(l.entries) > 0 && size > room:
			l.stopAt(p.head(), g.scan.Reverse)
			return l, nil
		case len(p.entries) == 0:
			dry := g.parts.pop()
			if err := g.list(ctx, dry.rest(g.scan.Limit-len(l.entries), pageBytes-size)); err != nil {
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

// page fetches the values that were not listed. Their keys may have changed since.
func (g *merge) page(ctx context.Context, l listing) (ops.Page, error) {
	if g.detail == detailValues {
		fetches, ctx := errgroup.WithContext(ctx)
		fetches.SetLimit(fetchParallel)
		for i := range l.entries {
			if e := &l.entries[i]; len(e.Value) < e.size {
				fetches.Go(func() error { return g.fetch(ctx, e) })
			}
		}
		if err := fetches.Wait(); err != nil {
			return ops.Page{}, err
		}
		l.entries = slices.DeleteFunc(l.entries, func(e listed) bool { return e.Version == 0 })
	}
	entries, size := make([]ops.Entry, 0, len(l.entries)), 0
	for i, e := range l.entries {
		if size += e.weight(g.detail); i > 0 && size > pageBytes {
			l.entries = l.entries[:i]
			l.stopAt(e.Key, g.scan.Reverse)
			break
		}
		if g.detail == detailBare {
			e.Version, e.Expires = 0, 0
		}
		entries = append(entries, e.Entry)
	}
	return ops.Page{Entries: entries, Next: l.next}, nil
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

// Flush deletes every key, atomically in each shard but not across them.
func (s *Store) Flush(ctx context.Context) error {
	var begun atomic.Bool
	err := s.each(ctx, span{last: ops.Slots - 1}, func(ctx context.Context, id shard.ID, slots span) error {
		begun.Store(true)
		command := slots.appendTo([]byte{typeFlush})
		if _, err := replyOf(s.host.Shard(id).Write(ctx, command)); !errors.Is(err, multishard.ErrLocked) {
			return err
		}
		outcome, err := s.keys.Transact(ctx, multishard.Transaction{Parts: []multishard.Part{{Key: ops.SlotKey(slots.first), Command: command}}})
		if err == nil {
			_, err = replyOf(outcome.Results[0], nil)
		}
		return err
	})
	if err != nil && begun.Load() && !errors.Is(err, shard.ErrOutcomeUnknown) {
		return fmt.Errorf("%w: some shards may have been flushed: %w", shard.ErrOutcomeUnknown, err)
	}
	return err
}

// each runs a request on every shard that owns some of the slots.
func (s *Store) each(ctx context.Context, slots span, request func(context.Context, shard.ID, span) error) error {
	return s.keys.Each(ctx, ops.SlotKey(slots.first), ops.SlotKey(slots.last+1), func(ctx context.Context, _ host.Shard, to router.Target) error {
		first, last := ops.SlotSpan(to.From, to.To)
		return request(ctx, to.Shard, span{first, last, to.Generation})
	})
}

// query reads from a shard. If it meets an overdue key, it commits the time and reads by the
// shard's clock alone. If it meets a lock, it waits for those that the shard had then.
func (s *Store) query(ctx context.Context, id shard.ID, stale bool, encode func(view) []byte) (d *decoder, err error) {
	from, v := s.host.Shard(id), view{now: time.Now().UnixMilli(), stale: stale}
	if stale {
		return replyOf(from.ReadStale(ctx, encode(v)))
	}
	read := func() (err error) {
		if d, err = replyOf(from.Read(ctx, encode(v))); !errors.Is(err, errOverdue) {
			return err
		}
		if _, err = from.Write(ctx, []byte{typeTick}); err == nil {
			v.now = 0
			d, err = replyOf(from.Read(ctx, encode(v)))
		}
		return err
	}
	err = read()
	if locked, ok := isLocked(err); ok {
		v.passes = locked.number
		err = s.keys.WhileLocked(ctx, id, read)
	}
	return d, err
}

func replyOf(reply []byte, err error) (*decoder, error) {
	if err != nil {
		return nil, err
	}
	d := new(newDecoder(reply))
	return d, d.status()
}
