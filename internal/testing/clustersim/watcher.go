package clustersim

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/testing/swarm"
	"github.com/rafthost/raft-host/internal/testing/watchcheck"
	"github.com/rafthost/raft-host/kv/ops"
)

// A watcher follows the clients' keys from some time in the storm. It takes its cursor to
// another host after each error, and now and then without one.
type watcher struct {
	*world
	r *rand.Rand

	// The world's mutex guards these, which are unset until the watch has begun.
	stream *watchcheck.Stream
	since  moment
}

func (wr *watcher) run(ctx context.Context) {
	sleep(wr.storm, upTo(wr.r, stormTime))
	for cursor := ""; sleep(ctx, 50*time.Millisecond+upTo(wr.r, swarm.Pick(wr.r, 100*time.Millisecond, 4*time.Second))); {
		p := wr.anyProcess(wr.r)
		if p == nil {
			continue
		}
		var err error
		switch cursor, err = wr.follow(ctx, p, cursor); {
		case errors.Is(err, feed.ErrCursorLost) && wr.restore:
			wr.reach(cursorLost)
			wr.locked(func() { wr.stream, cursor = nil, "" })
		case errors.Is(err, feed.ErrCursorLost) || errors.Is(err, feed.ErrBadCursor):
			wr.failf("watch: through %s: %w", p.name, err)
		}
	}
}

// follow returns the cursor at which it stopped.
func (wr *watcher) follow(ctx context.Context, p *process, cursor string) (string, error) {
	ctx, cancel := p.within(ctx, swarm.Pick(wr.r, time.Second, 20*time.Second))
	defer cancel()
	w, err := p.store.Watch(ctx, ops.WatchRequest{Key: []byte(keyPrefix), Initial: true, After: cursor})
	if err != nil {
		return cursor, err
	}
	defer w.Close()
	if now := wr.history.now(); cursor == "" {
		wr.locked(func() { wr.stream, wr.since = new(watchcheck.Stream), now })
	} else {
		wr.reach(watchResumed)
	}
	left := swarm.Pick(wr.r, 3, 1000, 1000)
	for e, failure := range w.Events(ctx) {
		if err = failure; err != nil {
			break
		}
		wr.stream.Add(e)
		if left--; left == 0 {
			break
		}
	}
	if err != nil && ctx.Err() == nil && !errors.Is(err, feed.ErrCursorLost) {
		wr.reach(watchCutOff)
	}
	return w.Cursor(), err
}

// checkWatchers returns nil once every stream is whole.
func (w *world) checkWatchers(r *rand.Rand) error {
	p := w.anyProcess(r)
	if len(w.watching) == 0 || p.host.Level() < 2 {
		return nil
	}
	ctx, cancel := p.within(w.running, 5*time.Second)
	defer cancel()
	page, err := p.store.Scan(ctx, ops.Scan{Prefix: []byte(keyPrefix)})
	if err != nil {
		return err
	}
	for i, wr := range w.watching {
		var stream *watchcheck.Stream
		var since moment
		if w.locked(func() { stream, since = wr.stream, wr.since }); stream == nil {
			return fmt.Errorf("watcher %d has not begun", i)
		}
		if err := stream.Check(w.history.writes(since), page.Entries); err != nil {
			return fmt.Errorf("watcher %d: %w", i, err)
		}
	}
	return nil
}

var writeKinds = map[callKind]ops.Kind{
	callPut: ops.Put, callGuarded: ops.Put, callAppend: ops.Append, callExpire: ops.Expire, callDelete: ops.Delete, callErase: ops.Delete,
}

// writes returns the calls that may have changed the clients' keys.
func (h *history) writes(since moment) map[string][]watchcheck.Write {
	h.mu.Lock()
	defer h.mu.Unlock()
	writes := map[string][]watchcheck.Write{}
	for _, key := range keys {
		for _, op := range h.byKey[key] {
			c := op.Input.(call)
			needsKey := c.kind == callExpire || c.kind == callDelete
			if c.kind != callRead && !c.refused && (!needsKey || c.found || !c.known()) {
				writes[key] = append(writes[key], watchcheck.Write{
					Op: ops.Op{Kind: writeKinds[c.kind], Value: []byte(c.value)}, Version: c.version,
					Required: c.known() && c.kind != callErase && op.Call > since.order,
				})
			}
		}
	}
	return writes
}
