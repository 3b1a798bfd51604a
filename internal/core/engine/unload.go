package engine

import (
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

const (
	// defaultUnloadTicks is how long a replica sleeps before it is unloaded.
	defaultUnloadTicks = 5 * raft.ElectionTicks
	// unloadsPerTick keeps unloading from crowding out requests and heartbeats.
	unloadsPerTick = 8000
)

// An unloader packs a worker's replicas that have slept for a while, and loads each again
// when a message or a request comes for it. No peer can tell: the replica comes back as it was.
type unloader struct {
	w *worker
	// lately holds the replicas that were used when they were queued, in the order in which
	// they are due. next holds those that were loaded only for the host's own purposes.
	lately  runq.FIFO[dueReplica]
	next    runq.FIFO[*managedReplica]
	scratch []byte
}

type dueReplica struct {
	*managedReplica
	tick uint64
}

// noteUse puts a replica's unloading off.
func (u *unloader) noteUse(m *managedReplica) {
	m.keepUntil = u.w.ticks + uint64(u.w.engine.config.UnloadTicks)
}

// add queues a replica that sleeps.
func (u *unloader) add(m *managedReplica) {
	switch {
	case m.awaitsUnload:
	case m.ticking || u.w.ticks < m.keepUntil:
		u.lately.Push(dueReplica{m, u.w.ticks + uint64(u.w.engine.config.UnloadTicks)})
	default:
		u.next.Push(m)
	}
	m.awaitsUnload = true
}

func (u *unloader) tick() {
	for u.lately.Len() > 0 && u.lately.Front().tick <= u.w.ticks {
		u.next.Push(u.lately.Pop().managedReplica)
	}
	for n := min(u.next.Len(), unloadsPerTick/len(u.w.engine.workers)+1); n > 0; n-- {
		m := u.next.Pop()
		if m.awaitsUnload = false; m.Running() && m.Asleep() {
			u.try(m)
		}
	}
	u.lately.Shrink()
	u.next.Shrink()
}

// try unloads a sleeping replica, or queues it again. One that is not settled is queued by its next flush.
func (u *unloader) try(m *managedReplica) {
	if m.ticking || u.w.ticks < m.keepUntil || m.touched || m.awaitsHandOver || m.awaitsCheckpoint || m.awaitsLogRead {
		u.add(m)
		return
	}
	if !m.Settled() {
		m.Shrink()
		return
	}
	n, config, inStep := m.Raft(), m.Log().Config(), m.SleepsInStep()
	m.awaitsWake = m.mustWake()
	packed, outcome := m.Unload(&u.scratch)
	switch outcome {
	case replica.NotYet:
		u.add(m)
	case replica.TooLarge:
		m.Shrink()
	case replica.Unloaded:
		u.w.replicas.forget(m)
		u.w.observer.Unload(m.stats)
		unloaded := u.w.replicas.unloaded.add(unloadedReplica{
			Packed: packed, id: m.id, term: n.Term, checkpointSegment: m.checkpointSegment, members: listMembers(config),
			leader: int8(placeOf(config, n.Leader)), leading: n.Leading, outOfTurn: m.LeadsOutOfTurn(), balanced: m.balancedTerm == n.Term,
			inStep: inStep, checksLeader: m.awaitsWake, leaderInDoubt: m.leaderInDoubt,
		})
		// When very many wait for their turn to wake, they do so unloaded.
		if m.awaitsWake {
			m.awaitsWake = false
			u.w.waker.loadSoon(unloaded)
		}
	}
}

// load brings an unloaded replica back, and tells it what it has missed.
func (u *unloader) load(id shard.ID) *managedReplica {
	w := u.w
	was, m := w.replicas.unloaded.take(id), newManagedReplica(w, id)
	m.Replica, m.checkpointSegment = was.Load(w.engine.shared, &m.workerAdapter, id), was.checkpointSegment
	m.leaderInDoubt, m.tickedAt = was.leaderInDoubt, m.Log().Last()
	if was.balanced {
		m.balancedTerm = was.term
	}
	w.replicas.insert(m)
	wake := was.checksLeader
	for i, member := range m.Log().Config().Members {
		if was.down>>i&1 != 0 && m.PeerDown(member.Host) {
			wake = true
		}
	}
	for i, member := range m.Log().Config().Members {
		if was.up>>i&1 != 0 && m.PeerUp(member.Host) {
			wake = true
		}
	}
	if wake {
		w.waker.wakeSoon(m)
	}
	return m
}

// copyOf returns a replica to read in place of an unloaded one.
func (u *unloader) copyOf(unloaded *unloadedReplica) *replica.Replica {
	r := unloaded.Copy(u.w.engine.shared, &workerAdapter{worker: u.w, id: unloaded.id}, unloaded.id)
	if unloaded.lostLeader() {
		r.PeerDown(r.Leader())
	}
	return r
}
