package engine_test

import (
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

func TestF28ALiveHostDoesNotHideALostLeader(t *testing.T) {
	t.Run("the notice is lost", func(t *testing.T) {
		cl := newCluster(t, 3)
		a, b, c := cl.abc()
		cl.create(plain, 1, 2, a, b, c)
		cl.lose = func(m *codec.Message) bool {
			if m.Shard == 2 {
				t.Fatalf("the shard that kept its leader sent %+v", m)
			}
			return m.From.Host == a.id
		}
		cl.deliver(codec.Message{Shard: 1, Message: raft.Message{
			Kind: raft.MsgHeartbeatReply, From: b.replica(1).Raft().Self, To: a.replica(1).Raft().Self, Term: a.status(1).Term + 1,
		}})
		if a.leads(1) || b.count(awake)+c.count(awake) > 0 {
			t.Fatalf("a should have stepped down unheard:\n%s", cl.describe(1))
		}
		cl.within(6*timeout, "b or c leads", func() bool { return b.leads(1) || c.leads(1) })
	})
	t.Run("the restart is quick", func(t *testing.T) {
		cl := newCluster(t, 3)
		a, b, c := cl.abc()
		cl.create(plain, 1, 2, a, b, c)
		cl.lose = func(m *codec.Message) bool { return m.From.Host == a.id }
		a.restart()
		cl.within(2*timeout, "b and c lead both shards", func() bool { return b.count(leading)+c.count(leading) == 2 })
	})
}

func TestF29TheOnlyElectableReplicaWakes(t *testing.T) {
	// The shard's ID decides whether b or c is the first choice to follow a.
	for id := shard.ID(1); id <= 6; id++ {
		cl := newCluster(t, 3)
		a, b, c := cl.abc()
		cl.create(plain, id, id, a, b, c)
		cl.sever(a, b)
		a.write(id)
		cl.within(2*timeout, "c sleeps", func() bool { return c.status(id).Asleep })
		cl.sever(a)
		call := b.startWrite(id, 8)
		cl.within(3*timeout, "b's write is done", call.Done)
		if got := cl.result(call); got.Count != 2 || !c.leads(id) {
			t.Errorf("the write is number %d:\n%s", got.Count, cl.describe(id))
		}
	}
}

func TestF30AFollowerWakesItsSleepingLeader(t *testing.T) {
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	term, preVoted, woken := a.status(1).Term, false, false
	cl.sever(a, c)
	cl.lose = func(m *codec.Message) bool {
		preVoted = preVoted || m.Kind == raft.MsgPreVote && m.From.Host == c.id
		woken = woken || preVoted && m.Kind == raft.MsgWake && m.From.Host == b.id && m.To.Host == a.id
		return false
	}
	cl.within(4*timeout, "c has canvassed b, and b has woken a", func() bool { return woken })
	cl.tick(5 * timeout)
	if got := b.write(1); got.Count != 1 || !a.leads(1) || a.status(1).Term != term {
		t.Errorf("a led term %d, and now:\n%s", term, cl.describe(1))
	}
}

func TestF30LostAndLateSleepMessagesCostNoElection(t *testing.T) {
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	term := a.status(1).Term
	var held []codec.Message
	const writes = 200
	for i := range writes {
		cl.lose = func(m *codec.Message) bool {
			late := (m.Kind == raft.MsgSleep || m.Kind == raft.MsgWake) && cl.random.IntN(3) > 0
			if late {
				held = append(held, *m)
			}
			return late
		}
		call := cl.hosts[i%3].startWrite(1, 8)
		cl.tick(cl.random.IntN(6))
		cl.heal()
		cl.random.Shuffle(len(held), func(i, j int) { held[i], held[j] = held[j], held[i] })
		kept := cl.random.IntN(len(held) + 1)
		cl.deliver(held[kept:]...)
		held = held[:kept]
		cl.result(call)
		if cl.tick(cl.random.IntN(2) * 3 * timeout); a.status(1).Term != term {
			t.Fatalf("after %d writes, term %d has ended:\n%s", i+1, term, cl.describe(1))
		}
	}
	cl.awaitSleep()
	cl.agree(1, writes, a, b, c)
}

func TestF31AFlapWakesOnlyLaggardsAndADeathPacesElections(t *testing.T) {
	shards := 10_000
	if testing.Short() {
		shards = 5000
	}
	cl := newCluster(t, 3, func(c *engine.Config) { c.LogBytes = 64 << 20 })
	a, b, c := cl.abc()
	cl.create(plain, 1, shard.ID(shards), a, b, c)

	const lagging = 10
	looked := 0
	cl.watch = func() {
		// Once a tick is enough, since a shard that wakes stays awake for three.
		if looked == cl.ticks {
			return
		}
		looked = cl.ticks
		if woken := max(a.count(awake), b.count(awake)); woken > lagging {
			t.Fatalf("%d shards woke, and only %d lag", woken, lagging)
		}
	}
	for i, flap := range []struct{ down, up func() }{{func() { cl.sever(c) }, cl.heal}, {c.crash, c.start}} {
		flap.down()
		for id := range shard.ID(lagging) {
			a.startWrite(id+1, 8)
		}
		cl.tick(2 * timeout)
		flap.up()
		cl.tick(1)
		cl.within(3*timeout, "c sleeps under a again", func() bool {
			return c.count(func(r *replica.Replica) bool { return r.Raft().Asleep && r.Raft().Leader == a.id }) == shards
		})
		if got := c.holds(lagging).Count; got != uint64(i+1) {
			t.Fatalf("c holds %d writes, want %d", got, i+1)
		}
	}

	cl.watch = nil
	a.crash()
	led := func() int { return b.count(leading) + c.count(leading) }
	// The last shard is at the back of the queue.
	call := b.startWrite(shard.ID(shards), 8)
	cl.within(timeout+3, "the shard that is asked for takes a write", call.Done)
	cl.result(call)
	if led() == shards {
		t.Error("the shard that was asked for did not come before the rest")
	}
	const mostPerTick = 3100 // two hosts' allowances
	before := 0
	cl.within(3*timeout, "all shards have leaders", func() bool {
		if led()-before > mostPerTick {
			t.Fatalf("%d elections in one tick", led()-before)
		}
		before = led()
		return before == shards
	})
}

func TestAWorkerThatIsBehindWakesNoOtherShards(t *testing.T) {
	for _, slow := range []string{"leader", "follower"} {
		t.Run(slow, func(t *testing.T) {
			cl := newCluster(t, 3)
			a, b, c := cl.abc()
			cl.create(plain, 1, 10, a, b, c)
			cl.lose = func(m *codec.Message) bool {
				if m.Shard > 2 {
					t.Fatalf("a shard that nobody used sent %+v", m)
				}
				return false
			}
			// Two shards wake at one end, and the other end does not get round to their messages.
			if slow == "follower" {
				b.stalled["worker"] = true
				for range 5 * timeout {
					a.write(1)
					a.write(2)
					cl.tick(1)
				}
			} else {
				a.stalled["worker"] = true
				for _, id := range []shard.ID{1, 2} {
					cl.deliver(codec.Message{Shard: id, Message: raft.Message{
						Kind: raft.MsgResign, From: a.replica(id).Raft().Self, To: b.replica(id).Raft().Self, Term: a.status(id).Term,
					}})
				}
				cl.tick(5 * timeout)
			}
			clear(a.stalled)
			clear(b.stalled)
			cl.awaitSleep()
		})
	}
}

func TestALateAnswerDoesNotLeaveAFollowerWithSpareEntries(t *testing.T) {
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	cl.sever(c)
	cl.tick(2 * timeout)
	a.write(1)
	cl.within(timeout, "b sleeps", func() bool { return b.status(1).Asleep })
	if b.Usage().Retained == 0 {
		t.Fatal("b keeps no entry for c")
	}
	// Host c catches up. For a while b hears nothing of the shard, and a gets an old answer from it.
	cl.heal()
	cl.lose = func(m *codec.Message) bool { return m.To.Host == b.id }
	cl.within(timeout, "c has caught up", func() bool { return c.status(1).Last == a.status(1).Last })
	cl.deliver(codec.Message{Shard: 1, Message: raft.Message{
		Kind: raft.MsgHeartbeatReply, From: b.replica(1).Raft().Self, To: a.replica(1).Raft().Self, Term: a.status(1).Term,
	}})
	cl.tick(timeout / 2)
	cl.heal()
	cl.within(2*timeout, "b has freed the entry", func() bool { return b.Usage().Retained == 0 })
	cl.awaitSleep()
}
