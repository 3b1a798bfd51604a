package engine_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

func TestF24AnAcknowledgedWriteSurvivesAPowerCutEverywhere(t *testing.T) {
	for _, voters := range []int{1, 3} {
		// A segment holds two of these writes, so that many come just after a rotation.
		cl := newCluster(t, voters, func(c *engine.Config) { c.LogBytes = 64 << 10 })
		cl.create(onDisk, 1, 1, cl.hosts...)
		for writes := range uint64(40) {
			leader := cl.hosts[slices.IndexFunc(cl.hosts, func(h *host) bool { return h.leads(1) })]
			// One sync short of a majority that includes the leader's.
			slow := append(slices.DeleteFunc(slices.Clone(cl.hosts), func(h *host) bool { return h == leader })[:voters/2], leader)
			for _, h := range slow {
				h.stalled["log"] = true
			}
			call := leader.startWrite(1, 3000)
			if cl.tick(2); call.Done() || leader.status(1).Commit == leader.status(1).Last {
				t.Fatalf("with %d voters, a write committed before a majority had synced it", voters)
			}
			for clear(leader.stalled); !call.Done(); {
				if !cl.round() {
					t.Fatal("the write is not acknowledged")
				}
			}
			for _, h := range cl.hosts {
				h.restart()
			}
			cl.result(call)
			cl.agree(1, writes+1, cl.hosts...)
		}
	}
}

func TestF25IdleShardsDoNotPinTheLog(t *testing.T) {
	const idle, busy, broken = 1000, 1001, 7
	for name, withFailure := range map[string]bool{"all well": false, "one replica has failed": true} {
		t.Run(name, func(t *testing.T) {
			cl := newCluster(t, 3)
			a, b, c := cl.abc()
			cl.create(onDisk, 1, 20, a, b, c)
			cl.create(plain, 21, busy, a, b, c)
			if withFailure {
				b.machines.OnApply(func(id shard.ID) error { return map[shard.ID]error{broken: errors.New("broken")}[id] })
			}
			for id := range shard.ID(idle) {
				a.startWrite(id+1, 8)
			}
			cl.tick(timeout)
			cl.lose = func(m *codec.Message) bool {
				if m.Shard != busy && (m.Shard != broken || !withFailure) {
					t.Fatalf("an idle shard sent %+v", m)
				}
				return false
			}

			// The busy shard fills 200 segments. What a host stores bounds what it replays.
			const writes, size, bound = 400, 16 << 10, 1500 << 10
			for i := range writes {
				cl.result(a.startWrite(busy, size))
				cl.tick(1)
				for _, h := range cl.hosts {
					if used := h.fs.Used(); used > bound {
						t.Fatalf("after %d bytes of writes, host %v stores %d", i*size, h, used)
					}
				}
			}
			if (b.status(broken).Failure != "") != withFailure {
				t.Errorf("the replica's failure is %q", b.status(broken).Failure)
			}

			cl.heal()
			b.machines.OnApply(func(shard.ID) error { return nil })
			for _, h := range cl.hosts {
				h.restart()
			}
			cl.awaitSleep()
			for _, id := range []shard.ID{1, broken, 500, idle} {
				cl.agree(id, 1, a, b, c)
			}
			cl.agree(busy, writes, a, b, c)
		})
	}
}

func TestF26ACrashAtAnyStepOfACollectionLosesNothing(t *testing.T) {
	eachFlavour(t, func(t *testing.T, f flavour) {
		for step := 1; cutCollection(t, f, step); step++ {
		}
	})
}

// cutCollection reports whether the collection had so many steps.
func cutCollection(t *testing.T, f flavour, step int) bool {
	const reborn, left, removed, filler = 1, 2, 3, 4
	cl := newCluster(t, 2, func(c *engine.Config) { c.LogBytes = 64 << 10 })
	cl.random = rand.New(rand.NewPCG(uint64(step), 0))
	cl.leaveLeadersBe()
	a, b := cl.hosts[0], cl.hosts[1]
	cl.create(f, reborn, removed, a, b)
	cl.create(plain, filler, filler, b)
	a.write(reborn)
	a.change(reborn, []*host{a})
	a.change(reborn, []*host{a}, b)
	a.write(reborn)
	a.change(left, []*host{a})
	b.Remove([]shard.ID{removed}, cl.must)
	cl.tick(timeout)
	cl.sever(b)
	for b.Usage().Log < b.config.LogBytes {
		cl.result(b.startWrite(filler, 4<<10))
	}
	logical := func() string {
		n := b.replica(reborn)
		return fmt.Sprint(n.Raft().Self, n.Raft().Term, n.Raft().Vote, n.Log().Last(), *n.Log().Config())
	}
	want, filled := logical(), b.holds(filler)

	wasCut := b.cutPowerAt(step)
	if cl.tick(3); !wasCut() && b.Usage().Log > b.config.LogBytes/2 {
		t.Fatalf("the log was not collected: it holds %d bytes", b.Usage().Log)
	}
	b.restart()
	if got := logical(); got != want || b.read(filler) != filled {
		t.Fatalf("cut at %d: replay gives %s and %v, want %s and %v", step, got, b.read(filler), want, filled)
	}
	var refusal error
	b.Create([]codec.NewShard{{ID: left, Kind: f.kind, Voters: hostIDs(a, b)}, {ID: removed, Kind: f.kind, Voters: hostIDs(a, b)}}, func(err error) { refusal = err })
	if cl.settle(); refusal == nil || b.replica(left) != nil || b.replica(removed) != nil {
		t.Fatalf("cut at %d: a tombstone was lost", step)
	}
	cl.heal()
	cl.agree(reborn, 2, a, b)
	return wasCut()
}

func TestASalvageNeverStoresAnEntryThatWasOverwrittenMeanwhile(t *testing.T) {
	const stuck, filler = 1, 2
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.leaveLeadersBe()
	cl.create(flavour{testmachine.Memory, 5000}, stuck, stuck, a, b, c)
	cl.create(plain, filler, filler, a)
	a.write(stuck)
	cl.awaitSleep()

	// Only a holds this write's entry, and it can save no image.
	cl.sever(a)
	ctx, cancel := context.WithCancel(t.Context())
	a.Submit(ctx, new(engine.Call), stuck, codec.OpWrite, []byte("never committed"), nil)
	cl.settle()
	cancel()
	scanned := false
	a.fs.SetHook(func(op memfs.Op) error {
		if op.Kind == memfs.OpCreate && strings.HasSuffix(op.Name, ".snap") {
			return syscall.EIO
		}
		if op.Kind == memfs.OpRead && strings.HasSuffix(op.Name, ".seg") && !scanned {
			// While the log is read back, the entry is overwritten and leaves memory.
			scanned = true
			cl.heal()
			cl.awaitSleep()
		}
		return nil
	})
	for a.Usage().Log < a.config.LogBytes {
		cl.result(a.startWrite(filler, 16<<10))
	}
	cl.within(40*timeout, "a has read its log back", func() bool { return scanned })
	cl.within(40*timeout, "a has collected its log", func() bool { return a.Usage().Log < a.config.LogBytes/2 })

	a.restart()
	cl.awaitSleep()
	if got, want := a.holds(stuck), b.read(stuck); got != want {
		t.Errorf("after a restart a holds %v, and the shard %v", got, want)
	}
}

func TestAReplicaThatFailsAsItInstallsDoesNotPinTheLog(t *testing.T) {
	const broken, filler = 1, 2
	cl := newCluster(t, 3, smallMemory)
	a, b, c := cl.abc()
	cl.create(flavour{testmachine.Memory, 5000}, broken, broken, a, b, c)
	cl.create(plain, filler, filler, b)
	b.machines.OnApply(func(id shard.ID) error { return map[shard.ID]error{broken: errors.New("broken")}[id] })
	b.stalled["apply"] = true
	a.write(broken)
	cl.awaitSleep()
	cl.sever(b)
	writes := 1 + a.outrun(broken)
	a.stalled["send"] = true
	cl.heal()
	cl.within(timeout, "a copies to b", func() bool {
		return slices.ContainsFunc(a.status(broken).Members, func(p shard.Progress) bool { return p.Copying })
	})

	// The snapshot and then the failure reach b's worker in one turn.
	b.stalled["worker"], a.stalled["send"] = true, false
	cl.settle()
	b.stalled["apply"] = false
	cl.settle()
	clear(b.stalled)
	if cl.settle(); b.status(broken).Failure == "" || b.status(broken).Last != a.status(broken).Last {
		t.Fatalf("b should have taken the snapshot and failed:\n%s", cl.describe(broken))
	}
	b.collect(filler)
	b.machines.OnApply(func(shard.ID) error { return nil })
	b.restart()
	cl.agree(broken, writes, a, b, c)
}

func TestBudgetsOfAnySizeWork(t *testing.T) {
	cl := newCluster(t, 1, func(c *engine.Config) { c.LogBytes, c.MemoryBytes = 1<<40, 1<<40 })
	cl.create(plain, 1, 1, cl.hosts...)
	cl.hosts[0].write(1)
}
