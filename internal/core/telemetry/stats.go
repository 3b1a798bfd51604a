package telemetry

import (
	"cmp"
	"slices"
	"time"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/shard"
)

const (
	// windowTicks is how often rates are worked out, and how often a request of
	// each active shard is timed at the least.
	windowTicks = 20
	// idleWindows is how long a ShardStats outlives its shard's last request.
	idleWindows = 30
	// maxStats bounds a worker's table. When it is full, the shards that are
	// neither among the slowest nor among the busiest make room.
	maxStats = 1 << 14
)

// Activity is how busy and how slow a replica has lately been.
type Activity struct {
	Shard shard.ID
	// Rate is in requests a second.
	Rate float64
	// The stages are moving averages. Sync runs beside Quorum.
	Queue, Sync, Quorum, Apply time.Duration
}

// Latency is the time from a request's arrival at the replica to its reply.
func (a Activity) Latency() time.Duration { return a.Queue + a.Quorum + a.Apply }

// A ShardStats is what is kept of a replica while it serves requests.
type ShardStats struct {
	owner **ShardStats
	shard shard.ID
	// requests counts those of this window.
	requests uint32
	// sampled is the last window with a stopwatch, and measured with a finished one.
	sampled, measured uint32
	// blended is how many stopwatches the figures stand for.
	blended uint32
	Activity

	// load is that of the last tick with a request. Before due, no untimed request is followed.
	load journal.Load
	tick uint32
	due  Instant

	// own is the stopwatch that samples the latency, kept here to spare an allocation.
	own stopwatch
	// waiting are the writes that have yet to commit, and traced the timed ones
	// that some follower lacks. Both are in the log's order.
	waiting, traced []*stopwatch
}

func (p *ShardStats) count(q *codec.Request) {
	p.requests++
	p.load.Requests++
	p.load.Bytes += int64(len(q.Data))
}

// activity is a worker's table of ShardStats.
type activity struct {
	stats []*ShardStats
	// unloaded holds those of them whose replicas are not in memory, and so have no owner.
	unloaded    map[shard.ID]*ShardStats
	ticks       int
	window      uint32
	windowStart Instant
	requests    int64
}

// addStats reports false if the table is full. A timed request may overfill it
// until the window ends.
func (o *ShardObserver) addStats(owner **ShardStats, id shard.ID, timed bool) bool {
	if p := o.unloaded[id]; p != nil {
		delete(o.unloaded, id)
		*owner, p.owner = p, owner
		return true
	}
	if len(o.stats) >= maxStats && !timed {
		return false
	}
	*owner = &ShardStats{owner: owner, shard: id, measured: o.window - 2, Activity: Activity{Shard: id}}
	o.stats = append(o.stats, *owner)
	return true
}

// record blends in a finished stopwatch. The figures are the mean of a window's first
// few, with the window before as one more, so that a quiet shard's follow as fast
// as a busy one's.
func (p *ShardStats) record(pr *stopwatch, replied Instant) {
	switch p.sampled - p.measured {
	case 0:
		p.blended = min(p.blended+1, 8)
	case 1:
		p.blended = 2
	default:
		p.blended = 1
	}
	p.measured = p.sampled
	weight := time.Duration(p.blended)
	p.Queue += (between(pr.arrived, pr.proposed) - p.Queue) / weight
	p.Sync += (between(pr.proposed, pr.synced) - p.Sync) / weight
	p.Quorum += (between(pr.proposed, pr.ready) - p.Quorum) / weight
	p.Apply += (between(pr.ready, replied) - p.Apply) / weight
}

// Tick must be called at each of the worker's ticks.
func (o *ShardObserver) Tick() {
	o.recorder.requests.Add(o.requests)
	o.requests = 0
	o.handOver()
	if o.windowStart == 0 {
		o.windowStart = o.recorder.Now()
	}
	if o.ticks++; o.ticks < windowTicks {
		return
	}
	now := o.recorder.Now()
	seconds := max(between(o.windowStart, now), time.Millisecond).Seconds()
	o.ticks, o.window, o.windowStart = 0, o.window+1, now
	for _, p := range o.stats {
		p.Rate, p.requests = float64(p.requests)/seconds, 0
		// A follower that is this far behind has lost its place in the trace.
		p.traced = slices.DeleteFunc(p.traced, func(pr *stopwatch) bool { return !pr.open && between(pr.arrived, now).Seconds() > 2*seconds })
	}
	o.dropStats(0, func(p *ShardStats) bool { return o.window-p.sampled > idleWindows })
	if len(o.stats) >= maxStats {
		const kept = maxStats / 4
		slices.SortStableFunc(o.stats, func(a, b *ShardStats) int { return cmp.Compare(b.Latency(), a.Latency()) })
		slices.SortStableFunc(o.stats[kept:], func(a, b *ShardStats) int { return cmp.Compare(b.Rate, a.Rate) })
		o.dropStats(2*kept, func(*ShardStats) bool { return true })
	}
	o.expireChanges(now)
	o.expireRetries(now)
}

// dropStats forgets those from a position on that are unwanted and have no write under way.
func (o *ShardObserver) dropStats(from int, unwanted func(*ShardStats) bool) {
	rest := slices.DeleteFunc(o.stats[from:], func(p *ShardStats) bool {
		drop := unwanted(p) && len(p.waiting) == 0
		if drop && p.owner == nil {
			delete(o.unloaded, p.shard)
		} else if drop {
			*p.owner = nil
		}
		return drop
	})
	if o.stats = o.stats[:from+len(rest)]; len(o.stats) == 0 {
		o.stats, o.unloaded = nil, nil
	}
}

// Unload must be told of a replica that is taken out of memory. Its figures stay.
func (o *ShardObserver) Unload(p *ShardStats) {
	if p == nil {
		return
	}
	if o.unloaded == nil {
		o.unloaded = make(map[shard.ID]*ShardStats)
	}
	o.unloaded[p.shard], p.owner, p.waiting, p.traced = p, nil, nil, nil
}

// Forget must be told of a replica that has been removed.
func (o *ShardObserver) Forget(id shard.ID, p *ShardStats) {
	delete(o.elections, id)
	if p = cmp.Or(p, o.unloaded[id]); p != nil {
		p.waiting, p.traced, p.sampled = nil, nil, o.window-idleWindows
	}
}

// AppendActivity appends the table. A write that is still waiting counts with
// its wait so far, so that a stuck shard shows as slow.
func (o *ShardObserver) AppendActivity(all []Activity) []Activity {
	now := o.recorder.Now()
	for _, p := range o.stats {
		a := p.Activity
		if len(p.waiting) > 0 {
			a.Quorum = max(a.Quorum, between(p.waiting[0].arrived, now))
		}
		all = append(all, a)
	}
	return all
}
