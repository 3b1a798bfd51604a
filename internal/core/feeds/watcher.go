package feeds

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/base/feedfmt"
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/shard"
)

// verifyParallel bounds the reads with which one watch begins.
const verifyParallel = 64

var errWatcherClosed = errors.New("the watcher is closed")

// A watcher is a [feed.Watcher]. The hub's lock guards it.
type watcher struct {
	feedfmt.Seal

	hub          *Hub
	keys, routes feed.Range
	wake         func()
	// signal is nil until Next has had to wait.
	signal runq.Signal

	// origin is its cursor, without places.
	origin feed.Cursor
	parts  []*part
	// due are the parts to read, in turn. If the last batch was partial, its part is first.
	due     runq.FIFO[*part]
	partial bool
	// unreached counts the parts that have yet to reach their goals.
	unreached int
	caughtUp  bool
	err       error

	// rest is what Events has yet to yield of a batch, and restCursor is before that.
	rest       *feed.Batch
	restCursor feed.Cursor
}

// Watch follows the shards of o.After. It returns once each has shown that its history has
// the cursor's position.
func (h *Hub) Watch(ctx context.Context, o feed.Options) (feed.Watcher, error) {
	w := &watcher{hub: h, keys: o.Keys, routes: o.Routed(), wake: o.Wake, origin: feed.Cursor{Cluster: o.After.Cluster, Scope: o.After.Scope}}
	h.mu.Lock()
	if h.life.Err() != nil {
		h.mu.Unlock()
		return nil, shard.ErrClosed
	}
	for _, place := range o.After.Places {
		w.addPart(place)
	}
	parts := slices.Clone(w.parts)
	h.mu.Unlock()

	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(verifyParallel)
	for _, p := range parts {
		reads.Go(func() error {
			_, err := w.readHistory(ctx, p, 0)
			return err
		})
	}
	if err := reads.Wait(); err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func (w *watcher) addPart(place feed.Place) {
	at := feedfmt.Position(place.Position)
	p := &part{watcher: w, tail: w.hub.tailOf(place.Shard), slot: -1, next: at, reported: at}
	if !w.caughtUp {
		p.goal = math.MaxUint64
		w.unreached++
	}
	p.tail.parts[p] = struct{}{}
	p.tail.idle.join(p, commonPrefix(w.keys))
	w.parts = append(w.parts, p)
	w.due.Push(p)
}

func (p *part) detach() {
	p.tail.idle.leave(p)
	delete(p.tail.parts, p)
	p.tail.release()
}

func (w *watcher) enqueue(p *part) {
	if w.due.Push(p); w.due.Len() == 1 {
		w.notify()
	}
}

func (w *watcher) notify() {
	if w.wake != nil {
		w.wake()
	}
	if w.signal != nil {
		w.signal.Notify()
	}
}

// end leaves the parts in place, for the cursor.
func (w *watcher) end(err error) {
	if w.err != nil {
		return
	}
	w.err = err
	for _, p := range w.parts {
		p.detach()
	}
	w.notify()
}

func (w *watcher) Close() {
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	w.end(errWatcherClosed)
}

func (w *watcher) Cursor() feed.Cursor {
	if w.rest != nil {
		return w.restCursor.Clone()
	}
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	c := w.origin
	for _, p := range w.parts {
		c.Set(placeOf(p.tail.id, p.reported))
	}
	return c
}

// isBehind reports whether the first due part needs more than its tail has.
func (w *watcher) isBehind() bool {
	if w.err != nil || w.due.Len() == 0 {
		return false
	}
	p := *w.due.Front()
	t := p.tail
	return !p.verified || p.next.Offset < t.recent.start.Offset || p.next.Offset >= t.at.Offset && (w.partial || p.next.Offset < p.goal)
}

func (w *watcher) Behind() bool {
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	return w.isBehind()
}

func (w *watcher) Poll() (b feed.Batch, ok bool, err error) {
	if w.rest != nil {
		b, w.rest = *w.rest, nil
		return b, true, nil
	}
	if b, ok, err = w.takeRecent(); ok {
		b.Events = within(b.Events, w.keys)
	}
	return b, ok, err
}

// takeRecent returns a batch that has the events of all keys.
func (w *watcher) takeRecent() (b feed.Batch, ok bool, err error) {
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	for w.err == nil && w.due.Len() > 0 && !w.isBehind() {
		p := *w.due.Front()
		s := span{end: p.next}
		if p.next.Offset < p.tail.at.Offset {
			s = p.tail.recent.read(p.next, p.tail.at, w.keys)
		}
		moved := s.end != p.reported
		if b = w.advance(p, s); moved || b.CaughtUp {
			return b, true, nil
		}
	}
	return feed.Batch{}, false, w.err
}

func isOf(e *feed.Event, keys feed.Range) bool {
	return e.ToAll || feedfmt.InRange(e.Key, keys.Start, keys.End)
}

// within shares its input if that has no other events.
func within(events []feed.Event, keys feed.Range) []feed.Event {
	n := 0
	for n < len(events) && isOf(&events[n], keys) {
		n++
	}
	kept := events[:n:n]
	for ; n < len(events); n++ {
		if isOf(&events[n], keys) {
			kept = append(kept, events[n])
		}
	}
	return kept
}

// advance moves the first due part past a span.
func (w *watcher) advance(p *part, s span) feed.Batch {
	t := p.tail
	b := feed.Batch{Events: s.events, End: placeOf(t.id, s.end), Partial: s.partial}
	p.next, p.reported, w.partial = s.end, s.end, s.partial
	if s.split != nil {
		child, end := s.split.Child()
		start := string(s.split.Key)
		if (w.routes.End == "" || start < w.routes.End) && (len(end) == 0 || w.routes.Start < string(end)) {
			b.Child, b.Last = shard.ID(child), w.routes.Start >= start
			w.addPart(placeOf(b.Child, s.end))
		}
	}
	if p.goal != 0 && (s.end.Offset >= p.goal || b.Last) {
		p.goal = 0
		w.unreached--
	}
	if !w.caughtUp && w.unreached == 0 {
		w.caughtUp, b.CaughtUp = true, true
	}
	if s.partial {
		return b
	}
	switch w.due.Pop(); {
	case b.Last:
		w.parts = slices.DeleteFunc(w.parts, func(o *part) bool { return o == p })
		p.detach()
	case p.next.Offset < max(t.at.Offset, p.goal) || !p.verified:
		w.due.Push(p)
	default:
		t.idle.add(p)
		t.release()
	}
	return b
}

// readHistory reads about so many bytes from where a due part is, and verifies that position.
func (w *watcher) readHistory(ctx context.Context, p *part, bytes uint64) (feedfmt.Page, error) {
	h, id := w.hub, p.tail.id
	page, err := h.query(ctx, id, feedfmt.Query{After: p.next, Bytes: bytes, From: w.keys.Start, End: w.keys.End})
	if err == nil && (page.Lost || page.Limit == 0) {
		err = feed.ErrCursorLost
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case w.err != nil:
		return page, w.err
	case err != nil:
		if err = fmt.Errorf("watching shard %d: %w", id, err); ctx.Err() == nil {
			w.end(err)
		} else if !errors.Is(err, ctx.Err()) { // the caller must be able to tell that the watcher goes on
			err = fmt.Errorf("%w: %w", ctx.Err(), err)
		}
		return page, err
	}
	p.verified, p.goal = true, min(p.goal, page.Head.Offset)
	p.tail.start(page.Status)
	return page, nil
}

func (w *watcher) catchUp(ctx context.Context, p *part) (feed.Batch, error) {
	page, err := w.readHistory(ctx, p, batchBytes)
	if err != nil {
		return feed.Batch{}, err
	}
	s := span{end: page.End, partial: page.Partial}
	for r := range page.All {
		switch r.Kind {
		case feedfmt.Skip:
		case feedfmt.Split:
			s.split = &r
		default:
			s.events = append(s.events, eventOf(p.tail.id, &r))
		}
	}
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	if w.err != nil {
		return feed.Batch{}, w.err
	}
	return w.advance(p, s), nil
}

func (w *watcher) Next(ctx context.Context) (feed.Batch, error) {
	for ctx.Err() == nil {
		if b, ok, err := w.Poll(); ok || err != nil {
			return b, err
		}
		if behind, wait := w.obstacle(); behind != nil {
			return w.catchUp(ctx, behind)
		} else if wait != nil {
			select {
			case <-wait:
			case <-ctx.Done():
			}
		}
	}
	return feed.Batch{}, ctx.Err()
}

// obstacle returns the part whose history must be read, or else what to wait for, if anything.
func (w *watcher) obstacle() (behind *part, wait runq.Signal) {
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	switch {
	case w.isBehind():
		return *w.due.Front(), nil
	case w.err != nil || w.due.Len() > 0:
		return nil, nil
	case w.signal == nil:
		w.signal = runq.NewSignal()
	}
	return nil, w.signal
}

func (w *watcher) Events(ctx context.Context) iter.Seq2[feed.Event, error] {
	return func(yield func(feed.Event, error) bool) {
		for cursor := w.Cursor(); ; {
			b, err := w.Next(ctx)
			if err != nil {
				yield(feed.Event{}, err)
				return
			}
			for w.rest, w.restCursor = &b, cursor; len(b.Events) > 0; {
				e := b.Events[0]
				b.Events = b.Events[1:]
				if w.restCursor.Set(e.Place); !yield(e, nil) {
					return
				}
			}
			w.rest = nil
			cursor.Advance(&b)
		}
	}
}
