package engine

import (
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

const (
	// routeIdleTicks is how long a route outlives its last call.
	routeIdleTicks = 3
	// attemptTicks is how long another host has to answer a first attempt.
	attemptTicks = raft.ElectionTicks + raft.ElectionTicks/2
	// maxClues bounds the shards whose whereabouts a worker remembers.
	maxClues = 1 << 18
	// countedEvery is how many bytes of calls share one update of the budget.
	countedEvery = 16 << 10
)

// routes is a worker's calls in progress, by shard.
type routes struct {
	byShard map[shard.ID]*route
	all     []*route
	// due are the routes whose waiting calls are to be tried in this turn.
	due []*route
	// clues outlive the routes to shards that have no replica here.
	clues   map[shard.ID]clue
	flights flights
	lastSeq uint64
	// uncounted is the change in the calls' size that the budget has yet to hear of.
	uncounted int64
}

// A clue is what is known of a shard from replies.
type clue struct {
	leader shard.HostID
	index  uint64
	// beyond, unless zero, is the true leader, which this host cannot reach. Then
	// leader is a host that can, and that passes requests on.
	beyond shard.HostID
	kind   shardKind
}

// A route is the calls to one shard.
//
// Ordered writes go out in order, and each names the one before it, so that none
// runs past a gap. After a setback no more are sent until those in flight have
// all come back, and then the rest go again from the first.
type route struct {
	id     shard.ID
	member *member // may be nil or stale: use worker.local
	clue
	complaints complaints

	writes, others callList
	bytes          int64
	flyingWrites   int
	// held is set while some ordered write waits to be tried again.
	held bool
	// eager is set when waiting calls need not wait for the next tick.
	eager, due bool

	hops      int // quick retries in this tick
	lostTicks int // ticks for which calls have waited for a leader
	idleTicks int
	nextGuess int
}

type callList struct{ first, last *Call }

func (l *callList) push(c *Call) {
	if c.prev = l.last; l.last != nil {
		l.last.next = c
	} else {
		l.first = c
	}
	l.last = c
}

func (l *callList) remove(c *Call) {
	if c.prev != nil {
		c.prev.next = c.next
	} else {
		l.first = c.next
	}
	if c.next != nil {
		c.next.prev = c.prev
	} else {
		l.last = c.prev
	}
	c.prev, c.next = nil, nil
}

// each calls fn for every call, which fn may remove.
func (l *callList) each(fn func(*Call)) {
	for c := l.first; c != nil; {
		next := c.next
		fn(c)
		c = next
	}
}

func (rt *route) list(c *Call) *callList {
	if c.ordered() {
		return &rt.writes
	}
	return &rt.others
}

// absence is the obstacle when there is no host to try.
func (rt *route) absence() obstacle {
	if rt.member == nil {
		return noReplica
	}
	return noLeader
}

func (rt *route) each(fn func(*Call)) {
	rt.writes.each(fn)
	rt.others.each(fn)
}

func (r *routes) init(epoch uint64) {
	r.byShard, r.clues, r.flights.epoch = make(map[shard.ID]*route), make(map[shard.ID]clue), uint16(epoch)
}

func (r *routes) to(id shard.ID) *route {
	rt := r.byShard[id]
	if rt == nil {
		rt = &route{id: id, clue: r.clues[id]}
		r.byShard[id], r.all = rt, append(r.all, rt)
	}
	return rt
}

// Hint says where to look first for a shard that has no replica here.
func (e *Engine) Hint(id shard.ID, at shard.HostID) {
	w := e.workerFor(id)
	w.inbox.post(func() {
		if w.members[id] == nil {
			if rt := w.routes.to(id); rt.leader == 0 {
				rt.leader = at
			}
		}
	})
}

// local returns the shard's replica on this host, if it has one that works.
func (w *worker) local(rt *route) *member {
	if rt.member == nil || rt.member.gone {
		rt.member = w.members[rt.id]
	}
	if rt.member != nil && rt.member.Running() {
		return rt.member
	}
	return nil
}

// accept takes a new call.
func (w *worker) accept(c *Call) {
	rt := w.routes.to(c.shard)
	if w.routes.uncounted >= countedEvery {
		w.countRequests()
	}
	if !w.engine.requests.Admits(rt.bytes, c.size()) {
		c.abandon(shard.ErrBusy)
		return
	}
	w.routes.uncounted += c.size()
	c.route, rt.idleTicks = rt, 0
	rt.bytes += c.size()
	rt.list(c).push(c)
	if c.ordered() {
		w.routes.lastSeq++
		if c.seq = w.routes.lastSeq; rt.held {
			c.rebuff(noLeader, w.diagnose(rt))
			return
		}
	}
	w.attempt(c)
}

// countRequests brings the host's budget up to date.
func (w *worker) countRequests() {
	w.engine.requests.Add(w.routes.uncounted)
	w.routes.uncounted = 0
}

// drop takes a call that has no attempt in flight off its route.
func (w *worker) drop(c *Call) {
	rt := c.route
	rt.list(c).remove(c)
	rt.bytes -= c.size()
	w.routes.uncounted -= c.size()
	c.route = nil
	rt.held = rt.held && rt.writes.first != nil
}

// aim returns the host to try next, or zero if it is better to wait.
func (w *worker) aim(c *Call) shard.HostID {
	rt, self := c.route, w.engine.config.Host
	m := w.local(rt)
	if rt.beyond != 0 && w.live(rt.beyond) {
		rt.leader, rt.beyond = rt.beyond, 0
	}
	switch {
	case c.detail != nil && c.detail.At != 0:
		return w.ifLive(c.detail.At)
	case m != nil && (m.Raft().Leading || c.op == codec.OpReadStale && m.Serving()):
		return self
	case rt.leader != self && w.live(rt.leader):
		return rt.leader
	case m != nil:
		if leader := w.ifLive(m.Raft().Leader); leader != 0 {
			return leader
		}
		// The replica will hear of the next leader, unless it is cut off or removed.
		if w.hurry(m); m.Log().Last() != 0 && rt.lostTicks < raft.ElectionTicks {
			return 0
		}
	case w.tombstones[rt.id].final():
		return self
	}
	rt.leader = 0
	for range w.links {
		rt.nextGuess++
		if rt.leader = w.ifLive(w.links[rt.nextGuess%len(w.links)].id); rt.leader != 0 {
			break
		}
	}
	return rt.leader
}

func (w *worker) ifLive(h shard.HostID) shard.HostID {
	if w.live(h) {
		return h
	}
	return 0
}

// retry has a route's waiting calls tried in this turn.
func (w *worker) retry(rt *route) {
	if rt.eager = true; !rt.due {
		rt.due, w.routes.due = true, append(w.routes.due, rt)
	}
}

func (w *worker) resumeRoutes() {
	for i := 0; i < len(w.routes.due); i++ { //nolint:intrange // an attempt can make more routes due
		rt := w.routes.due[i]
		rt.due = false
		if rt.held && rt.flyingWrites == 0 {
			rt.held = false
		}
		rt.eager = rt.held
		rt.each(func(c *Call) {
			if c.target == 0 && (!c.ordered() || !rt.held) {
				w.attempt(c)
			}
		})
	}
	w.routes.due = emptied(w.routes.due)
}

func (w *worker) retryRoutes() {
	for _, rt := range w.routes.all {
		w.retry(rt)
	}
}

// leaderChanged is news from the shard's own replica, which beats any clue.
func (w *worker) leaderChanged(id shard.ID, leader shard.HostID) {
	rt := w.routes.byShard[id]
	if rt == nil || leader == 0 {
		return
	}
	rt.leader, rt.beyond, rt.lostTicks, rt.complaints = 0, 0, 0, complaints{}
	w.recall(rt, func(c *Call) bool { return c.target != leader && (c.detail == nil || c.detail.At == 0) })
	w.retry(rt)
}

func (w *worker) recallFrom(peer shard.HostID) {
	for _, rt := range w.routes.all {
		w.recall(rt, func(c *Call) bool { return c.target == peer })
	}
}

// recall stops waiting for some of the attempts that went to other hosts.
// A replica on this host always answers, unless its state machine is stuck.
func (w *worker) recall(rt *route, lost func(*Call) bool) {
	rt.each(func(c *Call) {
		if c.target != 0 && c.target != w.engine.config.Host && lost(c) {
			w.recallAttempt(c)
		}
	})
}

func (w *worker) recallAttempt(c *Call) {
	rt := c.route
	if rt.leader == c.target {
		rt.leader = 0
	}
	w.land(c)
	c.ambiguous = c.ambiguous || !c.askingKind
	w.setBack(c, noLeader)
	w.retry(rt)
}

func (w *worker) tickRoutes() {
	r := &w.routes
	kept := r.all[:0]
	for _, rt := range r.all {
		if rt.writes.first != nil || rt.others.first != nil {
			w.tickRoute(rt)
		} else if rt.idleTicks++; rt.idleTicks >= routeIdleTicks {
			w.forget(rt)
			continue
		}
		kept = append(kept, rt)
	}
	clear(r.all[len(kept):])
	if r.all = kept; len(kept) == 0 && cap(kept) > keptItems {
		r.all, r.byShard = nil, make(map[shard.ID]*route)
	}
}

func (w *worker) tickRoute(rt *route) {
	rt.hops = 0
	rt.lostTicks++
	w.recall(rt, func(c *Call) bool {
		late := uint32(w.ticks)-c.sentAt >= attemptTicks<<c.timeouts
		if late {
			c.timeouts = min(c.timeouts+1, 3)
		}
		return late
	})
	waiting, diagnosis := false, w.diagnose(rt)
	rt.each(func(c *Call) {
		c.setDiagnosis(diagnosis)
		if err := c.ctx.Err(); err != nil {
			c.abandon(err)
			if c.target == 0 {
				w.drop(c)
				return
			}
		}
		waiting = waiting || c.target == 0
	})
	if waiting || rt.held {
		w.retry(rt)
	}
}

func (w *worker) forget(rt *route) {
	r := &w.routes
	delete(r.byShard, rt.id)
	if w.members[rt.id] != nil && rt.beyond == 0 || rt.clue == (clue{}) {
		delete(r.clues, rt.id)
		return
	}
	if len(r.clues) >= maxClues {
		clear(r.clues)
	}
	r.clues[rt.id] = rt.clue
}

func (w *worker) abandonRoutes(cause error) {
	for _, rt := range w.routes.all {
		rt.each(func(c *Call) { c.abandon(cause) })
	}
}
