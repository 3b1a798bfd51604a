package host

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/shard"
)

// Activity is how busy and how slow one of this host's replicas has lately been.
type Activity struct {
	// Shard is the replica's shard.
	Shard shard.ID
	// Rate is the reads and writes that it serves in a second.
	Rate float64
	// Queue, Quorum and Apply are moving averages of a request's wait for its
	// worker, for a majority and for the state machine. They add up to its time
	// at the replica. Sync is the part of Quorum spent waiting for this host's disk.
	Queue, Sync, Quorum, Apply time.Duration
}

// Activity lists the replicas that have served a request within about 60 election
// timeouts, slowest first. The table is bounded: past 16,384 shards for every two
// cores, it keeps the slowest and the busiest. It needs no provider.
func (h *Host) Activity(ctx context.Context) ([]Activity, error) {
	var table []telemetry.Activity
	err := h.await(ctx, func(done func(error)) {
		h.engine.Activity(func(all []telemetry.Activity) {
			table = all
			done(nil)
		})
	})
	if err != nil {
		return nil, err
	}
	slices.SortFunc(table, func(a, b telemetry.Activity) int {
		return cmp.Or(cmp.Compare(b.Latency(), a.Latency()), cmp.Compare(a.Shard, b.Shard))
	})
	list := make([]Activity, len(table))
	for i, a := range table {
		list[i] = Activity(a)
	}
	return list, nil
}

// Span makes the requests under the returned context one trace, with a branch
// for each, or leaves them all untraced. It is sampled as a request to shard zero
// would be. Call end with the outcome, whose text is not recorded.
func (h *Host) Span(ctx context.Context, name string) (_ context.Context, end func(error)) {
	return h.engine.Recorder().Group(ctx, name)
}

func (h *Host) nameOf(id shard.HostID) string {
	if id == h.mesh.ID() {
		return h.config.Name
	}
	for _, m := range h.mesh.Members() {
		if m.ID == id {
			return m.Name
		}
	}
	return ""
}

// reading counts the replicas only when metrics are collected, which costs the
// requests nothing. It leaves out what a frozen disk or a stuck worker holds up.
func (h *Host) reading(ctx context.Context) telemetry.Reading {
	reading := h.engine.Reading()
	reading.Level, reading.Hosts = h.Level(), h.versions()
	if c := h.sources.census.read(ctx, h.census); c != nil {
		reading.Replicas = map[string]int64{
			"all": c.All, "leading": c.Leading, "asleep": c.Asleep, "unloaded": c.Unloaded, "catch_up": c.CatchUp, "joint": c.Joint,
			"leaderless": c.Leaderless, "failed": c.Failed, "stuck": c.Stuck,
		}
	}
	if disk := h.sources.disk.read(ctx, h.diskSpace); disk != nil {
		reading.DiskFree, reading.DiskBytes = disk.free, disk.size
	}
	return reading
}

// census returns nil if the host has stopped.
func (h *Host) census() *engine.Census {
	c := new(engine.Census)
	err := h.await(context.Background(), func(done func(error)) {
		h.engine.Census(func(counts engine.Census) { *c = counts; done(nil) })
	})
	if err != nil {
		return nil
	}
	return c
}

type diskSpace struct{ free, size int64 }

// diskSpace returns nil if the file system cannot tell.
func (h *Host) diskSpace() *diskSpace {
	free, size, err := vfs.Space(h.config.Dir)
	if err != nil {
		return nil
	}
	return &diskSpace{free, size}
}

// metricSources are the sources of a host's metrics that can block.
type metricSources struct {
	census source[engine.Census]
	disk   source[diskSpace]
}

// A source is waited for in ticks, so that a pause of the whole process counts as only one.
const sourceTick, sourceTicks = 100 * time.Millisecond, 20

// A source keeps a call that blocks from holding up a collection of metrics.
type source[T any] struct {
	// overdue counts the calls that were given up on and have yet to return.
	overdue atomic.Int32
}

// read returns nil if get does not return in time, and at once while an earlier call is overdue.
func (s *source[T]) read(ctx context.Context, get func() *T) *T {
	if s.overdue.Load() > 0 {
		return nil
	}
	result := make(chan *T, 1)
	go func() { result <- get() }()
	ticker := time.NewTicker(sourceTick)
	defer ticker.Stop()
	for ticks := 0; ticks < sourceTicks && ctx.Err() == nil; ticks++ {
		select {
		case value := <-result:
			return value
		case <-ticker.C:
		}
	}
	s.overdue.Add(1)
	go func() { <-result; s.overdue.Add(-1) }()
	return nil
}
