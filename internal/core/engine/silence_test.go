package engine_test

import (
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// slowWakes has each worker wake one replica in a tick, so that a few shards wait for their turns
// as very many would. It lasts until a restart.
func (c *cluster) slowWakes() {
	for _, h := range c.hosts {
		h.SetTicksPerWake(1)
	}
}

// lastInLine is a shard whose turn to wake comes late in a cluster from newQueuedCluster.
const lastInLine = 200

// newQueuedCluster has unloaded shards on a, b and c, which a leads, and which wake very slowly.
func newQueuedCluster(t *testing.T) *cluster {
	cl := newCluster(t, 3, func(c *engine.Config) { c.LogBytes = 64 << 20 })
	a, b, c := cl.abc()
	cl.leaveLeadersBe()
	cl.create(plain, 1, lastInLine, a, b, c)
	cl.awaitUnloaded(lastInLine, a, b, c)
	cl.slowWakes()
	return cl
}

// awaitRemoval heals the network, and waits until a host has deleted its replica of lastInLine.
func (h *host) awaitRemoval() {
	c := h.cluster
	c.t.Helper()
	if !h.IsUnloaded(lastInLine) {
		c.t.Fatalf("the replica has been loaded already:\n%s", c.describe(lastInLine))
	}
	c.heal()
	c.within(30*timeout, "the removed replica is deleted", func() bool { return h.replica(lastInLine) == nil })
}

func TestAReplicaThatWasRemovedInASilenceIsDeleted(t *testing.T) {
	t.Run("a follower", func(t *testing.T) {
		cl := newQueuedCluster(t)
		a, b, c := cl.abc()
		cl.sever(c)
		cl.tick(timeout + 1)
		a.change(lastInLine, []*host{a, b})
		cl.tick(timeout)
		c.awaitRemoval()
	})
	t.Run("a leader that heard nobody", func(t *testing.T) {
		cl := newQueuedCluster(t)
		a, b, c := cl.abc()
		cl.sever(a)
		cl.tick(timeout + 1)
		b.change(lastInLine, []*host{b, c})
		cl.tick(timeout)
		a.awaitRemoval()
	})
	t.Run("a leader that heard a quorum", func(t *testing.T) {
		cl := newQueuedCluster(t)
		a, b, c := cl.abc()
		cl.sever(a, b)
		cl.cut[[2]*host{a, c}] = true
		cl.lose = func(m *codec.Message) bool { return m.To.Host == a.id }
		cl.tick(timeout + 1)
		b.change(lastInLine, []*host{b, c})
		cl.tick(timeout)
		a.awaitRemoval()
	})
}

// A host that hears nobody opens no more replicas, and must not count as behind for that.
func TestADeafHostWithUnopenedShardsDoesNotHideALostLeader(t *testing.T) {
	cl := newCluster(t, 3, func(c *engine.Config) { c.ShardsAtStart, c.LogBytes = -1, 64<<20 })
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	cl.create(plain, 2, lastInLine, a)
	a.restart()
	a.SetTicksPerWake(1)
	cl.within(10*timeout, "a leads again, and all sleep", func() bool {
		return a.leads(1) && b.status(1).Asleep && c.status(1).Asleep
	})
	cl.cut[[2]*host{b, a}], cl.cut[[2]*host{c, a}] = true, true
	cl.lose = func(m *codec.Message) bool { return m.From.Host == a.id }
	cl.within(2*timeout, "a has stepped down", func() bool { return !a.leads(1) })
	if !a.IsUnloaded(lastInLine) {
		t.Fatal("a has opened all its replicas")
	}
	cl.within(8*timeout, "b or c leads", func() bool { return b.leads(1) || c.leads(1) })
}

func TestAnotherHostsReturnDoesNotHideALeadersDeath(t *testing.T) {
	cl := newQueuedCluster(t)
	a, b, c := cl.abc()
	a.crash()
	cl.sever(b, c)
	cl.tick(timeout + 1)
	cl.heal()
	cl.within(20*timeout, "b and c lead all", func() bool { return b.census().Leading+c.census().Leading == lastInLine })
}

func TestAHostsReturnDoesNotCancelACheckOnALeader(t *testing.T) {
	cl := newQueuedCluster(t)
	a, b, c := cl.abc()
	// All of a's leaders step down unheard, which b and c learn from the digests.
	cl.lose = func(m *codec.Message) bool { return m.From.Host == a.id }
	cl.cut[[2]*host{b, a}], cl.cut[[2]*host{c, a}] = true, true
	a.SetTicksPerWake(0)
	cl.within(8*timeout, "b has begun to check", func() bool { return b.count(awake) > 0 })
	cl.sever(b, c)
	cl.tick(timeout + 1)
	delete(cl.cut, [2]*host{b, c})
	delete(cl.cut, [2]*host{c, b})
	// The digests must not be what puts it right.
	a.stalled["worker"] = true
	cl.within(20*timeout, "b and c lead all", func() bool { return b.census().Leading+c.census().Leading == lastInLine })
}

func TestAnUnloadedLeaderCatchesUpAMemberAfterItsSilence(t *testing.T) {
	cl := newCluster(t, 3, smallMemory)
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	cl.sever(c)
	cl.tick(timeout + 1)
	// A large write is dropped from memory at once, so that the leader keeps nothing for c.
	cl.result(a.startWrite(1, 128<<10))
	cl.awaitUnloaded(1, a, b)
	cl.heal()
	cl.lose = func(m *codec.Message) bool {
		return m.From.Host == c.id && (m.Kind == raft.MsgWake || m.Kind == raft.MsgPreVote)
	}
	cl.within(2*timeout, "c has caught up, without asking", func() bool { return c.status(1).Last == a.status(1).Last })
}

func TestAShortSilenceLeavesMostUnloadedShardsAlone(t *testing.T) {
	const shards = 400
	cl := newCluster(t, 3, func(c *engine.Config) { c.LogBytes = 64 << 20 })
	a, b, c := cl.abc()
	cl.create(plain, 1, shards, a, b, c)
	cl.awaitUnloaded(shards, a, b, c)
	cl.slowWakes()
	cl.sever(a)
	cl.within(2*timeout, "b and c take a for dead", func() bool { return !b.Live(a.id) && !c.Live(a.id) })
	cl.heal()
	disturbed := map[shard.ID]bool{}
	cl.lose = func(m *codec.Message) bool {
		disturbed[m.Shard] = true
		return false
	}
	cl.tick(5 * timeout)
	if len(disturbed) > shards/2 {
		t.Errorf("%d of %d shards sent messages", len(disturbed), shards)
	}
	cl.within(shards, "all sleep again", func() bool {
		return a.census().Asleep+b.census().Asleep+c.census().Asleep == 3*shards
	})
	for _, h := range cl.hosts {
		if got := h.census(); got.Leaderless != 0 || got.Asleep != shards {
			t.Errorf("host %v has %+v", h, got)
		}
	}
	if led := a.count(leading) + b.count(leading) + c.count(leading); led != shards {
		t.Errorf("%d shards have %d leaders", shards, led)
	}
}

func TestASilenceDoesNotHideAnEarlierRestart(t *testing.T) {
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(plain, 1, 20, a, b, c)
	cl.awaitUnloaded(20, a, b, c)
	cl.slowWakes()
	// Host a can start no election, and the others hear of its restart and silence all at once.
	cl.lose = func(m *codec.Message) bool { return m.From.Host == a.id }
	b.stalled["worker"], c.stalled["worker"] = true, true
	a.restart()
	cl.tick(1)
	cl.sever(a)
	cl.tick(timeout + 1)
	clear(cl.cut)
	cl.tick(3)
	clear(b.stalled)
	clear(c.stalled)
	cl.within(3*timeout, "b and c lead all", func() bool { return b.count(leading)+c.count(leading) == 20 })
}

// No replica leads, so none can count on another to get in touch.
func TestShardsThatWereUnloadedWithNoLeaderElectOneAfterASilence(t *testing.T) {
	const shards = 6
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(plain, 1, shards, a, b, c)
	cl.sever(a)
	cl.sever(b)
	for _, h := range cl.hosts {
		cl.within(2*timeout, "no replica has a leader", func() bool { return h.census().Leaderless == shards })
	}
	cl.awaitUnloaded(shards, a, b, c)
	cl.heal()
	cl.within(3*timeout, "every shard has a leader, unasked", func() bool {
		return a.count(leading)+b.count(leading)+c.count(leading) == shards
	})
}

// Leaders whose followers missed nothing are loaded only a few in a tick.
func TestUnloadedLeadersOfAMemberThatLagsAreLoadedAsSoonAsItIsHeard(t *testing.T) {
	const shards = 30
	cl := newCluster(t, 3, smallMemory, func(c *engine.Config) { c.Workers = 1 })
	a, b, c := cl.abc()
	cl.create(plain, 1, shards, a, b, c)
	cl.sever(c)
	cl.tick(timeout + 1)
	for id := range shard.ID(shards) {
		// A large write is dropped from memory at once, so that the leader keeps nothing for c.
		cl.result(a.startWrite(id+1, 128<<10))
	}
	cl.awaitUnloaded(shards, a)
	cl.heal()
	cl.lose = func(m *codec.Message) bool { return m.From.Host == c.id }
	cl.within(timeout, "a hears c", func() bool { return a.Live(c.id) })
	cl.within(2, "a has woken all its leaders", func() bool { return a.count(awake) == shards })
}
