package host

import (
	"context"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

var errDeposed = fmt.Errorf("leadership has ended: %w", context.Canceled)

// A watcher follows one spell of leadership. The mutex of events guards it.
type watcher struct {
	term    uint64 // zero until the spell begins
	elected chan struct{}
	end     context.CancelCauseFunc
}

func (w *watcher) update(leading bool, term uint64) {
	switch {
	case w.term == 0 && leading:
		w.term = term
		close(w.elected)
	case w.term != 0 && (!leading || term != w.term):
		w.end(errDeposed)
	}
}

func (w *watcher) observe(e replica.Event, self shard.HostID) {
	switch e.Kind {
	case replica.LeaderChanged:
		w.update(e.Leader == self, e.Term)
	case replica.Failed:
		w.end(fmt.Errorf("%w on this host: %w", shard.ErrReplicaFailed, e.Err))
	case replica.ShardRemoved:
		w.end(errRemoved(e.Shard))
	}
}

func errRemoved(id shard.ID) error {
	return fmt.Errorf("shard %d: %w: it was removed", id, shard.ErrNotFound)
}

// Leadership waits until this host leads the shard. The context that it returns
// ends when the host learns that it no longer does, or with ctx.
//
// The wait ends with a [shard.ErrNotFound] if the shard is removed, and with a
// [shard.ErrReplicaFailed] if this host's replica fails. A host that has no replica,
// or whose replica moves away, waits on, since the shard may yet be moved to it.
//
// A host can be deposed some time before it learns so. Give the token to any
// outside resource along with each request, and have the resource refuse one
// lower than the highest that it has seen: every later leader of the shard has a
// higher token.
func (s Shard) Leadership(ctx context.Context) (lead context.Context, token uint64, err error) {
	ev, w := &s.host.events, &watcher{elected: make(chan struct{})}
	// The visit may come after this call has returned, so it must not share a result.
	spell, end := context.WithCancelCause(ctx)
	w.end = end
	// On the shard's worker, no event can come between looking and subscribing.
	s.host.engine.VisitShard(s.id, func(r *replica.Replica, removed bool) {
		switch {
		case removed:
			end(errRemoved(s.id))
		case r != nil && !r.Running():
			end(fmt.Errorf("%w on this host: %s", shard.ErrReplicaFailed, r.Status().Failure))
		default:
			ev.watch(spell, s.id, w, r)
		}
	})
	select {
	case <-w.elected:
		return spell, w.term, nil
	case <-spell.Done():
	case <-s.host.engine.Done():
		end(shard.ErrClosed)
	}
	return nil, 0, context.Cause(spell)
}

func (ev *events) watch(lead context.Context, id shard.ID, w *watcher, r *replica.Replica) {
	ev.mu.Lock()
	defer ev.mu.Unlock()
	if ev.closed {
		return
	}
	if ev.watchers == nil {
		ev.watchers = make(map[shard.ID][]*watcher)
	}
	ev.watchers[id] = append(ev.watchers[id], w)
	if r != nil {
		w.update(r.Raft().Leading, r.Raft().Term)
	}
	context.AfterFunc(lead, func() {
		ev.mu.Lock()
		defer ev.mu.Unlock()
		if rest := slices.DeleteFunc(ev.watchers[id], func(o *watcher) bool { return o == w }); len(rest) > 0 {
			ev.watchers[id] = rest
		} else {
			delete(ev.watchers, id)
		}
	})
}
