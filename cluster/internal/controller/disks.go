package controller

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/peers"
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

// Disks has the time at which each host last said that it is low on disk.
type Disks struct {
	*Config
	mu    sync.Mutex
	heard map[shard.HostID]time.Time
	low   atomic.Pointer[[]shard.HostID] // It is nil when no host is low.
}

func (w *Disks) note(id shard.HostID) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.heard[id] = time.Now()
	w.publish()
}

func (w *Disks) expire(age time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.DeleteFunc(w.heard, func(_ shard.HostID, at time.Time) bool { return time.Since(at) > age })
	w.publish()
}

func (w *Disks) publish() {
	if len(w.heard) == 0 {
		w.low.Store(nil)
		return
	}
	w.low.Store(new(slices.Collect(maps.Keys(w.heard))))
}

// Low reports whether any of the hosts is low on disk.
func (w *Disks) Low(hosts ...shard.HostID) bool {
	low := w.low.Load()
	return low != nil && slices.ContainsFunc(hosts, func(id shard.HostID) bool { return slices.Contains(*low, id) })
}

func (w *Disks) check(ctx context.Context) {
	was := w.Low(w.Host.ID())
	free, size, err := vfs.Space(w.Dir)
	reserve := w.MinFreeBytes
	if reserve == 0 {
		reserve = min(size/10, defaultMinFreeBytes)
	}
	if was {
		reserve += reserve / 8 // so that a disk at the limit does not flap
	}
	if err == nil && free < reserve {
		if !was {
			w.Log.Warn("Low on disk: taking no replicas, and refusing growth", "free", free, "reserve", reserve)
		}
		w.note(w.Host.ID())
		peers.CallAll(ctx, w.Host, callLowDisk, w.Tick, func([]byte) {})
	}
	w.expire(warningTicks * w.Tick)
	if was && !w.Low(w.Host.ID()) {
		w.Log.Info("No longer low on disk", "free", free)
	}
}

func (w *Disks) serveWarning(_ context.Context, from shard.HostID, _ []byte) ([]byte, error) {
	w.note(from)
	return nil, nil
}
