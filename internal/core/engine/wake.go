package engine

import (
	"slices"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/shard"
)

// After a host dies or returns, any number of shards may need to look for a leader. A
// worker starts only so many in a tick, so that requests and heartbeats are not crowded out.
//
// Each shard that is woken is ticked until it sleeps again, so the rate falls as the number
// awake approaches manyAwake. At a fixed rate, a host that fell behind would wake ever
// more, until their timers ran out and none could sleep.
const (
	mostWakesPerTick, fewestWakesPerTick = 1500, 150
	manyAwake                            = 4 * mostWakesPerTick
)

// A waker has a worker's sleeping replicas check that their shards have a leader.
type waker struct {
	w     *worker
	queue runq.FIFO[*managedReplica]
	// allowance is how many more may be woken in this tick.
	allowance int
}

func (k *waker) tick() {
	workers := k.w.engine.config.Workers
	k.allowance = max(fewestWakesPerTick, mostWakesPerTick*(manyAwake-workers*len(k.w.ticker.awake))/manyAwake)/workers + 1
	k.queue.Shrink()
}

// run wakes the queued replicas that still have reason to check.
func (k *waker) run() {
	for k.queue.Len() > 0 && k.allowance > 0 {
		m := k.queue.Pop()
		if s := m.Raft(); m.awaitsWake && (s.Leader == 0 || s.Leading || m.leaderInDoubt) {
			k.wake(m)
			k.allowance--
		}
		m.awaitsWake = false
	}
}

func (k *waker) wakeSoon(m *managedReplica) {
	if !m.awaitsWake {
		m.awaitsWake = true
		k.queue.Push(m)
	}
}

func (k *waker) wake(m *managedReplica) {
	m.awaitsWake, m.leaderInDoubt = false, false
	if m.Running() {
		m.CheckLeader()
		k.w.touch(m)
	}
}

// wakeIfLeaderless lets a shard that is asked for, and has no leader, jump the queue.
func (k *waker) wakeIfLeaderless(m *managedReplica) {
	if n := m.Raft(); n.Leader == 0 && (m.awaitsWake || n.Asleep) {
		k.wake(m)
	}
}

// peerDown and peerUp look at every replica. That takes milliseconds for a
// hundred thousand, and spares each one an index of the hosts that it depends on.
func (k *waker) peerDown(id shard.HostID) {
	for _, m := range k.w.replicas.all {
		if !m.Running() {
			continue
		}
		leader := m.Raft().Leader
		if m.PeerDown(id) {
			k.wakeSoon(m)
		}
		if m.Raft().Leader != leader {
			k.w.touch(m)
		}
	}
	k.w.router.recallFrom(id)
	k.w.relays.fail(func(q relayed) bool { return q.to == id })
}

func (k *waker) peerUp(id shard.HostID) {
	for _, m := range k.w.replicas.all {
		if m.Running() && m.PeerUp(id) {
			k.wakeSoon(m)
		}
	}
	k.w.router.retryAll()
}

// suspect has the followers that sleep at a peer's word check that it still leads
// them. If only one shard is amiss, the digests' difference names it, and the
// others sleep on, whichever worker has them.
func (e *Engine) suspect(leader shard.HostID, difference uint64) {
	var misses atomic.Int32
	e.tellWorkers(func(w *worker) {
		named := slices.IndexFunc(w.replicas.all, func(m *managedReplica) bool { return sleepHash(m.id, m.Raft().Term) == difference })
		if named >= 0 {
			w.waker.suspect(leader, w.replicas.all[named])
		} else if int(misses.Add(1)) == len(e.workers) {
			e.tellWorkers(func(w *worker) { w.waker.suspect(leader, w.replicas.all...) })
		}
	})
}

func (k *waker) suspect(leader shard.HostID, suspects ...*managedReplica) {
	for _, m := range suspects {
		if n := m.Raft(); n.Asleep && n.Leader == leader {
			m.leaderInDoubt = true
			k.wakeSoon(m)
		}
	}
}
