package controller

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/internal/base/level"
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
	// full is set while this host has under half of its reserve, from level 2.
	full  bool
	state atomic.Pointer[diskState] // It is nil when no host is low.
}

type diskState struct {
	low, down []shard.HostID
	full      bool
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
	var next diskState
	if len(w.heard) > 0 {
		next.low, next.full = slices.Sorted(maps.Keys(w.heard)), w.full
		for _, m := range w.Host.Members() {
			if !m.Live {
				next.down = append(next.down, m.ID)
			}
		}
	}
	last := cmp.Or(w.state.Load(), new(diskState))
	if len(next.low) == 0 {
		w.state.Store(nil)
	} else {
		w.state.Store(&next)
	}
	if !slices.Equal(next.low, last.low) || next.full != last.full {
		w.Host.SetLowOnDisk(next.low, next.full)
	}
}

// Low reports whether any of the hosts is low on disk.
func (w *Disks) Low(hosts ...shard.HostID) bool {
	s := w.state.Load()
	return s != nil && slices.ContainsFunc(hosts, func(id shard.HostID) bool { return slices.Contains(s.low, id) })
}

// HaveRoom reports whether a shard with these voters may grow. At level 1 a host that is
// low may be one that cannot stop taking entries, so all need room.
func (w *Disks) HaveRoom(voters []shard.HostID) bool {
	s := w.state.Load()
	if s == nil || !w.Low(voters...) {
		return true
	}
	roomy := shard.Side{Voters: len(voters)}
	for _, id := range voters {
		if !slices.Contains(s.low, id) && !slices.Contains(s.down, id) {
			roomy.Reachable++
		}
	}
	return roomy.HasMajority() && w.Host.Level() > level.First
}

func (w *Disks) check(ctx context.Context) {
	wasLow := w.Low(w.Host.ID())
	free, size, err := vfs.Space(w.Dir)
	reserve := cmp.Or(w.MinFreeBytes, min(size/10, defaultMinFreeBytes))
	// A state is left only with an eighth more room, so that a disk at the limit does not flap.
	under := func(limit int64, was bool) bool {
		if was {
			limit += limit / 8
		}
		return err == nil && free < limit
	}
	w.mu.Lock()
	wasFull := w.full
	w.full = reserve > 0 && w.Host.Level() > level.First && under(reserve/2, wasFull)
	full := w.full
	w.mu.Unlock()
	if under(reserve, wasLow) {
		if !wasLow {
			w.Log.Warn("Low on disk: taking no replicas, and handing leaderships over", "free", free, "reserve", reserve)
		}
		if full && !wasFull {
			w.Log.Warn("Very low on disk: falling behind in each shard that has a quorum without this host", "free", free, "reserve", reserve)
		}
		w.note(w.Host.ID())
		peers.CallAll(ctx, w.Host, callLowDisk, w.Tick, func([]byte) {})
	}
	w.expire(warningTicks * w.Tick)
	if wasLow && !w.Low(w.Host.ID()) {
		w.Log.Info("No longer low on disk", "free", free)
	}
}

func (w *Disks) serveWarning(_ context.Context, from shard.HostID, _ []byte) ([]byte, error) {
	w.note(from)
	return nil, nil
}
