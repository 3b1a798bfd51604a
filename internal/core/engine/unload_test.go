package engine_test

import (
	"fmt"
	"reflect"
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

func (h *host) census() (c engine.Census) {
	h.Census(func(counts engine.Census) { c = counts })
	h.cluster.settle()
	return c
}

func (c *cluster) awaitUnloaded(shards int64, hosts ...*host) {
	c.t.Helper()
	for _, h := range hosts {
		c.within(20*timeout, fmt.Sprintf("host %v has unloaded %d replicas", h, shards), func() bool { return h.census().Unloaded == shards })
	}
}

func TestAnUnloadedReplicaComesBackAsItWas(t *testing.T) {
	eachFlavour(t, func(t *testing.T, f flavour) {
		cl := newCluster(t, 3)
		a, b, c := cl.abc()
		cl.create(f, 1, 2, a, b, c)
		once := shard.RequestID{Client: 7, Seq: 1, Floor: 1}
		first := cl.result(b.startOnce(1, once))
		cl.awaitSleep()
		before := []shard.Status{a.status(1), b.status(1), c.status(1)}
		cl.lose = func(m *codec.Message) bool {
			t.Fatalf("unloading sent %+v", m)
			return false
		}
		cl.awaitUnloaded(2, a, b, c)
		if after := []shard.Status{a.status(1), b.status(1), c.status(1)}; !reflect.DeepEqual(before, after) {
			t.Errorf("the replicas were\n%+v\nand unloaded they are\n%+v", before, after)
		}
		cl.lose = nil
		if again := cl.result(c.startOnce(1, once)); again != first {
			t.Errorf("a write gave %v, and its repeat %v", first, again)
		}
		c.write(1)
		cl.agree(1, 2, a, b, c)
		if got := a.status(1).Term; got != before[0].Term || a.census().Unloaded != 1 {
			t.Errorf("the term went from %d to %d, and host a has %+v", before[0].Term, got, a.census())
		}
	})
}

func TestUnloadedReplicasHearOfHostsThatDieAndReturn(t *testing.T) {
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(plain, 1, 20, a, b, c)
	cl.awaitUnloaded(20, a, b, c)
	a.crash()
	cl.within(3*timeout, "b and c lead all", func() bool { return b.count(leading)+c.count(leading) == 20 })
	a.start()
	cl.awaitUnloaded(20, a, b, c)
	if got := a.census(); got.Leaderless != 0 {
		t.Errorf("host a is back with %+v", got)
	}

	cl.sever(b, a, c)
	cl.within(2*timeout, "b, which is cut off, leads none", func() bool { return b.count(leading) == 0 })
	cl.awaitUnloaded(20, b)
	cl.heal()
	cl.within(5*timeout, "b knows every leader", func() bool { return b.census().Leaderless == 0 })
}

func TestUnloadedLeadersHandOver(t *testing.T) {
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(plain, 1, 20, a, b, c)
	cl.awaitUnloaded(20, a, b, c)
	a.Resign()
	can := true
	cl.within(2*timeout, "a has handed over", func() bool {
		a.CanHandOver(func(still bool) { can = still })
		cl.settle()
		return !can
	})
	if n := a.count(leading); n != 0 {
		t.Errorf("host a still leads %d", n)
	}
}

func TestTheLogIsCollectedWithUnloadedReplicasInIt(t *testing.T) {
	eachFlavour(t, func(t *testing.T, f flavour) {
		cl := newCluster(t, 1)
		a := cl.hosts[0]
		cl.create(f, 1, 3, a)
		cl.create(plain, 4, 4, a)
		a.write(1)
		a.write(2)
		// The first collection loads them for a checkpoint, and the second only copies that.
		for range 2 {
			cl.awaitUnloaded(4, a)
			for before := int64(0); a.Usage().Log >= before; cl.tick(1) {
				before = a.Usage().Log
				cl.result(a.startWrite(4, 16<<10))
			}
		}
		a.restart()
		for id, writes := range map[shard.ID]uint64{1: 1, 2: 1, 3: 0} {
			cl.agree(id, writes, a)
		}
	})
}

func TestAHostWithVeryManyShardsOpensThemAsTheyAreAskedFor(t *testing.T) {
	eachFlavour(t, func(t *testing.T, f flavour) {
		cl := newCluster(t, 3, func(c *engine.Config) { c.ShardsAtStart = 2 })
		a, b, c := cl.abc()
		cl.create(f, 1, 10, a, b, c)
		for id := range shard.ID(10) {
			a.write(id + 1)
		}
		cl.result(a.startWrite(10, 8<<10)) // too much to leave unloaded
		cl.awaitSleep()
		for _, h := range cl.hosts {
			h.crash()
		}
		a.start()
		cl.tick(2 * timeout)
		if got := a.census(); got.All != 10 || got.Unloaded != 7 {
			t.Fatalf("alone, host a has %+v", got)
		}
		if got := a.holds(9); got.Count > 1 || a.census().Unloaded != 6 {
			t.Errorf("a stale read gave %v, and left %+v", got, a.census())
		}
		b.start()
		c.start()
		cl.within(5*timeout, "every shard has a leader, unasked", func() bool { return a.count(leading)+b.count(leading)+c.count(leading) == 10 })
		for id := range shard.ID(9) {
			cl.agree(id+1, 1, a, b, c)
		}
		cl.agree(10, 2, a, b, c)
	})
}

func TestAWaitForAnIndexOutlastsALongSleep(t *testing.T) {
	cl := newCluster(t, 1)
	a := cl.hosts[0]
	cl.create(plain, 1, 1, a)
	ended := false
	wait := &replica.AppliedWait{Index: a.status(1).Last + 1, Done: func(err error) { ended = err == nil }}
	a.VisitShard(1, func(r *replica.Replica, _ bool) { r.AwaitApplied(wait) })
	cl.tick(20 * timeout)
	a.write(1)
	cl.within(timeout, "the wait has ended", func() bool { return ended })
}

// A host that has no replica cannot ask for one.
func TestAnUnloadedLeaderFillsAHostThatMissedItsShardsCreation(t *testing.T) {
	cl := newCluster(t, 3, smallMemory)
	a, b, c := cl.abc()
	c.crash()
	cl.tick(2 * timeout)
	spec := []codec.NewShard{{ID: 1, Kind: plain.kind, Voters: hostIDs(b, a, c)}}
	a.Create(spec, cl.must)
	b.Create(spec, cl.must)
	// A large write is dropped from memory at once, so that the leader keeps nothing for c.
	cl.result(a.startWrite(1, 128<<10))
	cl.awaitUnloaded(1, a, b)
	c.start()
	cl.within(5*timeout, "c has a replica", func() bool { return c.replica(1) != nil })
	cl.agree(1, 1, a, b, c)
}

func TestAShardThatARequestWokeDoesNotWakeAgainInItsTurn(t *testing.T) {
	const shards = 120
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.slowWakes()
	cl.tick(1)
	specs := make([]codec.NewShard, shards)
	for i := range specs {
		specs[i] = codec.NewShard{ID: shard.ID(i + 1), Kind: plain.kind, Voters: hostIDs(a, b, c)}
	}
	for _, h := range cl.hosts {
		h.BalanceLeaders(false)
		h.Create(specs, cl.must)
	}
	// All are written to, so that they stay loaded, and most leaders sleep before their turn.
	var calls []*engine.Call
	for id := range shard.ID(shards) {
		calls = append(calls, a.startWrite(id+1, 8))
	}
	for _, call := range calls {
		cl.result(call)
	}
	cl.within(timeout, "all sleep", func() bool { return a.count(awake)+b.count(awake)+c.count(awake) == 0 })
	cl.lose = func(m *codec.Message) bool {
		t.Fatalf("a shard woke again, and sent %+v", m)
		return false
	}
	cl.tick(shards)
}

func TestAHostThatIsAloneOpensTheShardsThatNeedNoOther(t *testing.T) {
	cl := newCluster(t, 3, func(c *engine.Config) { c.ShardsAtStart = -1 })
	a, b, c := cl.abc()
	cl.create(plain, 1, 5, a, b, c)
	cl.create(plain, 6, 10, a)
	b.crash()
	c.crash()
	a.restart()
	cl.within(2*timeout, "a leads its own shards, unasked", func() bool { return a.count(leading) == 5 })
	if got := a.census(); got.Unloaded != 5 {
		t.Errorf("host a has %+v, and should have left the others unopened", got)
	}
}
