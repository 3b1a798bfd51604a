package host_test

import (
	"bytes"
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

func slowSnapshots(c *host.Config) {
	c.LogBytes, c.MemoryBytes, c.SnapshotBytesPerSecond = 64<<10, 4<<20, 512<<10
}

func TestF19ATransferThatOutlastsCollectionsNeedsNoSecond(t *testing.T) {
	onlyInMemory := func(c *host.Config) { slowSnapshots(c); c.CatchUpBytes = -1 }
	withFaults(t, "abc", onlyInMemory, func(t *testing.T, c *faultCluster) {
		c.create(2, 2, testmachine.Disk, 3<<20, "ab")
		stop := c.keepWriting("a", 20*time.Millisecond, 2<<10, 2)
		var collections atomic.Int32
		c.onFiles(c.Leader(2), memfs.OpRename, "manifest.tmp", func() error { collections.Add(1); return nil })
		c.must(c.Host("a").Shard(2).Change(c.ctx, shard.Change{Voters: c.on("abc")}))
		if installs := c.machines["c"].Restores.Load(); installs != 1 || collections.Load() < 3 {
			t.Errorf("%d installs, during %d collections of the leader's log", installs, collections.Load())
		}
		stop()
		c.agree(2, 3)
	})
}

func TestF19ADeadReceiverReleasesItsTransfer(t *testing.T) {
	withFaults(t, "abc", slowSnapshots, func(t *testing.T, c *faultCluster) {
		c.create(2, 2, testmachine.Disk, 16<<20, "a")
		stop := c.keepWriting("a", 20*time.Millisecond, 2<<10, 2)
		defer stop()
		c.must(c.Host("a").Shard(2).StartChange(c.ctx, shard.Change{Voters: c.on("ac")}))
		c.within(10*time.Second, "the transfer is under way", func() bool { return c.disks["c"].Used() > 1<<20 })
		c.Partition("c")
		c.within(2*time.Second, "the leader has let go of its view", func() bool { return c.machines["a"].Views.Load() == 0 })
		c.within(2*time.Minute, "the receiver has deleted its part", func() bool { return c.disks["c"].Used() < 1<<20 })
	})
}

func TestF20SnapshotsStreamWithinHostWideLimits(t *testing.T) {
	const shards, concurrency, large, inFlight = 200, 2, 32 << 20, 8 << 20
	tune := func(c *host.Config) { c.MemoryBytes, c.SnapshotConcurrency = 1<<20, concurrency }
	withFaults(t, "ab", tune, func(t *testing.T, c *faultCluster) {
		c.create(1, 1, testmachine.Memory, large, "a")
		c.create(2, shards, testmachine.Memory, 66<<10, "a")
		sender, disk := c.machines["a"], c.disks["b"]
		var writes, writing atomic.Int64
		c.onFiles("b", memfs.OpWrite, ".snap", func() error {
			defer writing.Add(-1)
			streams := writing.Add(1)
			time.Sleep(5 * time.Millisecond)
			if writes.Add(1)%8 != 0 {
				return nil
			}
			// What the sender has produced and the receiver has not stored is in memory.
			held, views := sender.Written.Load()-disk.Used(), sender.Views.Load()
			if held > inFlight || streams > concurrency || views > int64(2*concurrency*runtime.GOMAXPROCS(0)) {
				t.Errorf("%d bytes are in flight, in %d streams from %d views", held, streams, views)
				disk.SetHook(nil)
			}
			return nil
		})
		for _, id := range shardRange(1, shards) {
			c.must(c.Host("a").Shard(id).StartChange(c.ctx, shard.Change{Voters: c.on("a"), Learners: c.on("b")}))
		}
		c.within(time.Minute, "b has every shard", func() bool { return c.count("b", func(s shard.Status) bool { return s.Applied > 0 }) == shards })
		if installs := c.machines["b"].Restores.Load(); installs != shards || disk.Used() < large {
			t.Errorf("%d installs left %d bytes", installs, disk.Used())
		}
	})
}

// A garbler flips one bit far into each of the first few bulk connections.
type garbler struct {
	transport.Transport
	left *atomic.Int32
}

func (g garbler) Dial(ctx context.Context, addr string, lane transport.Lane) (transport.Conn, error) {
	conn, err := g.Transport.Dial(ctx, addr, lane)
	if err != nil || lane != transport.Bulk {
		return conn, err
	}
	return &garbledConn{Conn: conn, left: g.left, until: 300_000}, nil
}

type garbledConn struct {
	transport.Conn
	left  *atomic.Int32
	until int
}

func (g *garbledConn) Write(p []byte) (int, error) {
	if g.until >= 0 && g.until < len(p) && g.left.Add(-1) >= 0 {
		p = bytes.Clone(p)
		p[g.until] ^= 1
	}
	g.until -= len(p)
	return g.Conn.Write(p)
}

func TestACorruptedChunkIsNeverInstalled(t *testing.T) {
	var left atomic.Int32
	left.Store(3)
	tune := func(c *host.Config) { c.Transport = garbler{c.Transport, &left} }
	withFaults(t, "ab", tune, func(t *testing.T, c *faultCluster) {
		c.create(1, 1, testmachine.Disk, 2<<20, "a")
		c.write("a", 1)
		c.must(c.Host("a").Shard(1).Change(c.ctx, shard.Change{Voters: c.on("ab")}))
		if m := c.machines["b"]; left.Load() > 0 || m.Garbled.Load() > 0 || m.Restores.Load() != 1 {
			t.Errorf("with %d bits still to flip, %d of %d installs were garbled", left.Load(), m.Garbled.Load(), m.Restores.Load())
		}
		c.agree(1, 2)
	})
}

func TestASnapshotWithNoRoomIsTriedAgain(t *testing.T) {
	withFaults(t, "ab", nil, func(t *testing.T, c *faultCluster) {
		c.create(1, 1, testmachine.Disk, 1<<20, "a")
		var refused atomic.Int32
		c.onFiles("b", memfs.OpSync, ".snap", func() error {
			if refused.Add(1) <= 3 {
				return syscall.ENOSPC
			}
			return nil
		})
		c.must(c.Host("a").Shard(1).Change(c.ctx, shard.Change{Voters: c.on("ab")}))
		c.agree(1, 2)
		c.within(time.Second, "no snapshot file is left", func() bool { return refused.Load() > 3 && c.disks["b"].Used() < 1<<20 })
	})
}

func TestASlowReceiverDelaysNoOtherPeersSnapshots(t *testing.T) {
	const shards = 40
	withFaults(t, "abc", nil, func(t *testing.T, c *faultCluster) {
		c.create(1, shards, testmachine.Disk, 128<<10, "a")
		hurry := make(chan struct{})
		release := sync.OnceFunc(func() { close(hurry) })
		defer release()
		var stalled atomic.Int32
		c.onFiles("b", memfs.OpWrite, ".snap", func() error { stalled.Add(1); <-hurry; return nil })
		for _, id := range shardRange(2, shards) {
			c.must(c.Host("a").Shard(id).StartChange(c.ctx, shard.Change{Voters: c.on("a"), Learners: c.on("b")}))
		}
		c.within(10*time.Second, "transfers to b are stuck", func() bool { return stalled.Load() > 1 })
		holds := func(name string, n int) func() bool {
			return func() bool { return c.count(name, func(s shard.Status) bool { return s.Applied > 0 }) == n }
		}
		c.must(c.Host("a").Shard(1).StartChange(c.ctx, shard.Change{Voters: c.on("a"), Learners: c.on("c")}))
		c.within(10*time.Second, "c has its shard", holds("c", 1))
		release()
		c.within(10*time.Second, "b has its shards", holds("b", shards-1))
	})
}
