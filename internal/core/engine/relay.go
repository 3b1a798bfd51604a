package engine

import (
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// relays are the requests that a worker has passed on for hosts that are cut off
// from a leader but not from this host. A request is passed on once at most.
type relays struct {
	open map[uint64]relayed // by token
	last uint32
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
	// relayTicks is how long a relayed request is remembered.
	relayTicks = 4 * attemptTicks
)

// relay passes a request on to the leader, and reports whether it did.
func (w *worker) relay(q *codec.Request, leader shard.HostID) bool {
	r, l := &w.relays, w.link(leader)
	if l == nil || !l.peer.live() || leader == q.Caller.Host || len(r.open) >= maxRelays {
		return false
	}
	if r.open == nil {
		r.open = make(map[uint64]relayed)
	}
	r.last++
	token := w.routes.flights.spareToken(r.last)
	r.open[token] = relayed{q.Shard, q.Caller, leader, w.ticks}
	q.Caller.Token, q.Relay = token, false
	l.sendRequest(q)
	return true
}

// relayReply passes a reply back, if it answers a relayed request.
func (w *worker) relayReply(reply *codec.Reply) {
	if r, ok := w.relays.open[reply.Caller.Token]; ok && r.shard == reply.Shard {
		delete(w.relays.open, reply.Caller.Token)
		reply.Caller = r.caller
		w.reply(reply)
	}
}

func (w *worker) expireRelays() {
	w.failRelays(func(r relayed) bool { return w.ticks-r.tick >= relayTicks })
}

// failRelays tells the callers of some relayed requests that no answer will come.
func (w *worker) failRelays(lost func(relayed) bool) {
	var tokens []uint64
	for token, r := range w.relays.open {
		if lost(r) {
			tokens = append(tokens, token)
		}
	}
	slices.Sort(tokens)
	for _, token := range tokens {
		w.relayReply(&codec.Reply{Shard: w.relays.open[token].shard, Caller: codec.Caller{Token: token}, Code: codec.CodeUnknown})
	}
}
