package engine_test

import (
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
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
