package kv

import (
	"bytes"
	"context"
	"fmt"
	"iter"
	"slices"
	"sort"
	"sync"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/client/watchcursor"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// A Watch follows the changes of some keys. It has no goroutine and no queue, so one that is
// not read delays nobody. One goroutine at a time may use it, and must close it. Its errors are
// those of a [feed.Watcher].
type Watch struct {
	store   *Store
	request ops.WatchRequest
	options feed.Options
	cursor  watchcursor.Tracker

	// listing is nil once the present keys are listed, and watcher is nil until then.
	listing *initialKeys
	watcher feed.Watcher
	// syncing reports that an [ops.EventSynced] is still to come.
	syncing bool
}

// initialKeys lists the keys that have not changed since a watch's first cursor. The others
// come as events, so none is missed or repeated, and the listing need not be of one instant.
type initialKeys struct {
	// versions has each shard's progress at that cursor, in the order of their slots.
	versions []progress
	scan     ops.Scan
	// first is the page that was read before the watch was returned.
	first *ops.Page
}

// Watch starts a watch, which gets every change that commits after it returns. The context bounds
// only this call. The cluster must be at level 2, or the error is [shard.ErrNeedsUpgrade].
func (s *Store) Watch(ctx context.Context, request ops.WatchRequest) (*Watch, error) {
	return s.WatchWithWake(ctx, request, nil)
}

// WatchWithWake is Watch for a server that serves many from one goroutine. It calls wake whenever
// [Watch.Poll] may have something new. That function must not wait, or call the watch.
func (s *Store) WatchWithWake(ctx context.Context, request ops.WatchRequest, wake func()) (_ *Watch, err error) {
	if len(request.Key) > ops.MaxKeyBytes {
		return nil, ops.ErrKeyTooLarge
	}
	w := &Watch{store: s, request: request, options: feedOptions(&request)}
	w.request.Key, w.request.After, w.options.Wake = bytes.Clone(request.Key), "", wake
	if w.cursor.Cursor, err = feed.ParseCursor(request.After); err != nil {
		return nil, err
	}
	if request.After == "" {
		if err := w.begin(ctx); err != nil {
			return nil, err
		}
	}
	var description []byte
	if description, _, w.syncing = w.cursor.Listing(); len(description) > 0 {
		err = w.beginListing(ctx, request.After != "")
	} else {
		err = w.follow(ctx)
	}
	if err != nil {
		return nil, err
	}
	return w, nil
}

func feedOptions(r *ops.WatchRequest) feed.Options {
	o := feed.Options{Space: Kind, Keys: feed.Prefix(string(r.Key)), Routes: &feed.Range{Start: ops.SlotKey(0), End: ops.SlotKey(ops.Slots)}}
	if r.Exact {
		o.Keys = feed.Key(string(r.Key))
	}
	if r.Exact || ops.Tag(r.Key) != nil {
		slot := ops.Slot(r.Key)
		o.Routes = &feed.Range{Start: ops.SlotKey(slot), End: ops.SlotKey(slot + 1)}
	}
	return o
}

// begin makes the cursor of the present.
func (w *Watch) begin(ctx context.Context) error {
	heads, err := w.store.keys.FeedHeads(ctx, *w.options.Routes)
	if err != nil {
		return err
	}
	w.cursor.Cursor = w.options.NewCursor(w.store.host.ClusterID())
	if w.request.Initial {
		return w.beginInitial(ctx)
	}
	for _, head := range heads {
		w.cursor.Cursor.Set(head.Place)
	}
	return nil
}

// beginInitial asks each shard, which now records, for its place and its versions at one instant.
func (w *Watch) beginInitial(ctx context.Context) error {
	var mu sync.Mutex
	var all []progress
	first, last := ops.SlotSpan(w.options.Routes.Start, w.options.Routes.End)
	err := w.store.each(ctx, span{first: first, last: last}, func(ctx context.Context, id shard.ID, slots span) error {
		p, head, err := w.store.progressOf(ctx, id, slots, false)
		if err == nil {
			mu.Lock()
			defer mu.Unlock()
			all = append(all, p)
			w.cursor.Cursor.Set(feed.Place{Shard: id, Position: head})
		}
		return err
	})
	slices.SortFunc(all, func(a, b progress) int { return a.firstSlot - b.firstSlot })
	var versions []byte
	for i := range all {
		versions = all[i].appendTo(versions)
	}
	w.cursor.SetListing(versions, nil)
	return err
}

// beginListing reads the first page at once, so that a short list is of the time of the call.
func (w *Watch) beginListing(ctx context.Context, resumed bool) error {
	description, from, _ := w.cursor.Listing()
	l := &initialKeys{scan: ops.Scan{Prefix: w.request.Key, From: bytes.Clone(from), KeysOnly: w.request.KeysOnly, Limit: ops.MaxPageEntries}}
	d := newDecoder(description)
	for d.More() {
		l.versions = append(l.versions, d.progress())
	}
	if d.finish() != nil {
		return fmt.Errorf("%w: it is not one of the store", feed.ErrBadCursor)
	}
	if resumed { // a cursor that is of no use is refused before any key is listed
		if err := w.follow(ctx); err != nil {
			return err
		}
		w.watcher.Close()
		w.watcher = nil
	}
	w.listing = l
	page, err := w.readPage(ctx)
	l.first = &page
	return err
}

func (w *Watch) follow(ctx context.Context) (err error) {
	o := w.options
	o.After = w.cursor.Cursor
	w.watcher, err = w.store.keys.Watch(ctx, o)
	return err
}

func (w *Watch) readPage(ctx context.Context) (ops.Page, error) {
	if !w.request.Exact {
		return w.store.Scan(ctx, w.listing.scan)
	} else if len(w.listing.scan.From) > 0 {
		return ops.Page{}, nil
	}
	op := ops.Op{Kind: ops.Get, Key: w.request.Key}
	if w.request.KeysOnly {
		op.Kind = ops.Stat
	}
	r, err := w.store.one(ctx, op)
	if err != nil || !r.Found {
		return ops.Page{}, err
	}
	return ops.Page{Entries: []ops.Entry{{Key: op.Key, Value: r.Value, Version: r.Version, Expires: r.Expires}}}, nil
}

// list returns the next page of the present keys.
func (w *Watch) list(ctx context.Context, events []ops.Event) (ops.Changes, error) {
	l := w.listing
	if l.first == nil {
		page, err := w.readPage(ctx)
		if err != nil {
			return ops.Changes{}, err
		}
		l.first = &page
	}
	page := *l.first
	if l.first = nil; !l.scan.Advance(page) {
		w.listing = nil
	}
	for _, e := range page.Entries {
		slot := ops.Slot(e.Key)
		i := sort.Search(len(l.versions), func(i int) bool { return l.versions[i].firstSlot > slot })
		if i > 0 && l.versions[i-1].had(e.Version) {
			events = append(events, ops.Event{Type: ops.EventPut, Entry: e})
		}
	}
	return ops.Changes{Events: events}, nil
}

// Events yields each change once. Those of a key are in order, and those of a transaction come
// together. An error is the last thing that it yields.
func (w *Watch) Events(ctx context.Context) iter.Seq2[ops.Event, error] {
	return func(yield func(ops.Event, error) bool) {
		for {
			for e := new(ops.Event); w.cursor.Next(e, w.request.Progress); {
				if !yield(*e, nil) {
					return
				}
			}
			changes, err := w.next(ctx, nil)
			if err != nil {
				yield(ops.Event{}, err)
				return
			}
			w.cursor.Add(changes)
		}
	}
}

// Cursor returns the place after what was last yielded or returned, for [ops.WatchRequest.After].
func (w *Watch) Cursor() string { return w.cursor.Cursor.String() }

// Next waits for changes, and appends their events to buffer[:0]. Use either it and Poll, or Events.
func (w *Watch) Next(ctx context.Context, buffer []ops.Event) (ops.Changes, error) {
	changes, err := w.next(ctx, buffer[:0])
	w.cursor.Skip(changes)
	return changes, err
}

func (w *Watch) next(ctx context.Context, events []ops.Event) (ops.Changes, error) {
	if w.listing != nil {
		return w.list(ctx, events)
	}
	if w.watcher == nil {
		if err := w.follow(ctx); err != nil {
			return ops.Changes{}, err
		}
	}
	b, err := w.watcher.Next(ctx)
	if err != nil {
		return ops.Changes{}, err
	}
	return w.changesOf(&b, events)
}

func (w *Watch) changesOf(b *feed.Batch, events []ops.Event) (c ops.Changes, err error) {
	if c.Events, err = decodeEvents(events, b, w.request.KeysOnly); err != nil {
		return ops.Changes{}, err
	}
	c.Step, c.Synced = feed.Batch{End: b.End, Child: b.Child, Last: b.Last, Partial: b.Partial}, w.syncing && b.CaughtUp
	w.syncing = w.syncing && !b.CaughtUp
	return c, nil
}

// Poll is Next, but only for the changes that this host has in memory.
func (w *Watch) Poll(buffer []ops.Event) (c ops.Changes, ok bool, err error) {
	if w.watcher == nil {
		return c, false, nil
	}
	b, ok, err := w.watcher.Poll()
	if !ok {
		return c, false, err
	}
	c, err = w.changesOf(&b, buffer[:0])
	w.cursor.Skip(c)
	return c, err == nil, err
}

// Behind reports, after Poll has found nothing, that Next would read from a shard and not wait
// for a write.
func (w *Watch) Behind() bool { return w.watcher == nil || w.watcher.Behind() }

// Close ends the watch.
func (w *Watch) Close() {
	if w.watcher != nil {
		w.watcher.Close()
	}
}
