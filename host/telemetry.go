package host

import (
	"cmp"
	"context"
	"slices"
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
// requests nothing.
func (h *Host) reading(ctx context.Context) (telemetry.Reading, error) {
	var c engine.Census
	err := h.await(ctx, func(done func(error)) {
		h.engine.Census(func(counts engine.Census) { c = counts; done(nil) })
	})
	if err != nil {
		return telemetry.Reading{}, err
	}
	reading := h.engine.Reading()
	reading.Level, reading.Hosts = h.Level(), h.versions()
	if free, size, err := vfs.Space(h.config.Dir); err == nil {
		reading.DiskFree, reading.DiskBytes = free, size
	}
	reading.Replicas = map[string]int64{
		"all": c.All, "leading": c.Leading, "asleep": c.Asleep, "unloaded": c.Unloaded, "catch_up": c.CatchUp, "joint": c.Joint,
		"leaderless": c.Leaderless, "failed": c.Failed, "stuck": c.Stuck,
	}
	return reading, nil
}
