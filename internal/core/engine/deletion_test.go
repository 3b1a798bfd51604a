package engine_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

func atLevel(level uint32) func(*engine.Config) {
	return func(c *engine.Config) { c.Level = func() uint32 { return level } }
}

func TestADeposedLeaderDestroysNoReplicaThatReusesItsIDs(t *testing.T) {
	cl := newCluster(t, 7)
	a, b, c := cl.abc()
	lost, won := cl.hosts[3:6], cl.hosts[4:7]
	cl.create(onDisk, 1, 1, a, b, c)
	a.write(1)

	// a gives out replica IDs in an entry that reaches nobody, and freezes.
	cl.sever(a)
	a.submit(1, codec.OpChange, codec.EncodeChange(shard.Change{Voters: hostIDs(lost...), IfIndex: 1}), nil)
	cl.settle()
	frozen := a.Engine
	a.Engine = nil
	b.write(1)
	won[0].change(1, won)
	cl.awaitSleep()

	a.Engine = frozen
	cl.heal()
	cl.lose = func(m *codec.Message) bool {
		if r := cl.hosts[m.To.Host-1].replica(1); r != nil && m.To.Replica > r.Raft().Self.Replica {
			t.Errorf("a message of kind %d names replica %d, which no committed entry gave to host %v", m.Kind, m.To.Replica, m.To.Host)
		}
		return false
	}
	cl.within(30*timeout, "a has left", func() bool { return a.replica(1) == nil })
	cl.agree(1, 2, won...)
}

// Hosts of the first release address replicas under IDs that never committed.
func TestAHigherReplicaIDIsNoProofOfRemoval(t *testing.T) {
	for kind := raft.MsgPreVote; kind <= raft.MsgRemoved; kind++ {
		cl := newCluster(t, 3)
		a, b, c := cl.abc()
		cl.create(onDisk, 1, 1, a, b, c)
		a.write(1)
		m := codec.Message{Shard: 1, Message: raft.Message{
			Kind: kind, Term: a.status(1).Term, From: a.replica(1).Raft().Self, To: raft.Addr{Replica: 9, Host: b.id},
		}}
		if kind == raft.MsgSnapshot {
			m.Snapshot = &codec.Snapshot{Meta: a.replica(1).Log().MetaAt(a.status(1).Commit)}
		}
		cl.deliver(m)
		cl.tick(timeout)
		if b.saw(replica.Removed) > 0 {
			t.Errorf("a message of kind %d removed a voter", kind)
		}
		cl.agree(1, 1, a, b, c)
	}
}

// hideASplit has a and b commit a split, and b go down without hearing of that. Then c,
// which was down, takes a snapshot of the parent in place of the split. So only a has
// the child, and b the means to make it.
func hideASplit(t *testing.T, hosts int, level uint32) *cluster {
	cl := newCluster(t, hosts, smallMemory, atLevel(level))
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	a.write(1)
	cl.agree(1, 1, a, b, c)
	c.crash()
	cl.tick(2 * timeout)
	a.outrun(1)

	split := a.status(1).Last + 1
	cl.lose = func(m *codec.Message) bool { return m.Shard == 2 || m.To.Host == b.id && m.Commit >= split }
	cl.result(a.startSplit(plain))
	if s := b.status(1); s.Last != split || s.Commit == split {
		t.Fatalf("b should hold the split as uncommitted:\n%s", cl.describe(1))
	}
	b.crash()
	c.start()
	for a.write(1); c.replica(1).Log().Evicted() <= split; {
		cl.result(a.startWrite(1, 16<<10))
	}
	return cl
}

// wantChild loses a for good, and requires the child to hold what a's replica did.
func wantChild(cl *cluster, before func()) {
	cl.t.Helper()
	a, b, c := cl.abc()
	want := a.holds(2)
	a.crash()
	before()
	cl.heal()
	b.start()
	cl.within(30*timeout, "b has the child", func() bool { return b.status(2).Last != 0 })
	if got := c.read(2); got != want {
		cl.t.Fatalf("the child holds %v, want %v", got, want)
	}
}

func TestASnapshotDoesNotMakeAFollowerSkipASplitThatItAcknowledged(t *testing.T) {
	for _, level := range []uint32{1, 2} {
		t.Run(fmt.Sprint("level ", level), func(t *testing.T) {
			cl := hideASplit(t, 3, level)
			a, b, c := cl.abc()
			// In a later term, the snapshot's own position says nothing of b's entry.
			cl.result(a.submit(1, codec.OpTransfer, nil, &engine.Detail{Index: uint64(c.id)}))
			c.outrun(1)
			wantChild(cl, func() {
				if level > 1 {
					c.restart()
				}
			})
			cl.agree(1, c.read(1).Count, b, c)
		})
	}
}

func TestASnapshotOfTheSplitsOwnTermProvesItWithoutHelp(t *testing.T) {
	cl := hideASplit(t, 3, 1)
	wantChild(cl, cl.hosts[2].restart) // at level 1 that forgets where the split was
}

func TestARemovedReplicaFirstCarriesOutASplitThatItAcknowledged(t *testing.T) {
	for _, level := range []uint32{1, 2} {
		t.Run(fmt.Sprint("level ", level), func(t *testing.T) {
			cl := hideASplit(t, 5, level)
			b, others := cl.hosts[1], cl.hosts[2:]
			others[0].change(1, others)
			others[0].write(1)
			wantChild(cl, func() {})
			cl.within(10*timeout, "b has dropped the parent", func() bool { return b.replica(1) == nil })
		})
	}
}

func TestASplitThatWasOverwrittenIsNotCarriedOut(t *testing.T) {
	cl := newCluster(t, 3, smallMemory, atLevel(2))
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	a.write(1)
	cl.sever(a)
	a.startSplit(plain)
	cl.settle()
	a.crash()
	cl.heal()

	// The same split commits at a later index, when the parent holds more.
	b.write(1)
	cl.result(b.startSplit(plain))
	for _, h := range []*host{b, c} {
		if h.leads(1) {
			h.outrun(1)
		}
	}
	cl.lose = func(m *codec.Message) bool { return m.Shard == 2 && m.To.Host == a.id }
	a.start()
	cl.agree(1, b.read(1).Count, a, b, c)
	if a.saw(replica.SnapshotInstalled) == 0 || a.replica(2) != nil {
		t.Fatalf("a should have taken a snapshot, and made no child:\n%s", cl.describe(2))
	}
	cl.heal()
	b.write(2)
	cl.agree(2, 3, a, b, c)
}

func (h *host) removedCopies() []string {
	names, err := h.fs.List(filepath.Join(h.config.Dir, engine.ImageDir))
	h.cluster.must(err)
	return slices.DeleteFunc(names, func(name string) bool { return filepath.Ext(name) != ".removed" })
}

func keepRemoved(c *engine.Config) { c.KeepRemoved = 20 * timeout * time.Second } // a tick is a second

func TestAReplicaThatMovesAwayLeavesACopyForAWhile(t *testing.T) {
	eachFlavour(t, func(t *testing.T, f flavour) {
		cl := newCluster(t, 2, keepRemoved, atLevel(2))
		a, b := cl.hosts[0], cl.hosts[1]
		cl.create(f, 1, 1, a)
		want := a.write(1)
		b.change(1, []*host{b})
		cl.within(timeout, "a has dropped the shard", func() bool { return a.replica(1) == nil })
		a.restart()
		cl.tick(timeout)
		names := a.removedCopies()
		if len(names) != 1 {
			t.Fatalf("a has the copies %v", names)
		}
		image, err := vfs.ReadFile(a.fs, filepath.Join(a.config.Dir, engine.ImageDir, names[0]))
		cl.must(err)
		if got := testmachine.Parse(image[:len(image)-f.padding]); got != want {
			t.Fatalf("the copy holds %v, want %v", got, want)
		}
		cl.within(20*timeout, "the copy is deleted", func() bool { return len(a.removedCopies()) == 0 })
	})
}

func TestNoCopyIsLeftOfARemovedShardOrALargeOneOrAtLevelOne(t *testing.T) {
	for name, c := range map[string]struct {
		level   uint32
		padding int
		remove  bool
	}{"removed": {level: 2, remove: true}, "large": {level: 2, padding: 17 << 20}, "level 1": {level: 1}} {
		t.Run(name, func(t *testing.T) {
			cl := newCluster(t, 2, keepRemoved, atLevel(c.level))
			a, b := cl.hosts[0], cl.hosts[1]
			cl.create(flavour{testmachine.Memory, c.padding}, 1, 1, a)
			a.write(1)
			if c.remove {
				a.Remove([]shard.ID{1}, cl.must)
			} else {
				b.change(1, []*host{b})
			}
			cl.within(timeout, "a has dropped the shard", func() bool { return a.replica(1) == nil })
			if names, _ := a.fs.List(filepath.Join(a.config.Dir, engine.ImageDir)); len(names) > 0 {
				t.Fatalf("a still has %v", names)
			}
		})
	}
}

func TestASnapshotWaitsForASplitThatAReplayHasYetToReach(t *testing.T) {
	cl := newCluster(t, 3, smallMemory, func(c *engine.Config) { c.LogBytes = 64 << 20 })
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	a.fill(128<<10, 1)
	noChild := func(m *codec.Message) bool { return m.Shard == 2 && m.To.Host == c.id }
	cl.lose, c.stalled["job"] = noChild, true
	cl.result(a.startSplit(plain))
	a.fill(32<<10, 1)

	c.restart()
	c.stalled["job"] = true
	cl.sever(c)
	a.outrun(1)
	cl.heal()
	cl.lose = noChild
	cl.tick(3 * timeout)
	clear(c.stalled)
	cl.within(timeout, "c has carried out the split", func() bool { return c.status(2).Last != 0 })
	cl.agree(1, a.read(1).Count, a, c)
}
