package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/net/mesh"
	"github.com/rafthost/raft-host/shard"
)

// callTimeouts is how many election timeouts a peer gets for a call that no caller waits for.
const callTimeouts = 10

// onHosts runs a job for each host, all at once. It asks for the hosts again as it waits,
// since more may join. It returns when those that are done are enough and the rest are not
// live, or with the first failure.
func (h *Host) onHosts(ctx context.Context, hosts func() []shard.HostID, job func(context.Context, shard.HostID) error,
	enough func(done map[shard.HostID]bool) bool,
) (done map[shard.HostID]bool, err error) {
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)

	var mu sync.Mutex
	started, finished := make(map[shard.HostID]bool), make(map[shard.HostID]bool)
	run := func(id shard.HostID) {
		switch err := job(ctx, id); {
		case err == nil:
			mu.Lock()
			defer mu.Unlock()
			finished[id] = true
		case !errors.Is(err, shard.ErrUnknownHost): // one that was expelled meanwhile is just not done
			cancel(h.withNames(fmt.Errorf("host %v: %w", id, err)))
		}
	}
	err = h.poll(ctx, func() (bool, error) {
		mu.Lock()
		done = maps.Clone(finished)
		mu.Unlock()
		busy := false
		for _, id := range hosts() {
			if !started[id] {
				started[id] = true
				wg.Go(func() { run(id) })
			}
			busy = busy || !done[id] && h.engine.Live(id)
		}
		return !busy && enough(done), nil
	})
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return done, err
}

func (h *Host) callUntilAnswered(ctx context.Context, to shard.HostID, name string, request []byte) (reply []byte, err error) {
	err = h.poll(ctx, func() (_ bool, err error) {
		reply, err = h.mesh.Call(ctx, to, name, request)
		if _, ok := errors.AsType[*mesh.HandlerError](err); ok || errors.Is(err, mesh.ErrUnreachable) {
			return false, nil
		}
		return true, err
	})
	return reply, err
}

// belonging lists the hosts that have not been expelled or replaced, in the order of their IDs.
func (h *Host) belonging() []shard.HostID {
	roster := h.roster()
	maps.DeleteFunc(roster, func(_ shard.HostID, belongs bool) bool { return !belongs })
	return slices.Sorted(maps.Keys(roster))
}

// nameMissing lists by name those of the hosts that are not done.
func (h *Host) nameMissing(hosts []shard.HostID, done map[shard.HostID]bool) string {
	var names []string
	for _, id := range hosts {
		if !done[id] {
			names = append(names, cmp.Or(h.nameOf(id), id.String()))
		}
	}
	slices.Sort(names)
	return strings.Join(slices.Compact(names), ", ")
}

// everyTimeout calls fn once every election timeout, from when the host is ready until it
// stops, which also ends fn's context.
func (h *Host) everyTimeout(fn func(context.Context)) {
	ctx := h.engine.Context()
	if h.Ready(ctx) != nil {
		return
	}
	ticker := time.NewTicker(h.config.ElectionTimeout)
	defer ticker.Stop()
	for {
		fn(ctx)
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		}
	}
}

// serve replies with the text of a refusal, and keeps errors for what is worth a retry.
func (h *Host) serve(ctx context.Context, err error, start func(done func(error))) ([]byte, error) {
	if err == nil {
		err = h.await(ctx, start)
	}
	if err == nil || ctx.Err() != nil || errors.Is(err, shard.ErrClosed) {
		return nil, err
	}
	return []byte(err.Error()), nil
}
