package engine

import (
	"slices"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

// A balancer hands leaderships over, to spread them evenly, or because the host is leaving
// or is low on disk.
type balancer struct {
	w     *worker
	queue runq.FIFO[*managedReplica]
	// unloaded are the shards whose unloaded leaders are yet to be considered.
	unloaded []shard.ID
	// allowance is how many more transfers may begin in this tick. Each wakes a shard.
	allowance int
}

func (b *balancer) tick() {
	b.allowance = b.w.waker.allowance/2 + 1
	b.queue.Shrink()
}

func (b *balancer) run() {
	for n := b.allowance - b.queue.Len(); n > 0 && len(b.unloaded) > 0; n-- {
		if m := b.w.replicas.get(b.unloaded[0]); m != nil {
			m.balancedTerm = 0
			if b.consider(m); !m.awaitsHandOver {
				b.allowance--
			}
		}
		if b.unloaded = b.unloaded[1:]; len(b.unloaded) == 0 {
			b.unloaded = nil
		}
	}
	for b.queue.Len() > 0 && b.allowance > 0 {
		m := b.queue.Pop()
		if m.awaitsHandOver = false; b.handOver(m) {
			b.w.touch(m)
			b.allowance--
		}
	}
}

// BalanceLeaders turns the spreading of leaders on or off. It starts on.
func (e *Engine) BalanceLeaders(on bool) {
	if e.unbalanced.Swap(!on) && on {
		e.tellWorkers(func(w *worker) { w.balancer.considerAll() })
	}
}

// Resign has the host hand over every leadership, now and from now on.
func (e *Engine) Resign() {
	e.leaving.Store(true)
	for _, p := range *e.peers.Load() {
		e.beat(p)
	}
	e.tellWorkers(func(w *worker) { w.balancer.considerAll() })
}

// SetLowDisks replaces what the engine knows of the hosts that are low on disk.
func (e *Engine) SetLowDisks(low replica.LowDisks) {
	if len(low.Hosts) == 0 {
		e.shared.LowDisks.Store(nil)
	} else {
		e.shared.LowDisks.Store(&low)
	}
	e.tellWorkers(func(w *worker) { w.balancer.considerAll() })
}

func (b *balancer) considerAll() {
	for _, m := range b.w.replicas.all {
		m.balancedTerm = 0
		b.consider(m)
	}
	e := b.w.engine
	low := e.shared.LowDisks.Load()
	mustGo := e.leaving.Load() || low != nil && slices.Contains(low.Hosts, b.w.self)
	b.unloaded = nil
	for u := range b.w.replicas.unloaded.all() {
		if u.leading && (mustGo || u.outOfTurn && !e.unbalanced.Load()) {
			b.unloaded = append(b.unloaded, u.id)
		}
	}
}

// CanHandOver calls done with whether the host may still lead a shard that another voter could
// take over. It is for after Resign. If the engine stops first, done is never called.
func (e *Engine) CanHandOver(done func(bool)) {
	found := false
	e.askWorkers(func(w *worker) {
		found = found || len(w.balancer.unloaded) > 0 || slices.ContainsFunc(w.replicas.all, (*managedReplica).HasSuccessor)
	}, func() { done(found) })
}

func (b *balancer) consider(m *managedReplica) {
	if !m.awaitsHandOver && m.Leading() && (b.w.engine.leaving.Load() || b.sparesDisk(m) || b.betterLeader(m) != 0) {
		m.awaitsHandOver = true
		b.queue.Push(m)
	}
}

// sparesDisk reports whether to hand over for want of disk. That too is tried once a term.
func (b *balancer) sparesDisk(m *managedReplica) bool {
	return m.SparesDisk(b.w.self) && m.balancedTerm != m.Term() && m.HasSuccessor()
}

// betterLeader returns the host to hand over to for balance, or zero. It is tried
// once a term, since a transfer that fails stops writes for an election timeout.
func (b *balancer) betterLeader(m *managedReplica) shard.HostID {
	if b.w.engine.unbalanced.Load() || m.balancedTerm == m.Term() {
		return 0
	}
	if l := b.w.links.to(m.BetterLeader()); l != nil && l.peer.steady.Load() {
		return l.id
	}
	return 0
}

func (b *balancer) handOver(m *managedReplica) bool {
	if b.w.engine.leaving.Load() {
		return m.HandOver(0)
	}
	to := b.betterLeader(m)
	if to == 0 && !b.sparesDisk(m) {
		return false
	}
	m.balancedTerm = m.Term()
	return m.HandOver(to)
}
