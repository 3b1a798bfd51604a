package engine

import (
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// doubtBeats is how many heartbeats must show the same difference in the
// digests of sleeping shards. A follower that is awake by mistake puts that
// right by itself in less.
const doubtBeats = 3 * raft.ElectionTicks / beatTicks

// A digest is a set of (shard, term) pairs, as the XOR of their hashes.
type digest struct{ atomic.Uint64 }

func (d *digest) toggle(id shard.ID, term uint64) {
	for h := sleepHash(id, term); ; {
		if old := d.Load(); d.CompareAndSwap(old, old^h) {
			return
		}
	}
}

func sleepHash(id shard.ID, term uint64) uint64 { return mix(mix(uint64(id)) + term) }

// mix is the finaliser of SplitMix64.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// noteBacklog finds out whether the workers have kept up since the last tick.
func (e *Engine) noteBacklog() {
	var behindAt uint64
	for _, w := range e.workers {
		if !w.keptUp.Swap(false) {
			behindAt = e.ticks
		}
	}
	e.behindAt.Store(behindAt)
}

// sleepersFor returns the digest to send to a peer.
//
// While a worker is behind, the digest stands still although messages about sleep are on
// their way. The peer would take that for a loss, and wake every shard, which would put the
// worker further behind. So until the workers keep up, each heartbeat has another value.
func (e *Engine) sleepersFor(p *peer) uint64 { return p.leads.Load() ^ mix(e.behindAt.Load()) }

// compareSleepers looks for shards that sleep here while their leader has moved
// on, and its word of that was lost. Shards on their way in or out of sleep make
// the digests differ by ever new values. One that is stuck repeats the same.
func (e *Engine) compareSleepers(p *peer, theirs uint64) {
	switch difference := theirs ^ p.follows.Load(); {
	case difference == 0:
		p.difference, p.beats, p.investigated = 0, 0, 0
	case e.behindAt.Load() != 0:
		// Work that is still queued here may be all that is amiss.
	case difference == p.investigated:
		// It has been looked into, and the fault is on the peer's side.
	case difference == p.difference:
		if p.beats++; p.beats == doubtBeats {
			p.investigated, p.beats = difference, 0
			e.suspect(p.id, difference)
		}
	case p.beats > 0:
		p.beats-- // a value that keeps coming back outlasts the passing ones
	default:
		p.difference, p.beats = difference, 1
	}
}

// suspect has the followers that sleep at a peer's word check that it still leads
// them. If only one shard is amiss, the digests' difference names it, and the
// others sleep on, whichever worker has them.
func (e *Engine) suspect(leader shard.HostID, difference uint64) {
	var misses atomic.Int32
	e.tellWorkers(func(w *worker) {
		if !w.waker.suspect(leader, func(id shard.ID, term uint64) bool { return sleepHash(id, term) == difference }) && int(misses.Add(1)) == len(e.workers) {
			e.tellWorkers(func(w *worker) { w.waker.suspect(leader, func(shard.ID, uint64) bool { return true }) })
		}
	})
}

// suspect reports whether any replica is among the suspects.
func (k *waker) suspect(leader shard.HostID, suspected func(id shard.ID, term uint64) bool) (found bool) {
	for _, m := range k.w.replicas.all {
		if n := m.Raft(); suspected(m.id, n.Term) {
			if found = true; n.Asleep && n.Leader == leader {
				m.leaderInDoubt = true
				k.wakeSoon(m)
			}
		}
	}
	k.w.replicas.unloaded.withMember(leader, k.w.links.live, func(u *unloadedReplica, place int, _ bool) {
		if suspected(u.id, u.term) {
			if found = true; int(u.leader) == place {
				u.checksLeader, u.leaderInDoubt = true, true
				k.loadSoon(u)
			}
		}
	})
	return found
}
