package engine_test

import (
	"io"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

// openMachines counts the state machines on disk that each host has open.
type openMachines map[shard.HostID]int

// closeWhileAsleep has a host's state machines on disk closed while they sleep.
func (open openMachines) closeWhileAsleep(c *engine.Config) {
	factory := c.Factories[testmachine.Disk]
	c.Factories[testmachine.Disk] = func(info shard.Info) (shard.StateMachine, error) {
		m, err := factory(info)
		if err != nil {
			return nil, err
		}
		open[c.Host]++
		return closingMachine{m.(shard.Durable), func() { open[c.Host]-- }}, nil
	}
}

type closingMachine struct {
	shard.Durable
	onClose func()
}

func (closingMachine) ClosesWhileAsleep() bool { return true }

func (m closingMachine) Close() error {
	m.onClose()
	return m.Durable.(io.Closer).Close()
}

func (h *host) imageFiles() []string {
	names, err := h.fs.List("data/" + engine.ImageDir)
	h.cluster.must(err)
	return names
}

func TestACheckpointThatIsSyncedLateOpensNoSecondStateMachine(t *testing.T) {
	open := openMachines{}
	cl := newCluster(t, 3, smallMemory, open.closeWhileAsleep, func(c *engine.Config) { c.UnloadTicks = 1 })
	a, b, c := cl.abc()
	cl.create(flavour{testmachine.Disk, 5000}, 1, 1, a, b, c)
	cl.sever(c)
	writes := a.outrun(1)
	// The checkpoint that follows the install makes the snapshot's file needless, once it is durable.
	cl.watch = func() { c.stalled["log"] = c.saw(replica.SnapshotInstalled) > 0 }
	cl.heal()
	cl.within(10*timeout, "c has installed a snapshot and is unloaded", func() bool { return c.stalled["log"] && c.census().Unloaded == 1 })
	if len(c.imageFiles()) == 0 {
		t.Fatal("the file is gone before the checkpoint is durable")
	}
	cl.watch = nil
	clear(c.stalled)
	cl.settle()
	if open[c.id] != 0 || len(c.imageFiles()) != 0 {
		t.Errorf("host c has %d state machines open, and the files %v", open[c.id], c.imageFiles())
	}
	cl.agree(1, writes, a, b, c)
}

func TestAStateMachineThatLosesDataWhileItIsClosedStopsItsReplica(t *testing.T) {
	cl := newCluster(t, 3, openMachines{}.closeWhileAsleep)
	a, b, c := cl.abc()
	cl.create(onDisk, 1, 1, a, b, c)
	a.write(1)
	cl.awaitUnloaded(1, a, b, c)
	cl.must(c.fs.Remove(testmachine.Dir + "/1"))
	a.write(1)
	cl.within(timeout, "c has stopped", func() bool { return strings.Contains(c.status(1).Failure, "lost or rolled back") })
	cl.agree(1, 2, a, b)
}

func TestAStateMachineStaysOpenWhileItIsExported(t *testing.T) {
	open := openMachines{}
	cl := newCluster(t, 1, open.closeWhileAsleep)
	a := cl.hosts[0]
	cl.create(onDisk, 1, 1, a)
	cl.awaitUnloaded(1, a)
	var export replica.Export
	a.VisitShard(1, func(r *replica.Replica, _ bool) {
		r.Export(0, func(e replica.Export) bool { export = e; return true })
	})
	cl.tick(20 * timeout)
	if open[a.id] != 1 {
		t.Errorf("during the export %d state machines are open", open[a.id])
	}
	cl.must(export.Send(t.Context(), io.Discard))
	if cl.awaitUnloaded(1, a); open[a.id] != 0 {
		t.Errorf("after the export %d state machines are open", open[a.id])
	}
}
