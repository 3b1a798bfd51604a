package host

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"sync"

	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

// An EventKind says what an [Event] reports.
type EventKind uint8

// The kinds of event. Later releases may add more.
const (
	// LeaderChanged reports a new Leader, or zero when there is none.
	LeaderChanged EventKind = iota + 1
	// MembershipChanged reports that a Membership has taken effect, or committed.
	MembershipChanged
	// SnapshotInstalled reports that the replica has loaded a snapshot from its leader.
	SnapshotInstalled
	// ReplicaFailed reports that the replica has stopped, with the cause in Err.
	ReplicaFailed
	// ReplicaRemoved reports that the replica has left this host.
	ReplicaRemoved
	// EventsDropped reports that the reader fell behind and has missed events.
	// [Host.Replicas] gives the present state.
	EventsDropped
	// ReplicaStuck reports that a call into the state machine is overdue. Err names it.
	ReplicaStuck
	// ReplicaRecovered reports that the call has returned.
	ReplicaRecovered
	// ReplicaAdded reports that the host has a new replica, by a creation, an import, a split
	// or a change of members. It comes before the replica's other events, so the replica may
	// hold no data yet. The replicas that [Open] brings back are not reported.
	ReplicaAdded
)

var eventKinds = [...]EventKind{
	replica.LeaderChanged:     LeaderChanged,
	replica.MembershipChanged: MembershipChanged,
	replica.SnapshotInstalled: SnapshotInstalled,
	replica.Failed:            ReplicaFailed,
	replica.Removed:           ReplicaRemoved,
	replica.Stuck:             ReplicaStuck,
	replica.Recovered:         ReplicaRecovered,
	replica.Added:             ReplicaAdded,
}

// String returns the kind in words, such as "leader changed".
func (k EventKind) String() string {
	names := [...]string{
		LeaderChanged: "leader changed", MembershipChanged: "membership changed", SnapshotInstalled: "snapshot installed",
		ReplicaFailed: "replica failed", ReplicaRemoved: "replica removed", EventsDropped: "events dropped",
		ReplicaStuck: "replica stuck", ReplicaRecovered: "replica recovered", ReplicaAdded: "replica added",
	}
	if k == 0 || int(k) >= len(names) {
		return fmt.Sprintf("event %d", uint8(k))
	}
	return names[k]
}

// An Event is something that happened to one of this host's replicas.
type Event struct {
	// Kind says what happened.
	Kind EventKind
	// Shard is the replica's shard, or zero for EventsDropped.
	Shard shard.ID
	// Leader and Term are the replica's view at the time.
	Leader shard.HostID
	Term   uint64
	// Index is the commit index, or that of an installed snapshot.
	Index uint64
	// Membership is set for MembershipChanged.
	Membership shard.Membership
	// Err is set for ReplicaFailed and ReplicaStuck.
	Err error
}

// eventBuffer is how many events wait for a slow reader.
const eventBuffer = 4096

// events passes what the workers observe to whoever wants it, and never waits.
type events struct {
	mu          sync.Mutex
	subscribers []chan Event
	watchers    map[shard.ID][]*watcher
	closed      bool
}

func (h *Host) logEvent(e replica.Event) {
	switch log := h.config.Logger; e.Kind {
	case replica.Failed:
		log.Error("a replica has stopped", "shard", e.Shard, "error", e.Err,
			"next", "mend the cause and restart the host, or rebuild the replica from the others")
	case replica.Stuck:
		log.Error("a state machine is stuck", "shard", e.Shard, "error", e.Err,
			"next", "the replica recovers if the call returns; a goroutine profile shows where it waits")
	case replica.Recovered:
		log.Warn("a state machine is no longer stuck", "shard", e.Shard)
	}
}

func (h *Host) observe(e replica.Event) {
	h.logEvent(e)
	h.observeForFeeds(e)
	ev := &h.events
	ev.mu.Lock()
	defer ev.mu.Unlock()
	for _, w := range ev.watchers[e.Shard] {
		w.observe(e, h.mesh.ID())
	}
	if e.Kind == replica.ShardRemoved {
		return
	}
	for _, ch := range ev.subscribers {
		// The last place in the buffer is kept for the notice of a gap.
		switch len(ch) {
		case eventBuffer:
		case eventBuffer - 1:
			ch <- Event{Kind: EventsDropped}
		default:
			out := Event{Kind: eventKinds[e.Kind], Shard: e.Shard, Leader: e.Leader, Term: e.Term, Index: e.Commit, Err: e.Err}
			if e.Kind == replica.MembershipChanged {
				out.Membership = e.Config.Membership(e.Commit)
			}
			ch <- out
		}
	}
}

func (ev *events) close() {
	ev.mu.Lock()
	defer ev.mu.Unlock()
	for _, ch := range ev.subscribers {
		close(ch)
	}
	for _, watchers := range ev.watchers {
		for _, w := range watchers {
			w.end(shard.ErrClosed)
		}
	}
	ev.subscribers, ev.watchers, ev.closed = nil, nil, true
}

// Events streams what happens to this host's replicas, from the time of the call
// until ctx ends, the loop breaks or the host stops. A slow reader holds nothing
// up: it gets an [EventsDropped] in place of what it has missed.
func (h *Host) Events(ctx context.Context) iter.Seq[Event] {
	ev, ch := &h.events, make(chan Event, eventBuffer)
	ev.mu.Lock()
	defer ev.mu.Unlock()
	if ev.closed {
		close(ch)
	} else {
		ev.subscribers = append(ev.subscribers, ch)
	}
	unsubscribe := func() {
		ev.mu.Lock()
		defer ev.mu.Unlock()
		if i := slices.Index(ev.subscribers, ch); i >= 0 {
			ev.subscribers = slices.Delete(ev.subscribers, i, i+1)
			close(ch)
		}
	}
	stop := context.AfterFunc(ctx, unsubscribe)
	return func(yield func(Event) bool) {
		defer stop()
		defer unsubscribe()
		for e := range ch {
			if !yield(e) {
				return
			}
		}
	}
}
