package engine

import (
	"github.com/rafthost/raft-host/internal/base/prefetch"
	"github.com/rafthost/raft-host/internal/core/codec"
)

// With many shards awake, a replica has left the processor's cache by the time its next
// message comes, and most of a turn would go on waiting for memory. So a crowded worker
// takes its input in groups. It prefetches what a group needs, one level of pointers at a
// time, and flushes the group's replicas while they are still in the cache. Only calls
// wait for the end of the turn, so that those to one shard share an entry.
const (
	prefetchGroup        = 32
	defaultCrowdedShards = 256
)

func (w *worker) crowded() bool { return len(w.ticker.awake) >= w.engine.config.CrowdedShards }

// groupAt returns the group of items that begins at an index.
func groupAt[T any](items []T, i int) []T { return items[i:min(i+prefetchGroup, len(items))] }

// prefetchReplicas ignores the nil ones.
func prefetchReplicas(group []*managedReplica) {
	for _, m := range group {
		prefetch.Value(m)
	}
	for _, m := range group {
		if m != nil {
			prefetch.Value(m.Replica)
			prefetch.Value(m.stats)
		}
	}
	for _, m := range group {
		if m != nil {
			m.PrefetchParts()
		}
	}
	for _, m := range group {
		if m != nil {
			m.PrefetchDetails()
		}
	}
}

func (w *worker) prefetchWrites(group []pendingWrite) {
	var replicas [prefetchGroup]*managedReplica
	for i := range group {
		replicas[i] = group[i].replica
	}
	prefetchReplicas(replicas[:len(group)])
}

func (w *worker) prefetchMessages(group []codec.Message) {
	var replicas [prefetchGroup]*managedReplica
	for i := range group {
		replicas[i] = w.replicas.loaded[group[i].Shard]
	}
	prefetchReplicas(replicas[:len(group)])
}

func (w *worker) prefetchRequests(group []codec.Request) {
	var replicas [prefetchGroup]*managedReplica
	for i := range group {
		replicas[i] = w.replicas.loaded[group[i].Shard]
	}
	prefetchReplicas(replicas[:len(group)])
}

// prefetchCalls is for any worker, since calls come from other goroutines.
func (w *worker) prefetchCalls(group []*Call) {
	for _, c := range group {
		prefetch.Value(c)
	}
	if !w.crowded() {
		return
	}
	var routes [prefetchGroup]*route
	for i, c := range group {
		routes[i] = w.router.byShard[c.shard]
	}
	w.prefetchRoutes(routes[:len(group)])
}

// prefetchRoutes ignores the nil ones.
func (w *worker) prefetchRoutes(group []*route) {
	for _, rt := range group {
		prefetch.Value(rt)
	}
	var replicas [prefetchGroup]*managedReplica
	for i, rt := range group {
		if rt != nil && rt.writes.first != nil {
			prefetch.Value(rt.writes.first)
			prefetch.Value(rt.writes.last)
		}
		if rt != nil {
			replicas[i] = rt.replica
		}
	}
	prefetchReplicas(replicas[:len(group)])
}

func (w *worker) prefetchReplies(group []codec.Reply) {
	var calls [prefetchGroup]*Call
	for i := range group {
		if group[i].Caller.Host == w.self {
			calls[i] = w.router.attempts.find(group[i].Caller.Token)
			prefetch.Value(calls[i])
		}
	}
	for _, c := range calls[:len(group)] {
		if c != nil {
			prefetch.Value(c.route)
			prefetch.Value(c.next)
		}
	}
}
