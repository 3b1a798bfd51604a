package client

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/internal/client/watchcursor"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

// resumeTimeout is how long a watch looks for a host that can serve it, unless Config.Timeout says.
const resumeTimeout = 30 * time.Second

// keptEvents bounds the buffer that an idle watch keeps.
const keptEvents = 16

var errWatchClosed = errors.New("the watch is closed")

// A Watch follows the changes of some keys, and moves to another host when its own fails or is cut
// off. All of a client's watches on a host share one stream, and one that is not read holds up
// none of the others. One goroutine at a time may use it, but any may call Close.
type Watch struct {
	client  *Client
	request ops.WatchRequest
	cursor  watchcursor.Tracker
	events  []ops.Event
	signal  runq.Signal
	// host serves it, or was the last to fail.
	host shard.HostID

	mu     sync.Mutex
	inbox  *inbox // nil while it has no host
	closed bool
}

// Watch starts a watch, which gets every change that commits after it returns. The context bounds
// only this call. The watch must be closed. The cluster must be at level 2, or the error is
// [shard.ErrNeedsUpgrade]. A cursor may be refused with a [feed.ErrCursorLost] or a [feed.ErrBadCursor].
func (c *Client) Watch(ctx context.Context, request ops.WatchRequest) (_ *Watch, err error) {
	if len(request.Key) > ops.MaxKeyBytes {
		return nil, ops.ErrKeyTooLarge
	}
	w := &Watch{client: c, request: request, signal: runq.NewSignal()}
	w.request.Key, w.request.After = bytes.Clone(request.Key), ""
	if w.cursor.Cursor, err = feed.ParseCursor(request.After); err != nil {
		return nil, err
	}
	ctx, cancel := c.bound(ctx)
	defer cancel()
	if err := w.connect(ctx, nil); err != nil {
		return nil, err
	}
	return w, nil
}

// Events yields each change once. Those of a key are in order, and those of a transaction come
// together. An error is the last thing that it yields.
//
// If no host can serve the watch for Config.Timeout, or 30 seconds without one, the error says
// why. Events may then be called again, and goes on where it was. After a [feed.ErrCursorLost]
// some changes cannot be had any more, so start a new watch with Initial.
func (w *Watch) Events(ctx context.Context) iter.Seq2[ops.Event, error] {
	return func(yield func(ops.Event, error) bool) {
		for e := new(ops.Event); ; {
			for w.cursor.Next(e, w.request.Progress) {
				if !yield(*e, nil) {
					return
				}
			}
			if err := w.fetch(ctx); err != nil {
				yield(ops.Event{}, err)
				return
			}
		}
	}
}

// Cursor returns the place after the last event that was yielded, for [ops.WatchRequest.After].
func (w *Watch) Cursor() string { return w.cursor.Cursor.String() }

// Close ends the watch.
func (w *Watch) Close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed = true; w.inbox != nil {
		w.inbox.cancel()
	}
}

func (w *Watch) setInbox(in *inbox) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.inbox != nil {
		w.inbox.cancel()
	}
	if w.inbox = in; in != nil && w.closed {
		in.cancel()
	}
}

// fetch gives the cursor the next changes.
func (w *Watch) fetch(ctx context.Context) error {
	for {
		var u *pb.WatchManyResponse_Update
		err := ctx.Err()
		if err == nil && w.inbox != nil {
			u, err = w.await(ctx)
		}
		switch {
		case u != nil:
			changes, err := apiconv.ChangesFromProto(w.events, u)
			if w.events = changes.Events; err == nil {
				w.cursor.Add(changes)
			}
			return err
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(err, errUnread):
			err = nil
		case err != nil && !isTemporary(err):
			return err
		}
		resuming, cancel := context.WithTimeout(ctx, cmp.Or(w.client.timeout, resumeTimeout))
		err = w.connect(resuming, err)
		if cancel(); err != nil {
			return err
		}
	}
}

func isTemporary(err error) bool {
	failure, ok := errors.AsType[apiconv.RemoteError](err)
	return ok && failure.Temporary()
}

func (w *Watch) await(ctx context.Context) (*pb.WatchManyResponse_Update, error) {
	for {
		if u, err := w.inbox.next(); u != nil || err != nil {
			return u, err
		}
		if clear(w.events); cap(w.events) > keptEvents {
			w.events = nil
		}
		if !w.signal.Wait(ctx) {
			return nil, ctx.Err()
		}
	}
}

// connect tries one host after another. Unless obstacle is nil, the last has failed with it.
func (w *Watch) connect(ctx context.Context, obstacle error) error {
	for attempt := 0; ; attempt++ {
		err := ctx.Err()
		if obstacle != nil {
			err = remote.Pause(ctx, attempt)
		}
		if err == nil {
			err = w.start(ctx, obstacle != nil)
		}
		if err == nil {
			return nil
		}
		if w.setInbox(nil); w.client.links.life.Err() != nil {
			return ErrClosed
		} else if ctx.Err() != nil && obstacle != nil {
			return remote.TimedOut(fmt.Errorf("%w: %w", ctx.Err(), obstacle), obstacle)
		} else if !isTemporary(err) {
			return err
		}
		obstacle = err
	}
}

func (w *Watch) start(ctx context.Context, elsewhere bool) error {
	c := w.client
	if err := c.routes.ensure(ctx); err != nil {
		return err
	}
	l, err := c.links.pick(ctx, w.chooseHost(ctx, elsewhere))
	if err != nil {
		return err
	}
	stream, err := c.links.watchLinkTo(l.addr)
	if err != nil {
		return err
	}
	request := apiconv.WatchToProto(w.request)
	if len(w.cursor.Cursor.Places) > 0 {
		request.After, request.Initial = w.Cursor(), len(w.cursor.Cursor.Note) > 0
	}
	w.host = l.host
	w.setInbox(stream.start(request, w.signal))
	first, err := w.await(ctx)
	if err == nil && request.After == "" {
		w.cursor.Cursor, err = feed.ParseCursor(first.GetCursor())
	}
	return err
}

// chooseHost prefers the leader of a watch's one shard, whose events need no hop. Zero is any host.
func (w *Watch) chooseHost(ctx context.Context, elsewhere bool) shard.HostID {
	c := w.client
	if elsewhere {
		c.links.mu.RLock()
		defer c.links.mu.RUnlock()
		others := slices.DeleteFunc(slices.Collect(maps.Keys(c.links.addresses)), func(h shard.HostID) bool { return h == w.host })
		if len(others) > 0 {
			return others[rand.N(len(others))]
		}
	} else if w.request.Exact || ops.Tag(w.request.Key) != nil {
		to, _ := c.router.Route(ctx, ops.SlotKey(ops.Slot(w.request.Key))) // there is a map
		return to.Host
	}
	return 0
}
