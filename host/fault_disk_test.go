package host_test

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

func TestF23TheFirstFailedSyncStopsEveryShard(t *testing.T) {
	withFaults(t, "a", nil, func(t *testing.T, c *faultCluster) {
		const shards = 5
		c.create(1, shards, testmachine.Disk, 0, "a")
		for _, id := range shardRange(1, shards) {
			c.write("a", id)
		}
		var failed atomic.Bool
		c.onFiles("a", memfs.OpSync, ".seg", func() error { return map[bool]error{false: syscall.EIO}[failed.Swap(true)] })
		h := c.Host("a")
		for _, id := range shardRange(1, shards) {
			if _, err := h.Shard(id).Write(c.ctx, nil); !errors.Is(err, shard.ErrClosed) || !errors.Is(err, syscall.EIO) {
				t.Errorf("a write to shard %d got %v", id, err)
			}
		}
		if <-h.Done(); !errors.Is(h.Err(), syscall.EIO) {
			t.Errorf("the host stopped with %v", h.Err())
		}
		c.Crash("a")
		c.Restart("a")
		for _, id := range shardRange(1, shards) {
			if got := c.write("a", id); got != 2 {
				t.Errorf("shard %d is at write %d, want 2", id, got)
			}
		}
	})
}

func TestAFullDiskStopsTheHostAndLosesNothing(t *testing.T) {
	withFaults(t, "a", nil, func(t *testing.T, c *faultCluster) {
		c.create(1, 1, testmachine.Memory, 0, "a")
		c.disks["a"].SetCapacity(1 << 20)
		var acknowledged uint64
		for ; ; acknowledged++ {
			if _, err := c.Host("a").Shard(1).Write(c.ctx, make([]byte, 30<<10)); errors.Is(err, syscall.ENOSPC) {
				break
			} else if err != nil || acknowledged > 100 {
				t.Fatalf("write %d got %v", acknowledged, err)
			}
		}
		c.Crash("a")
		c.disks["a"].SetCapacity(0)
		c.Restart("a")
		if got := c.write("a", 1); got != acknowledged+1 || acknowledged < 10 {
			t.Errorf("%d writes were acknowledged, and the next is number %d", acknowledged, got)
		}
	})
}

func TestF32ALongStallMovesLeadersAndABriefOneDoesNot(t *testing.T) {
	withFaults(t, "abc", nil, func(t *testing.T, c *faultCluster) {
		const busy, shards = 3, 12
		c.create(1, shards, testmachine.Memory, 0, "abc")
		stop := c.keepWriting("b", 10*time.Millisecond, 8, busy)
		stall := func(names ...string) (release func()) {
			released := make(chan struct{})
			for _, name := range names {
				c.onFiles(name, memfs.OpSync, ".seg", func() error { <-released; return nil })
			}
			release = sync.OnceFunc(func() { close(released) })
			t.Cleanup(release)
			return release
		}
		elected := func() int { return c.count("b", func(s shard.Status) bool { return s.Term > 2 }) }
		c.within(5*time.Second, "each host leads its share", func() bool {
			return c.leaders("a") == shards/3 && c.leaders("b") == shards/3 && c.leaders("c") == shards/3 && c.Leader(busy) == "a"
		})

		before, release := elected(), stall("b", "c")
		time.Sleep(2 * time.Second)
		release()
		if time.Sleep(5 * time.Second); elected() != before {
			t.Errorf("a stall of two seconds caused %d elections", elected()-before)
		}

		// Three election timeouts to fall silent, one to be missed, and one to elect.
		release = stall("a")
		c.within(5*time.Second, "b and c lead every shard", func() bool { return c.leaders("b")+c.leaders("c") == shards })
		writes := stop()
		if got := c.write("c", busy); got != writes+1 {
			t.Errorf("after %d writes the next is number %d", writes, got)
		}
		release()
		c.within(10*time.Second, "a leads its share again", func() bool { return c.leaders("a") == shards/3 })
		c.agree(busy, 3)
	})
}
