package engine

import (
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

const (
	// routeIdleTicks is how long a route outlives its last call.
	routeIdleTicks = 3
	// attemptTicks is how long another host has to answer a first attempt, unless
	// an inquiry shows that it is still under way.
	attemptTicks = raft.ElectionTicks + raft.ElectionTicks/2
	// maxHints bounds the shards whose whereabouts a worker remembers.
	maxHints = 1 << 18
)

// A router carries out the calls that are made on this host. For each it finds the
// shard's leader, sends an attempt, and tries again until the call has an outcome. A
// write keeps its identity through all its attempts, so it takes effect only once.
type router struct {
	w       *worker
	byShard map[shard.ID]*route
	all     []*route
	// due are the routes whose waiting calls are to be tried in this turn.
	due []*route
	// hints outlive the routes to shards that have no replica here.
	hints    map[shard.ID]leaderHint
	attempts attempts
	lastSeq  uint64
	requests replica.Account
}

// A leaderHint is what is known of a shard from replies.
type leaderHint struct {
	leader shard.HostID
	index  uint64
	// unreachableLeader, unless zero, is a leader that this host cannot reach. Then
	// leader is a host that can, and that passes requests on.
	unreachableLeader shard.HostID
	kind              shardKind
}

// A route is the calls to one shard.
//
// Ordered writes go out in order, and each names the one before it, so that none
// runs past a gap. After a setback no more are sent until those in flight have
// all come back, and then the rest go again from the first.
type route struct {
	id      shard.ID
	replica *managedReplica // may be nil or stale: use router.local
	leaderHint
	refusals refusals
	// inquiries has one for each peer with overdue attempts.
	inquiries []inquiry

	writes, others callList
	bytes          int64
	writesInFlight int
	// writesPaused is set while some ordered write waits to be tried again.
	writesPaused bool
	// retryAtOnce is set when waiting calls need not wait for the next tick.
	retryAtOnce, due bool

	quickRetries    int // quick retries in this tick
	leaderlessTicks int // ticks for which calls have waited for a leader
	idleTicks       int
	nextGuess       int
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
	if c.identifiedByHost() {
		return &rt.writes
	}
	return &rt.others
}

// noTargetObstacle is the obstacle when there is no host to try.
func (rt *route) noTargetObstacle() obstacle {
	if rt.replica == nil {
		return noReplica
	}
	return noLeader
}

func (rt *route) each(fn func(*Call)) {
	rt.writes.each(fn)
	rt.others.each(fn)
}

func (rt *route) has(test func(*Call) bool) (found bool) {
	rt.each(func(c *Call) { found = found || test(c) })
	return found
}

// relays reports whether a call's attempts ask their target to pass them on.
func (rt *route) relays(c *Call) bool {
	return rt.unreachableLeader != 0 && (c.detail == nil || c.detail.At == 0)
}

func (r *router) to(id shard.ID) *route {
	rt := r.byShard[id]
	if rt == nil {
		rt = &route{id: id, leaderHint: r.hints[id]}
		r.byShard[id], r.all = rt, append(r.all, rt)
	}
	return rt
}

// Hint says where to look first for a shard that has no replica here.
func (e *Engine) Hint(id shard.ID, at shard.HostID) {
	w := e.workerFor(id)
	w.inbox.post(func() {
		if !w.replicas.has(id) {
			if rt := w.router.to(id); rt.leader == 0 {
				rt.leader = at
			}
		}
	})
}

// local returns the shard's replica on this host, if it has one that works.
func (r *router) local(rt *route) *managedReplica {
	if rt.replica == nil || rt.replica.gone {
		rt.replica = r.w.replicas.get(rt.id)
	}
	if rt.replica != nil && rt.replica.Running() {
		return rt.replica
	}
	return nil
}

// accept takes a new call.
func (r *router) accept(c *Call) {
	rt := r.to(c.shard)
	if !r.w.engine.requests.Admits(rt.bytes, c.size()) {
		c.data = nil
		c.abandon(shard.ErrBusy)
		return
	}
	r.requests.Add(c.size())
	c.route, rt.idleTicks, c.made = rt, 0, r.w.observer.Stamp()
	rt.bytes += c.size()
	rt.list(c).push(c)
	if c.identifiedByHost() {
		r.lastSeq++
		if c.seq = r.lastSeq; rt.writesPaused {
			c.noteObstacle(noLeader, r.diagnose(rt))
			return
		}
	}
	r.attempt(c)
}

// drop takes a call that has no attempt in flight off its route.
func (r *router) drop(c *Call) {
	rt := c.route
	if r.w.observer.Ended(c.shard, c.op, c.made) {
		r.w.noteSlowCall(c)
	}
	rt.list(c).remove(c)
	rt.bytes -= c.size()
	r.requests.Add(-c.size())
	c.route, c.data = nil, nil
	rt.writesPaused = rt.writesPaused && rt.writes.first != nil
}

// chooseTarget returns the host to try next, or zero if it is better to wait.
func (r *router) chooseTarget(c *Call) shard.HostID {
	rt, self := c.route, r.w.self
	m := r.local(rt)
	if rt.unreachableLeader != 0 && r.w.links.live(rt.unreachableLeader) {
		rt.leader, rt.unreachableLeader = rt.unreachableLeader, 0
	}
	switch {
	case c.detail != nil && c.detail.At != 0:
		return r.w.links.ifLive(c.detail.At)
	case m != nil && (m.Leading() || c.op == codec.OpReadStale && m.Serving()):
		return self
	case rt.leader != self && r.w.links.live(rt.leader):
		return rt.leader
	case m != nil:
		if leader := r.w.links.ifLive(m.Leader()); leader != 0 {
			return leader
		}
		// The replica will hear of the next leader, unless it is cut off or removed.
		if r.w.waker.wakeIfLeaderless(m); m.Log().Last() != 0 && rt.leaderlessTicks < raft.ElectionTicks {
			return 0
		}
	case r.w.replicas.tombstones[rt.id].final():
		return self
	}
	rt.leader = 0
	for range r.w.links.all {
		rt.nextGuess++
		if rt.leader = r.w.links.ifLive(r.w.links.all[rt.nextGuess%len(r.w.links.all)].id); rt.leader != 0 {
			break
		}
	}
	return rt.leader
}

// retry has a route's waiting calls tried in this turn.
func (r *router) retry(rt *route) {
	if rt.retryAtOnce = true; !rt.due {
		rt.due, r.due = true, append(r.due, rt)
	}
}

func (r *router) retryDue() {
	for i := 0; i < len(r.due); i++ { //nolint:intrange // an attempt can make more routes due
		rt := r.due[i]
		rt.due = false
		if rt.writesPaused && rt.writesInFlight == 0 {
			rt.writesPaused = false
		}
		rt.retryAtOnce = rt.writesPaused
		rt.each(func(c *Call) {
			if c.target == 0 && (!c.identifiedByHost() || !rt.writesPaused) {
				r.attempt(c)
			}
		})
	}
	r.due = emptied(r.due)
}

func (r *router) retryAll() {
	for _, rt := range r.all {
		r.retry(rt)
	}
}

// leaderChanged is news from the shard's own replica, which beats any hint.
func (r *router) leaderChanged(id shard.ID, leader shard.HostID) {
	rt := r.byShard[id]
	if rt == nil || leader == 0 {
		return
	}
	rt.leader, rt.unreachableLeader, rt.leaderlessTicks, rt.refusals = 0, 0, 0, refusals{}
	r.recall(rt, func(c *Call) bool { return c.target != leader && (c.detail == nil || c.detail.At == 0) })
	r.retry(rt)
}

func (r *router) recallFrom(peer shard.HostID) {
	for _, rt := range r.all {
		r.recall(rt, func(c *Call) bool { return c.target == peer })
	}
}

// recall stops waiting for some of the attempts that went to other hosts.
// A replica on this host always answers, unless its state machine is stuck.
func (r *router) recall(rt *route, lost func(*Call) bool) {
	rt.each(func(c *Call) {
		if c.target != 0 && c.target != r.w.self && lost(c) {
			r.recallAttempt(c)
		}
	})
}

func (r *router) recallAttempt(c *Call) {
	rt := c.route
	if rt.leader == c.target {
		rt.leader = 0
	}
	r.endAttempt(c)
	c.ambiguous = c.ambiguous || !c.askingKind
	r.postpone(c, noLeader)
	r.retry(rt)
}

func (r *router) tick() {
	kept := r.all[:0]
	for i, rt := range r.all {
		if r.w.crowded() && i%prefetchGroup == 0 {
			r.w.prefetchRoutes(groupAt(r.all, i))
		}
		if rt.writes.first != nil || rt.others.first != nil {
			r.tickRoute(rt)
		} else if rt.idleTicks++; rt.idleTicks >= routeIdleTicks {
			r.forget(rt)
			continue
		}
		kept = append(kept, rt)
	}
	clear(r.all[len(kept):])
	if r.all = kept; len(kept) == 0 && cap(kept) > keptItems {
		r.all, r.byShard = nil, make(map[shard.ID]*route)
	}
}

func (r *router) tickRoute(rt *route) {
	rt.quickRetries = 0
	rt.leaderlessTicks++
	r.inquire(rt)
	waiting, diagnosis := false, r.diagnose(rt)
	rt.each(func(c *Call) {
		c.setDiagnosis(diagnosis)
		if err := c.ctx.Err(); err != nil {
			c.abandon(err)
			if c.target == 0 {
				r.drop(c)
				return
			}
		}
		waiting = waiting || c.target == 0
	})
	if waiting || rt.writesPaused {
		r.retry(rt)
	}
}

func (r *router) forget(rt *route) {
	delete(r.byShard, rt.id)
	if r.w.replicas.has(rt.id) && rt.unreachableLeader == 0 || rt.leaderHint == (leaderHint{}) {
		delete(r.hints, rt.id)
		return
	}
	if len(r.hints) >= maxHints {
		clear(r.hints)
	}
	r.hints[rt.id] = rt.leaderHint
}

func (r *router) abandonAll(cause error) {
	for _, rt := range r.all {
		rt.each(func(c *Call) { c.abandon(cause) })
	}
}
