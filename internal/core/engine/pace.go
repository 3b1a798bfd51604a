package engine

import (
	"slices"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/shard"
)

// What a host begins in one tick, of the work that can come for all its shards
// at once. The rest waits, so that requests and heartbeats are not crowded out.
const (
	// Each shard that is roused is ticked until it sleeps again, so the rate falls
	// as the awake approach a crowd. At a fixed rate, a host that fell behind
	// would wake ever more, until their timers ran out and none could sleep.
	mostRousings, fewestRousings = 1500, 150
	crowd                        = 4 * mostRousings
	checkpointsPerTick           = 4000
)

// pacing is a worker's queues of such work, and what is left of this tick's allowances.
type pacing struct {
	rousing, handing                 runq.FIFO[*member]
	rousings, handOvers, checkpoints int
}

func (w *worker) refillAllowances() {
	p, n := &w.pacing, w.engine.config.Workers
	rousings := max(fewestRousings, mostRousings*(crowd-n*len(w.awake))/crowd)
	p.rousings, p.handOvers, p.checkpoints = rousings/n+1, rousings/2/n+1, checkpointsPerTick/n+1
	p.rousing.Shrink()
	p.handing.Shrink()
}

func (w *worker) pace() {
	p := &w.pacing
	for p.rousing.Len() > 0 && p.rousings > 0 {
		m := p.rousing.Pop()
		if n := m.Raft(); m.rousing && (n.Leader == 0 || n.Leading || m.doubted) {
			w.rouse(m)
			p.rousings--
		}
		m.rousing = false
	}
	for p.handing.Len() > 0 && p.handOvers > 0 {
		m := p.handing.Pop()
		if m.handing = false; w.handOver(m) {
			w.touch(m)
			p.handOvers--
		}
	}
}

func (w *worker) rouseSoon(m *member) {
	if !m.rousing {
		m.rousing = true
		w.pacing.rousing.Push(m)
	}
}

func (w *worker) rouse(m *member) {
	m.rousing, m.doubted = false, false
	if m.Running() {
		m.CheckLeader()
		w.touch(m)
	}
}

// hurry lets a shard that is asked for, and has no leader, jump the queue.
func (w *worker) hurry(m *member) {
	if n := m.Raft(); n.Leader == 0 && (m.rousing || n.Asleep) {
		w.rouse(m)
	}
}

// peerDown and peerUp look at every replica. That takes milliseconds for a
// hundred thousand, and spares each one an index of the hosts that it depends on.
func (w *worker) peerDown(id shard.HostID) {
	for _, m := range w.all {
		if !m.Running() {
			continue
		}
		leader := m.Raft().Leader
		if m.PeerDown(id) {
			w.rouseSoon(m)
		}
		if m.Raft().Leader != leader {
			w.touch(m)
		}
	}
	w.recallFrom(id)
	w.failRelays(func(r relayed) bool { return r.to == id })
}

func (w *worker) peerUp(id shard.HostID) {
	for _, m := range w.all {
		if m.Running() && m.PeerUp(id) {
			w.rouseSoon(m)
		}
	}
	w.retryRoutes()
}

// doubt has the followers that sleep at a peer's word check that it still leads
// them. If only one shard is amiss, the digests' difference names it, and the
// others sleep on, whichever worker has them.
func (e *Engine) doubt(leader shard.HostID, difference uint64) {
	var misses atomic.Int32
	e.tellWorkers(func(w *worker) {
		named := slices.IndexFunc(w.all, func(m *member) bool { return sleepHash(m.id, m.Raft().Term) == difference })
		if named >= 0 {
			w.doubt(leader, w.all[named])
		} else if int(misses.Add(1)) == len(e.workers) {
			e.tellWorkers(func(w *worker) { w.doubt(leader, w.all...) })
		}
	})
}

func (w *worker) doubt(leader shard.HostID, suspects ...*member) {
	for _, m := range suspects {
		if n := m.Raft(); n.Asleep && n.Leader == leader {
			m.doubted = true
			w.rouseSoon(m)
		}
	}
}

// BalanceLeaders turns the spreading of leaders on or off. It starts on.
func (e *Engine) BalanceLeaders(on bool) {
	if e.unbalanced.Swap(!on) && on {
		e.tellWorkers((*worker).rebalance)
	}
}

// Resign has the host hand over every leadership, now and from now on.
func (e *Engine) Resign() {
	e.leaving.Store(true)
	for _, p := range *e.peers.Load() {
		e.beat(p)
	}
	e.tellWorkers((*worker).rebalance)
}

func (w *worker) rebalance() {
	for _, m := range w.all {
		m.balancedTerm = 0
		w.considerHandOver(m)
	}
}

func (w *worker) considerHandOver(m *member) {
	if !m.handing && m.Raft().Leading && (w.engine.leaving.Load() || w.betterLeader(m) != 0) {
		m.handing = true
		w.pacing.handing.Push(m)
	}
}

// betterLeader returns the host to hand over to for balance, or zero. It is tried
// once a term, since a transfer that fails stops writes for an election timeout.
func (w *worker) betterLeader(m *member) shard.HostID {
	if w.engine.unbalanced.Load() || m.balancedTerm == m.Raft().Term {
		return 0
	}
	if l := w.link(m.BetterLeader()); l != nil && l.peer.steady.Load() {
		return l.id
	}
	return 0
}

func (w *worker) handOver(m *member) bool {
	if w.engine.leaving.Load() {
		return m.HandOver(0)
	}
	to := w.betterLeader(m)
	if to == 0 {
		return false
	}
	m.balancedTerm = m.Raft().Term
	return m.HandOver(to)
}
