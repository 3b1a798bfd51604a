package engine

import (
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// After a host dies or returns, any number of shards may need to look for a leader. A
// worker starts only so many in a tick, so that requests and heartbeats are not crowded out.
//
// Each shard that is woken is ticked until it sleeps again, so the rate falls as the number
// awake approaches manyAwake. At a fixed rate, a host that fell behind would wake ever
// more, until their timers ran out and none could sleep. Shards that are serving requests do
// not take the rate below fewestWakesPerTick, since they will not sleep however long it waits.
const (
	mostWakesPerTick, fewestWakesPerTick = 1500, 150
	manyAwake                            = 4 * mostWakesPerTick
)

// Leaders that slept through a silence check that they still lead. Nearly all do, and a request
// would show up one that does not. So in a tick a worker loads only a few, and looks at only so
// many replicas to find them.
const rechecksPerTick, recheckSearchPerTick = 4, 4096

// A waker has a worker's sleeping replicas check that their shards have a leader.
type waker struct {
	w     *worker
	queue runq.FIFO[*managedReplica]
	// news are the shards whose unloaded replicas have something to be told, and unopened
	// those that have not run since the host started. They come after the queue, in that order.
	news, unopened runq.FIFO[shard.ID]
	// unexamined is how many at the front of unopened are not known to need a peer.
	unexamined int
	// allowance is how many more may be woken in this tick.
	allowance int
	// recheckBelow is the place in the table of unloaded replicas below which there may be
	// leaders to recheck. A replica only ever moves down the table, so none is passed over.
	recheckBelow int
}

func (k *waker) tick() {
	workers := k.w.engine.config.Workers
	k.allowance = wakesPerTick(workers*len(k.w.ticker.awake), workers*k.w.ticker.unsettled)/workers + 1
	if every := uint64(k.w.engine.config.TicksPerWake); every != 0 {
		k.allowance = int(1 - min(1, k.w.ticks%every))
	}
	k.recheck()
	k.queue.Shrink()
	k.news.Shrink()
	k.unopened.Shrink()
}

// wakesPerTick is the rate for a host with so many replicas awake. The least rate halves
// for each thousand past manyAwake that are unsettled.
func wakesPerTick(awake, unsettled int) int {
	least := fewestWakesPerTick >> (max(0, unsettled-manyAwake) / 1000)
	return max(least, mostWakesPerTick*(manyAwake-awake)/manyAwake)
}

// recheck loads a few of the leaders that slept through a silence.
func (k *waker) recheck() {
	table, loaded := &k.w.replicas.unloaded, 0
	k.recheckBelow = min(k.recheckBelow, len(table.places))
	for end := max(0, k.recheckBelow-recheckSearchPerTick); k.recheckBelow > end && loaded < min(rechecksPerTick, k.allowance); {
		k.recheckBelow--
		if u := table.at(k.recheckBelow); u.leading && u.up != 0 {
			k.w.unloader.load(u.id)
			loaded++
		}
	}
}

// idle reports whether no replica waits only for its turn.
func (k *waker) idle() bool { return k.queue.Len()+k.news.Len() == 0 && !k.canOpen() }

// canOpen is false on a host that is alone. It would load all its replicas, and none could
// find a leader and settle.
func (k *waker) canOpen() bool { return k.unopened.Len() > 0 && !k.w.links.allSilent() }

// run wakes the queued replicas that still have reason to check.
func (k *waker) run() {
	for k.allowance > 0 && (k.queue.Len() > 0 || k.loadNext()) {
		m := k.queue.Pop()
		if m.mustWake() {
			k.wake(m)
			k.allowance--
		}
		m.awaitsWake = false
	}
}

// mustWake reports whether a replica waits for its turn to wake, and no request has
// meanwhile done what that would.
func (m *managedReplica) mustWake() bool {
	return m.awaitsWake && (m.Leader() == 0 || m.Leading() && !m.SleepsInStep() || m.leaderInDoubt)
}

// loadNext loads replicas until one of them asks to be woken, and reports whether one has.
func (k *waker) loadNext() bool {
	for k.allowance > 0 && k.queue.Len() == 0 {
		var u *unloadedReplica
		switch {
		case k.news.Len() > 0:
			u = k.w.replicas.unloaded.find(k.news.Pop())
		case k.canOpen():
			u, k.unexamined = k.w.replicas.unloaded.find(k.unopened.Pop()), max(0, k.unexamined-1)
		case k.unexamined > 0:
			u = k.nextIfSoleVoter()
		default:
			return false
		}
		if u != nil && u.awaitsLoad {
			if k.w.unloader.load(u.id); k.queue.Len() == 0 {
				k.allowance--
			}
		}
	}
	return k.allowance > 0
}

// nextIfSoleVoter takes the next unopened replica if it can lead without any peer. Otherwise
// that goes to the back of the queue, and the result is nil.
func (k *waker) nextIfSoleVoter() *unloadedReplica {
	k.unexamined--
	u := k.w.replicas.unloaded.find(k.unopened.Pop())
	if u == nil || k.w.unloader.copyOf(u).Log().Config().HasQuorum(func(m raft.Member) bool { return m.Host == k.w.self }) {
		return u
	}
	k.unopened.Push(u.id)
	k.allowance--
	return nil
}

func (k *waker) loadSoon(u *unloadedReplica) {
	if !u.awaitsLoad {
		u.awaitsLoad = true
		k.news.Push(u.id)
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
	if m.Leader() == 0 && (m.awaitsWake || m.Asleep()) {
		k.wake(m)
	}
}

// peerDown and peerUp look at every replica. That takes milliseconds for a
// million, and spares each one an index of the hosts that it depends on.
func (k *waker) peerDown(id shard.HostID) {
	for _, m := range k.w.replicas.all {
		if !m.Running() {
			continue
		}
		leader := m.Leader()
		if m.PeerDown(id) {
			k.wakeSoon(m)
		}
		if m.Leader() != leader {
			k.w.touch(m)
		}
	}
	k.w.replicas.unloaded.withMember(id, k.w.links.live, func(u *unloadedReplica, place int, hasQuorum bool) {
		if u.up &^= 1 << place; int(u.leader) == place || u.leading && !hasQuorum {
			u.down |= 1 << place
			k.loadSoon(u)
		}
	})
	k.w.router.recallFrom(id)
	k.w.relays.fail(func(q relayed) bool { return q.to == id })
}

func (k *waker) peerUp(id shard.HostID, restarted bool) {
	for _, m := range k.w.replicas.all {
		if m.Running() && m.PeerUp(id) {
			k.wakeSoon(m)
		}
	}
	k.w.replicas.unloaded.withMember(id, k.w.links.live, func(u *unloadedReplica, place int, hasQuorum bool) {
		if restarted && (u.leading || int(u.leader) == place) {
			u.inStep = false
		}
		switch {
		case u.inStep:
			u.forgetSilence(place, hasQuorum)
		case u.leading || u.leader < 0 || u.lostLeader():
			u.up |= 1 << place
			k.loadSoon(u)
		}
	})
	k.recheckBelow = len(k.w.replicas.unloaded.places)
	k.w.router.retryAll()
}
