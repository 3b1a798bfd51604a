package engine_test

import (
	"errors"
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

func (c *cluster) leaveLeadersBe() {
	for _, h := range c.hosts {
		h.BalanceLeaders(false)
	}
}

func isSnapshot(m *codec.Message) bool { return m.Kind == raft.MsgSnapshot }

// collect fills a host's log through a shard, until all that was in it before has been dropped.
func (h *host) collect(filler shard.ID) {
	c := h.cluster
	c.t.Helper()
	for range 2 {
		before := h.Usage().Log
		c.within(100, "the log has been collected", func() bool {
			c.result(h.startWrite(filler, 32<<10))
			shrunk := h.Usage().Log < before
			before = h.Usage().Log
			return shrunk
		})
	}
}

func TestF8AnOldAcknowledgementMissesAReAddedReplica(t *testing.T) {
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.leaveLeadersBe()
	cl.create(plain, 1, 1, a, b, c)
	cl.create(plain, 2, 2, a)
	term, first := a.status(1).Term, c.replica(1).Raft().Self.Replica

	var held []codec.Message
	cl.lose = func(m *codec.Message) bool {
		late := m.Kind == raft.MsgAccept && m.From.Host == c.id
		if late {
			held = append(held, *m)
		}
		return late
	}
	a.write(1)
	a.change(1, []*host{a, b})
	cl.lose = isSnapshot
	cl.result(a.submit(1, codec.OpChange, codec.EncodeChange(shard.Change{Voters: hostIDs(a, b, c)}), nil))
	cl.deliver(held...)
	cl.tick(timeout)
	s, second := a.status(1), c.replica(1).Raft().Self.Replica
	if len(held) == 0 || s.Term != term || second <= first {
		t.Fatalf("held %d replies, from term %d to %d and from replica %d to %d", len(held), term, s.Term, first, second)
	}
	if s.Membership.Phase != shard.CatchUp || s.Members[2].Lag != s.Last {
		t.Fatalf("the leader credits the empty replica with a log: %+v", s)
	}

	cl.heal()
	cl.awaitSleep()
	cl.agree(1, 1, a, b, c)
	a.change(1, []*host{a})
	a.collect(2)
	a.restart()
	a.change(1, []*host{a}, c)
	if third := c.replica(1).Raft().Self.Replica; third <= second {
		t.Errorf("after a snapshot and a restart, replica %d follows replica %d", third, second)
	}
}

func TestF9ATombstoneOutlastsLaterReplicasCollectionAndRestart(t *testing.T) {
	cl := newCluster(t, 4)
	a, b, c := cl.abc()
	d := cl.hosts[3]
	cl.create(onDisk, 1, 1, a, b, c)
	cl.create(plain, 2, 2, c)
	cl.sever(a)
	b.change(1, []*host{a, b, d})
	cl.lose = isSnapshot
	b.change(1, []*host{a, b, d}, c)
	cl.within(timeout, "c has an empty learner", func() bool { return c.replica(1) != nil && c.status(1).Last == 0 })
	b.change(1, []*host{a, b, d})
	c.collect(2)
	c.restart()

	cl.heal()
	cl.sever(a, b, d)
	asked := 0
	cl.lose = func(m *codec.Message) bool {
		if m.From.Host == c.id {
			t.Fatalf("the removed replica sent %+v", m)
		}
		if m.Kind == raft.MsgPreVote && m.To.Host == c.id {
			asked++
		}
		return false
	}
	cl.tick(6 * timeout)
	if asked == 0 || c.replica(1) != nil || a.leads(1) {
		t.Errorf("after %d requests for c's vote:\n%s", asked, cl.describe(1))
	}
}

func TestF9AReplicaWhosePeersAreAllGoneLearnsOfItsRemoval(t *testing.T) {
	cl := newCluster(t, 5)
	a, b, c := cl.abc()
	cl.create(onDisk, 1, 1, a, b, c)
	a.write(1)
	c.crash()
	cl.hosts[3].change(1, cl.hosts[3:])
	a.crash()
	b.crash()
	cl.awaitSleep()
	c.start()
	cl.within(3*timeout, "c has deleted its replica and its data", func() bool {
		files, _ := c.fs.List(testmachine.Dir)
		return c.replica(1) == nil && len(files) == 0
	})
	cl.agree(1, 1, cl.hosts[3:]...)
}

func TestARetriedCancelSparesTheNextChange(t *testing.T) {
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a)
	c.crash()
	begin := func(voters ...*host) uint64 {
		call := a.submit(1, codec.OpChange, codec.EncodeChange(shard.Change{Voters: hostIDs(voters...)}), nil)
		cl.result(call)
		return call.Index()
	}
	cl.loseReply = func(*codec.Reply) bool { return true }
	cancel := b.submit(1, codec.OpCancel, nil, &engine.Detail{Index: begin(a, c)})
	cl.within(timeout, "the change is cancelled", func() bool { return a.status(1).Membership.Phase == shard.Stable })
	next := begin(c)
	cl.heal()
	if _, err := cl.outcome(cancel); !errors.Is(err, shard.ErrWrongPhase) || a.status(1).Membership.Index != next {
		t.Errorf("the retry got %v, and left %+v", err, a.status(1).Membership)
	}
}

func TestSleepingReplicasLearnThatTheirShardWasRemoved(t *testing.T) {
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(onDisk, 1, 1, a, b, c)
	cl.sever(c)
	cl.tick(2 * timeout)
	c.Remove([]shard.ID{1}, cl.must)
	cl.awaitSleep()
	cl.heal()
	cl.within(5*timeout, "a and b have deleted their replicas", func() bool { return a.replica(1) == nil && b.replica(1) == nil })
}
