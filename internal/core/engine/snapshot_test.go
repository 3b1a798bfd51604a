package engine_test

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
)

func TestF18APowerCutDuringAnInstallLeavesTheReplicaWhollyOldOrNew(t *testing.T) {
	eachFlavour(t, func(t *testing.T, f flavour) {
		outcomes := map[bool]int{}
		for install, installCut := 1, true; installCut; install++ {
			for recovery, recoveryCut := 1, true; recoveryCut; recovery++ {
				var isNew bool
				installCut, recoveryCut, isNew = cutInstall(t, f, install, recovery)
				outcomes[isNew]++
			}
		}
		if outcomes[false] == 0 || outcomes[true] == 0 {
			t.Errorf("%d runs came back old and %d new", outcomes[false], outcomes[true])
		}
	})
}

// cutInstall cuts the power at one step of an install and at one of the recovery.
// It reports whether each had so many steps.
func cutInstall(t *testing.T, f flavour, install, recovery int) (installCut, recoveryCut, isNew bool) {
	cl := newCluster(t, 2, func(c *engine.Config) { c.Workers, c.LogBytes = 1, 64<<10 })
	cl.random = rand.New(rand.NewPCG(uint64(install), uint64(recovery)))
	a, b := cl.hosts[0], cl.hosts[1]
	cl.create(f, 1, 1, a)
	// The learner's first install leaves an image for the second to replace.
	a.change(1, []*host{a}, b)
	cl.awaitSleep()
	old := []testmachine.State{{}, a.write(1)}
	cl.awaitSleep()
	cl.sever(b)
	a.write(1)
	latest := a.write(1)
	a.replica(1).FreeMemory()

	wasCut := b.cutPowerAt(install)
	cl.heal()
	cl.awaitSleep()
	installCut = wasCut()
	b.crash()
	cl.sever(b)
	wasCut = b.cutPowerAt(recovery)
	if err := b.open(); !wasCut() {
		cl.must(err)
		cl.tick(2)
	}
	recoveryCut = wasCut()
	b.restart()

	if got := b.holds(1); got == latest {
		isNew = true
	} else if !slices.Contains(old, got) || !installCut {
		t.Fatalf("cut at %d and %d: the replica holds %v, want one of %v or %v", install, recovery, got, old, latest)
	}
	cl.heal()
	cl.agree(1, 3, a, b)
	cl.sameChecksums(1, a, b)
	if files, _ := b.fs.List("data/" + engine.ImageDir); len(files) > 1 {
		t.Fatalf("cut at %d and %d: the host keeps %v", install, recovery, files)
	}
	return installCut, recoveryCut, isNew
}

func TestF21AnIdleLeaderRepairsAFollowerAndOnlyThenSleeps(t *testing.T) {
	cl := newCluster(t, 3, smallMemory)
	a, b, c := cl.abc()
	cl.create(onDisk, 1, 1, a, b, c)
	c.crash()
	writes := a.outrun(1) + a.outrun(1)
	a.write(1)
	writes++
	cl.awaitSleep()
	if kept := a.Usage().Retained; kept == 0 || kept > a.config.MemoryBytes/4 {
		t.Errorf("the leader keeps %d bytes for a dead follower", kept)
	}
	a.replica(1).FreeMemory()

	cl.lose = isSnapshot
	c.start()
	for range 3 * timeout {
		if cl.tick(1); a.status(1).Asleep {
			t.Fatalf("the leader sleeps while a live follower lags:\n%s", cl.describe(1))
		}
	}
	cl.heal()
	cl.awaitSleep()
	if got := c.holds(1); got.Count != writes || c.saw(replica.SnapshotInstalled) != 1 {
		t.Errorf("after %d installs the follower holds %d of %d writes", c.saw(replica.SnapshotInstalled), got.Count, writes)
	}
}

func TestASnapshotOfALaterFeatureLevelStopsItsReplica(t *testing.T) {
	cl := newCluster(t, 2)
	a, b := cl.hosts[0], cl.hosts[1]
	cl.create(plain, 1, 1, a)
	a.write(1)
	cl.lose = func(m *codec.Message) bool {
		if isSnapshot(m) {
			m.Snapshot.Meta.Config.Level = raft.FeatureLevel + 1
		}
		return false
	}
	a.change(1, []*host{a}, b)
	cl.tick(timeout)
	for _, when := range []string{"on arrival", "after a restart"} {
		if failure := b.status(1).Failure; !strings.Contains(failure, "upgrade this host") || b.machines.Restores.Load() > 0 {
			t.Errorf("%s: %d restores, and the failure is %q", when, b.machines.Restores.Load(), failure)
		}
		b.restart()
		cl.tick(1)
	}
}
