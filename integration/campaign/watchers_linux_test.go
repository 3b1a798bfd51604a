package campaign

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/internal/testing/watchcheck"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

const watchedPrefix = "key/"

// startWatchers has one watcher keep its watch, and one start anew from its cursor after every
// few events. The function that it returns requires that both have seen every write once.
func (r *round) startWatchers() (check func()) {
	ctx, stop := context.WithCancel(r.t.Context())
	var running sync.WaitGroup
	r.t.Cleanup(running.Wait)
	var streams []*watchcheck.Stream
	for _, eventsPerWatch := range []int{-1, 40} {
		kv, stream := r.cluster.Client(), new(watchcheck.Stream)
		w, err := kv.Watch(ctx, ops.WatchRequest{Key: []byte(watchedPrefix), Initial: true})
		must(r.t, err)
		streams = append(streams, stream)
		running.Go(func() { r.follow(ctx, kv, w, stream, eventsPerWatch) })
	}
	return func() {
		defer stop()
		kv := r.cluster.Client()
		harness.Eventually(r.t, func() error {
			page, err := kv.Scan(ctx, ops.Scan{Prefix: []byte(watchedPrefix), Limit: ops.MaxPageEntries})
			if err != nil {
				return err
			}
			// If both have the same fault, it is hardly one of delivery.
			var faults []error
			for i, stream := range streams {
				if err := stream.Check(r.writes(), page.Entries); err != nil {
					faults = append(faults, fmt.Errorf("watcher %d: %w", i, err))
				}
			}
			return errors.Join(faults...)
		})
	}
}

func (r *round) follow(ctx context.Context, kv *client.Client, w *client.Watch, stream *watchcheck.Stream, eventsPerWatch int) {
	for ctx.Err() == nil {
		left := eventsPerWatch
		for e, err := range w.Events(ctx) {
			if err != nil {
				break // the next watch says why
			}
			stream.Add(e)
			r.count("event")
			if left--; left == 0 {
				break
			}
		}
		w.Close()
		next, err := kv.Watch(ctx, ops.WatchRequest{Key: []byte(watchedPrefix), After: w.Cursor()})
		if errors.Is(err, feed.ErrCursorLost) || errors.Is(err, feed.ErrBadCursor) {
			r.t.Errorf("a watcher: %v", err)
			return
		} else if err == nil {
			w = next
		}
	}
}

// writes returns the operations that changed a watched key, or may have.
func (h *history) writes() map[string][]watchcheck.Write {
	h.mu.Lock()
	defer h.mu.Unlock()
	writes := map[string][]watchcheck.Write{}
	for key, operations := range h.byKey {
		if !strings.HasPrefix(key, watchedPrefix) {
			continue
		}
		for _, op := range operations {
			in, out := op.Input.(request), op.Output.(reply)
			w := watchcheck.Write{Version: out.version, Required: !out.unknown}
			switch {
			case in.verb == read || out.refused:
				continue
			case in.verb == swap:
				w.Op = ops.Op{Kind: ops.Put, Value: strconv.AppendInt(nil, in.n, 10)}
			case in.verb == increment:
				w.Op = ops.Op{Kind: ops.Increment, N: in.n}
			default:
				w.Op = ops.Op{Kind: ops.Delete}
			}
			writes[key] = append(writes[key], w)
		}
	}
	return writes
}
