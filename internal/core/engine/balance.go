package engine

import (
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/shard"
)

// A balancer hands leaderships over, to spread them evenly or because the host is leaving.
type balancer struct {
	w     *worker
	queue runq.FIFO[*managedReplica]
	// allowance is how many more transfers may begin in this tick. Each wakes a shard.
	allowance int
}

func (b *balancer) tick() {
	b.allowance = b.w.waker.allowance/2 + 1
	b.queue.Shrink()
}

func (b *balancer) run() {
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

func (b *balancer) considerAll() {
	for _, m := range b.w.replicas.all {
		m.balancedTerm = 0
		b.consider(m)
	}
}

func (b *balancer) consider(m *managedReplica) {
	if !m.awaitsHandOver && m.Raft().Leading && (b.w.engine.leaving.Load() || b.betterLeader(m) != 0) {
		m.awaitsHandOver = true
		b.queue.Push(m)
	}
}

// betterLeader returns the host to hand over to for balance, or zero. It is tried
// once a term, since a transfer that fails stops writes for an election timeout.
func (b *balancer) betterLeader(m *managedReplica) shard.HostID {
	if b.w.engine.unbalanced.Load() || m.balancedTerm == m.Raft().Term {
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
	if to == 0 {
		return false
	}
	m.balancedTerm = m.Raft().Term
	return m.HandOver(to)
}
