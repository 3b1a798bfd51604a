package cluster

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/shard"
)

// A host that is low on disk says so to every peer at each tick. That needs no
// quorum, and costs nothing while there is room. The warning lapses when it is no
// longer repeated, so a host that has died does not keep its shards from growing.

const (
	callLowDisk = "cluster.lowdisk"
	// warningTicks is how long a warning holds.
	warningTicks = 6
	// The default reserve is a tenth of the disk, up to this.
	defaultMinFreeBytes = 1 << 30
)

// diskWarnings has the time at which each host last said that it is low on disk.
type diskWarnings struct {
	mu    sync.Mutex
	heard map[shard.HostID]time.Time
	low   atomic.Pointer[[]shard.HostID] // nil when there is none
}

func (w *diskWarnings) note(id shard.HostID) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.heard[id] = time.Now()
	w.publish()
}

func (w *diskWarnings) expire(age time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.heard, func(_ shard.HostID, at time.Time) bool { return time.Since(at) > age })
	w.publish()
}

func (w *diskWarnings) publish() {
	if len(w.heard) == 0 {
		w.low.Store(nil)
		return
	}
	w.low.Store(new(slices.Collect(maps.Keys(w.heard))))
}

// LowOnDisk reports whether any of the hosts has less free space than its
// [Config.MinFreeBytes]. Give it a range's Hosts before a write that would make
// the shard grow. While no host is low, it costs an atomic load.
func (c *Cluster) LowOnDisk(hosts ...shard.HostID) bool {
	low := c.warnings.low.Load()
	return low != nil && slices.ContainsFunc(hosts, func(id shard.HostID) bool { return slices.Contains(*low, id) })
}

func (c *Cluster) checkDisk(ctx context.Context) {
	was := c.LowOnDisk(c.host.ID())
	free, size, err := vfs.Space(c.dir)
	reserve := c.minFreeBytes
	if reserve == 0 {
		reserve = min(size/10, defaultMinFreeBytes)
	}
	if was {
		reserve += reserve / 8 // so that a disk at the limit does not flap
	}
	if err == nil && free < reserve {
		if !was {
			c.log.Warn("Low on disk: taking no replicas, and refusing growth", "free", free, "reserve", reserve)
		}
		c.warnings.note(c.host.ID())
		c.tellAll(ctx, callLowDisk, c.tick)
	}
	c.warnings.expire(warningTicks * c.tick)
	if was && !c.LowOnDisk(c.host.ID()) {
		c.log.Info("No longer low on disk", "free", free)
	}
}

func (c *Cluster) serveLowDisk(_ context.Context, from shard.HostID, _ []byte) ([]byte, error) {
	c.warnings.note(from)
	return nil, nil
}
