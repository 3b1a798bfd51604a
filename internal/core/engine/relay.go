package engine

import (
	"maps"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// relays are the requests that a worker has passed on for hosts that are cut off
// from a leader but not from this host. A request is passed on once at most.
type relays struct {
	w    *worker
	open map[uint64]relayed // by token
	// inquired is the tick at which each host last asked after its attempts at a shard.
	inquired map[relayedRoute]uint64
}

type relayedRoute struct {
	shard  shard.ID
	caller shard.HostID
}

type relayed struct {
	shard  shard.ID
	caller codec.Caller
	to     shard.HostID
	tick   uint64
}

const (
	// maxRelays bounds the requests that one worker has passed on.
	maxRelays = 1 << 16
	// relayTicks is how long a relayed request is remembered once its caller has
	// stopped asking after it.
	relayTicks = 4 * attemptTicks
)

// forward passes a request on to the leader, and reports whether it did.
func (r *relays) forward(q *codec.Request, leader shard.HostID) bool {
	l := r.w.links.to(leader)
	if l == nil || !l.peer.live() || leader == q.Caller.Host || len(r.open) >= maxRelays {
		return false
	}
	if r.open == nil {
		r.open, r.inquired = make(map[uint64]relayed), make(map[relayedRoute]uint64)
	}
	if q.Op == codec.OpStatus {
		r.inquired[relayedRoute{q.Shard, q.Caller.Host}] = r.w.ticks
	}
	token := r.w.router.attempts.nextSpareToken()
	r.open[token] = relayed{q.Shard, q.Caller, leader, r.w.ticks}
	q.Caller.Token, q.Relay = token, false
	l.sendRequest(q)
	return true
}

// onReply passes a reply back, if it answers a relayed request.
func (r *relays) onReply(reply *codec.Reply) {
	if q, ok := r.open[reply.Caller.Token]; ok && q.shard == reply.Shard {
		delete(r.open, reply.Caller.Token)
		reply.Caller = q.caller
		r.w.reply(reply)
	}
}

func (r *relays) tick() {
	maps.DeleteFunc(r.inquired, func(_ relayedRoute, tick uint64) bool { return r.w.ticks-tick >= relayTicks })
	r.fail(func(q relayed) bool {
		return r.w.ticks-max(q.tick, r.inquired[relayedRoute{q.shard, q.caller.Host}]) >= relayTicks
	})
}

// fail tells the callers of some relayed requests that no answer will come.
func (r *relays) fail(lost func(relayed) bool) {
	var tokens []uint64
	for token, q := range r.open {
		if lost(q) {
			tokens = append(tokens, token)
		}
	}
	slices.Sort(tokens)
	for _, token := range tokens {
		r.onReply(&codec.Reply{Shard: r.open[token].shard, Caller: codec.Caller{Token: token}, Code: codec.CodeUnknown})
	}
}
