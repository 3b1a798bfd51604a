package host_test

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

func TestAThousandShardsMoveUnderLoadWhileAnotherIsHeldJoint(t *testing.T) {
	withFaults(t, "abcde", nil, func(t *testing.T, c *faultCluster) {
		const shards, held = 1000, 1001
		c.create(1, held, testmachine.Memory, 0, "abc")
		a, all, target := c.Host("a"), shardRange(1, held), c.on("cde")
		c.must(a.Shard(held).Change(c.ctx, shard.Change{Voters: target, Hold: true}))
		// One writer's host is leaving every shard, and the other's is joining.
		stopA, stopE := c.keepWriting("a", 50*time.Millisecond, 16, all...), c.keepWriting("e", 50*time.Millisecond, 16, all...)
		// With instant syncs, the move would fit between two writes.
		for name := range c.disks {
			c.onFiles(name, memfs.OpSync, ".seg", func() error { time.Sleep(20 * time.Millisecond); return nil })
		}

		start := time.Now()
		var wg sync.WaitGroup
		for _, id := range all[:shards] {
			wg.Go(func() {
				if err := a.Shard(id).Change(c.ctx, shard.Change{Voters: target}); err != nil {
					t.Errorf("moving shard %d: %v", id, err)
				}
			})
		}
		wg.Wait()
		c.within(5*time.Second, "a and b hold only the joint shard", func() bool { return c.count("a", nil) == 1 && c.count("b", nil) == 1 })
		took, writes := time.Since(start), stopA()+stopE()
		t.Logf("the move took %v on the fake clock, and each shard %d writes", took, writes)
		if took > 15*time.Second || writes < 4 {
			t.Error("the move was held up, or had no load")
		}
		for name := range c.disks {
			c.disks[name].SetHook(nil)
		}
		for _, id := range all {
			got, err := c.Host("d").Shard(id).Read(c.ctx, nil)
			if c.must(err); testmachine.Parse(got).Count != writes {
				t.Fatalf("shard %d has run %d writes, want %d", id, testmachine.Parse(got).Count, writes)
			}
		}
		moved := func(s shard.Status) bool { return s.Membership.Phase == shard.Stable && len(s.Membership.Voters) == 3 }
		joint := func(s shard.Status) bool { return s.Membership.Phase == shard.Joint }
		if c.count("d", moved) != shards || c.count("d", joint) != 1 {
			t.Errorf("%d shards have moved, and %d are joint", c.count("d", moved), c.count("d", joint))
		}
		c.must(a.Shard(held).FinishChange(c.ctx))
		c.agree(held, 3)
	})
}

func TestASlowShardHoldsUpNoOther(t *testing.T) {
	withFaults(t, "abc", func(c *host.Config) { c.MemoryBytes = 1 << 20 }, func(t *testing.T, c *faultCluster) {
		const slow, quick = 3, 6
		c.create(1, quick, testmachine.Memory, 0, "abc")
		c.write("b", slow)
		released := make(chan struct{})
		defer close(released)
		for _, m := range c.machines {
			m.OnApply(func(id shard.ID) error {
				if id == slow {
					<-released
				}
				return nil
			})
		}
		var last *host.Pending
		for range 50 {
			for range 4 {
				last = c.Host("b").Shard(slow).Submit(c.ctx, make([]byte, 8<<10))
			}
			start := time.Now()
			if c.write("b", quick); time.Since(start) > 100*time.Millisecond {
				t.Fatalf("a write beside a stuck shard took %v on the fake clock", time.Since(start))
			}
			time.Sleep(50 * time.Millisecond)
		}
		if _, err := last.Wait(); !errors.Is(err, shard.ErrBusy) {
			t.Errorf("a write past the stuck shard's share got %v", err)
		}
	})
}

func TestLeadersAreEvenOverHostsAndAgainAfterOneReturns(t *testing.T) {
	withFaults(t, "abc", nil, func(_ *testing.T, c *faultCluster) {
		const shards = 300
		c.create(1, shards, testmachine.Memory, 0, "abc")
		even := func(names ...string) {
			c.within(5*time.Second, fmt.Sprint("leaders are even over ", names), func() bool {
				return !slices.ContainsFunc(names, func(name string) bool { return c.leaders(name) != shards/len(names) })
			})
		}
		// The survivors notice a death at different ticks, so the first to do so wins
		// some of the other's shards. It keeps them, as only a first choice is handed any.
		nearlyEven := func(one, other string) {
			c.within(5*time.Second, "the survivors share all shards", func() bool {
				return c.leaders(one)+c.leaders(other) == shards && min(c.leaders(one), c.leaders(other)) >= shards*2/5
			})
		}
		even("a", "b", "c")
		c.Crash("a")
		nearlyEven("b", "c")
		c.Restart("a")
		even("a", "b", "c")
		c.Partition("c")
		nearlyEven("a", "b")
		c.HealAll()
		even("a", "b", "c")
	})
}

func TestShardsAreCreatedAndRemovedInBulk(t *testing.T) {
	withFaults(t, "abc", nil, func(t *testing.T, c *faultCluster) {
		const shards, onDisk = 3000, 20
		var syncs atomic.Int32
		c.onFiles("b", memfs.OpSync, ".seg", func() error { syncs.Add(1); time.Sleep(time.Millisecond); return nil })
		create := func() {
			c.create(1, onDisk, testmachine.Disk, 0, "abc")
			c.create(onDisk+1, shards, testmachine.Memory, 0, "abc")
		}
		create()
		c.write("c", 1)
		if create(); c.count("b", nil) != shards || c.write("c", 1) != 2 {
			t.Fatalf("creating twice left %d replicas, or lost a write", c.count("b", nil))
		}
		c.Crash("c")
		c.must(c.Host("a").Remove(c.ctx, shardRange(1, shards-1)...))
		if c.count("b", nil) != 1 || syncs.Load() > 100 {
			t.Errorf("%d replicas are left, after %d syncs", c.count("b", nil), syncs.Load())
		}
		c.disks["b"].SetHook(nil)
		c.Restart("b")
		c.Restart("c")
		for name, disk := range c.disks {
			c.within(5*time.Second, name+" has deleted the shards and their data", func() bool {
				files, _ := disk.List(testmachine.Dir)
				return c.count(name, nil) == 1 && len(files) == 0
			})
		}
		if _, err := c.Host("c").Shard(1).Write(c.ctx, nil); !errors.Is(err, shard.ErrNotFound) {
			t.Errorf("a write to a removed shard got %v", err)
		}
		if err := c.Host("c").Create(c.ctx, host.Spec{ID: 1, Kind: testmachine.Disk}); err == nil {
			t.Error("a removed shard's ID was used again")
		}
		c.write("c", shards)
	})
}
