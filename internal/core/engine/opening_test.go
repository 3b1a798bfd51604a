package engine_test

import (
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

func openNoneAtStart(c *engine.Config) { c.ShardsAtStart = -1 }

func TestAReplicaDoesNotVoteUntilItsStateMachineIsOpen(t *testing.T) {
	cl := newCluster(t, 3, openNoneAtStart)
	a, b, c := cl.abc()
	cl.create(onDisk, 1, 1, a, b, c)
	a.write(1)
	c.crash()
	a.restart()
	b.restart()
	b.stalled["apply"] = true
	asked := false
	cl.lose = func(m *codec.Message) bool {
		if asked = asked || m.To.Host == b.id; m.From.Host == b.id {
			t.Fatalf("host b sent %+v", m)
		}
		return false
	}
	if cl.tick(2 * timeout); !asked {
		t.Fatal("host b was not asked")
	}
	cl.heal()
	clear(b.stalled)
	cl.agree(1, 1, a, b)
}

func TestAStartThatOpensNoShardKeepsTheFilesOfSnapshotsAndRevivesNoShard(t *testing.T) {
	cl := newCluster(t, 1, openNoneAtStart)
	a := cl.hosts[0]
	cl.create(flavour{testmachine.Memory, 5000}, 1, 1, a)
	cl.create(plain, 2, 3, a)
	a.write(1)
	a.collect(2)
	a.Remove([]shard.ID{3}, cl.must)
	cl.settle()
	a.restart()
	if a.replica(3) != nil {
		t.Error("the removed shard is back")
	}
	cl.agree(1, 1, a)
}

// A claimingMachine has one key of its own.
type claimingMachine struct {
	shard.Durable
	key byte
}

func (m claimingMachine) Claim() []byte     { return []byte{m.key} }
func (claimingMachine) Reserve([]byte) bool { return true }

func TestNoSnapshotReservesKeysUntilEveryStateMachineHasBeenOpened(t *testing.T) {
	cl := newCluster(t, 3, smallMemory, func(c *engine.Config) {
		c.ShardsAtStart, c.Workers = 1, 1
		factory := c.Factories[testmachine.Disk]
		c.Factories[testmachine.Disk] = func(info shard.Info) (shard.StateMachine, error) {
			m, err := factory(info)
			durable, _ := m.(shard.Durable)
			return claimingMachine{durable, byte(info.ID)}, err
		}
	})
	a, b, c := cl.abc()
	cl.create(onDisk, 1, 2, a, b, c)
	c.crash()
	writes := a.outrun(1)
	c.start()
	c.stalled["apply"] = true
	sent := false
	cl.lose = func(m *codec.Message) bool {
		sent = sent || isSnapshot(m)
		return false
	}
	cl.within(2*timeout, "a has sent a snapshot", func() bool { return sent })
	if c.replica(1).Opening() || !c.replica(2).Opening() {
		t.Fatal("only shard 1 should be open")
	}
	if c.count((*replica.Replica).Reserving) != 0 {
		t.Error("shard 1 reserves keys that may be shard 2's")
	}
	clear(c.stalled)
	cl.agree(1, writes, a, b, c)
}

// restartAlone restarts a host, and leaves the others down.
func (h *host) restartAlone() {
	for _, other := range h.cluster.hosts {
		other.crash()
	}
	h.start()
}

func TestAHostThatIsAloneOpensAShardWhoseOtherMembersAreLearners(t *testing.T) {
	cl := newCluster(t, 2, openNoneAtStart)
	a, b := cl.hosts[0], cl.hosts[1]
	cl.create(plain, 1, 2, a)
	a.change(1, []*host{a}, b)
	a.change(2, []*host{a, b})
	a.restartAlone()
	cl.within(2*timeout, "a leads, unasked", func() bool { return a.leads(1) })
	if !a.IsUnloaded(2) {
		t.Error("host a opened a shard that has gained a second voter")
	}
}

func TestShardsThatALoneHostPassedOverAreOpenedOnceItHearsAPeer(t *testing.T) {
	const shards = 6
	cl := newCluster(t, 3, openNoneAtStart)
	a, b, c := cl.abc()
	cl.create(plain, 1, shards, a, b)
	a.restartAlone()
	// A request opens one shard before its turn.
	a.holds(shards)
	cl.tick(timeout)
	if got := a.census(); got.Unloaded != shards-1 {
		t.Fatalf("alone, host a has %+v", got)
	}
	// Host c has no replica, so none of its messages loads one.
	c.start()
	cl.within(timeout, "a has opened them all", func() bool { return a.census().Unloaded == 0 })
}

func TestALoneHostLooksAtOnlySoManyShardsInATick(t *testing.T) {
	const shared = 10
	cl := newCluster(t, 2, openNoneAtStart, func(c *engine.Config) { c.Workers = 1 })
	a, b := cl.hosts[0], cl.hosts[1]
	cl.create(plain, 1, shared, a, b)
	cl.create(plain, shared+1, shared+1, a)
	a.config.TicksPerWake = 1
	a.restartAlone()
	if cl.tick(shared / 2); !a.IsUnloaded(shared + 1) {
		t.Error("host a has already got to the last shard")
	}
	cl.within(shared, "a leads the last shard", func() bool { return a.leads(shared + 1) })
}

// A host that has fallen behind is the usual reason why woken shards do not settle. To wake
// more would keep it behind for good.
func TestHostsStopWakingShardsWhileThoseAwakeDoNotSettle(t *testing.T) {
	const shards, bound = 12_000, 10_000
	cl := newCluster(t, 2, func(c *engine.Config) { c.LogBytes = 64 << 20 })
	a, b := cl.hosts[0], cl.hosts[1]
	cl.lose = func(m *codec.Message) bool { return m.Kind == raft.MsgAccept }
	specs := make([]codec.NewShard, shards)
	for i := range specs {
		specs[i] = codec.NewShard{ID: shard.ID(i + 1), Kind: plain.kind, Voters: hostIDs(a, b)}
	}
	for _, h := range cl.hosts {
		h.Create(specs, cl.must)
	}
	cl.tick(5 * timeout)
	if n := a.count(awake); n < shards/4 || n > bound {
		t.Fatalf("%d of %d shards are awake", n, shards)
	}
	cl.lose = nil
	cl.within(10*timeout, "all have a leader", func() bool { return a.census().Leading+b.census().Leading == shards })
}

func TestShardsThatServeReadsDoNotStopOthersFromWaking(t *testing.T) {
	const read, idle = 11_000, 1_000
	cl := newCluster(t, 2, func(c *engine.Config) { c.LogBytes = 64 << 20 })
	a, b := cl.hosts[0], cl.hosts[1]
	cl.create(plain, 1, read, a, b)
	readAll := func() {
		for id := range shard.ID(read) {
			a.submit(id+1, codec.OpRead, nil, nil)
		}
		cl.tick(1)
	}
	readAll()
	// Host b has only the leaders' heartbeats by which to know of the reads.
	for i, h := range cl.hosts {
		specs := make([]codec.NewShard, idle)
		for j := range specs {
			specs[j] = codec.NewShard{ID: shard.ID(read + i*idle + j + 1), Kind: plain.kind, Voters: hostIDs(h)}
		}
		h.Create(specs, cl.must)
	}
	for range timeout {
		readAll()
	}
	if n, led := b.count(awake), a.census().Leading+b.census().Leading; n < read || led != read+2*idle {
		t.Errorf("%d shards are awake, and %d have a leader", n, led)
	}
}
