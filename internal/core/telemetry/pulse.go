package telemetry

import (
	"cmp"
	"slices"
	"time"

	"github.com/rafthost/raft-host/shard"
)

const (
	// windowTicks is how often rates are worked out, and how often a request of
	// each active shard is timed at the least.
	windowTicks = 20
	// idleWindows is how long a pulse outlives its shard's last request.
	idleWindows = 30
	// maxPulses bounds a worker's table. When it is full, the shards that are
	// neither among the slowest nor among the busiest make room.
	maxPulses = 1 << 14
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

// A Pulse is what is kept of a replica while it serves requests.
type Pulse struct {
	owner **Pulse
	shard shard.ID
	// requests counts those of this window.
	requests uint32
	// sampled is the last window with a probe, and measured with a finished one.
	sampled, measured uint32
	// blended is how many probes the figures stand for.
	blended uint32
	Activity

	// own is the probe that takes the pulse, kept here to spare an allocation.
	own probe
	// waiting are the writes that have yet to commit, and marks the timed ones
	// that some follower lacks. Both are in the log's order.
	waiting, marks []*probe
}

// activity is a worker's table of pulses.
type activity struct {
	pulses      []*Pulse
	ticks       int
	window      uint32
	windowStart Instant
	requests    int64
}

// addPulse reports false if the table is full. A timed request may overfill it
// until the window ends.
func (w *Watch) addPulse(owner **Pulse, id shard.ID, timed bool) bool {
	if len(w.pulses) >= maxPulses && !timed {
		return false
	}
	*owner = &Pulse{owner: owner, shard: id, measured: w.window - 2, Activity: Activity{Shard: id}}
	w.pulses = append(w.pulses, *owner)
	return true
}

// record blends in a finished probe. The figures are the mean of a window's first
// few, with the window before as one more, so that a quiet shard's follow as fast
// as a busy one's.
func (p *Pulse) record(pr *probe, replied Instant) {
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
func (w *Watch) Tick() {
	w.recorder.requests.Add(w.requests)
	w.requests = 0
	if w.windowStart == 0 {
		w.windowStart = w.recorder.Now()
	}
	if w.ticks++; w.ticks < windowTicks {
		return
	}
	now := w.recorder.Now()
	seconds := max(between(w.windowStart, now), time.Millisecond).Seconds()
	w.ticks, w.window, w.windowStart = 0, w.window+1, now
	for _, p := range w.pulses {
		p.Rate, p.requests = float64(p.requests)/seconds, 0
		// A follower that is this far behind has lost its place in the trace.
		p.marks = slices.DeleteFunc(p.marks, func(pr *probe) bool { return !pr.open && between(pr.arrived, now).Seconds() > 2*seconds })
	}
	w.dropPulses(0, func(p *Pulse) bool { return w.window-p.sampled > idleWindows })
	if len(w.pulses) >= maxPulses {
		const kept = maxPulses / 4
		slices.SortStableFunc(w.pulses, func(a, b *Pulse) int { return cmp.Compare(b.Latency(), a.Latency()) })
		slices.SortStableFunc(w.pulses[kept:], func(a, b *Pulse) int { return cmp.Compare(b.Rate, a.Rate) })
		w.dropPulses(2*kept, func(*Pulse) bool { return true })
	}
	w.expireChanges(now)
}

// dropPulses forgets those from a position on that are unwanted and have no write under way.
func (w *Watch) dropPulses(from int, unwanted func(*Pulse) bool) {
	rest := slices.DeleteFunc(w.pulses[from:], func(p *Pulse) bool {
		drop := unwanted(p) && len(p.waiting) == 0
		if drop {
			*p.owner = nil
		}
		return drop
	})
	if w.pulses = w.pulses[:from+len(rest)]; len(w.pulses) == 0 {
		w.pulses = nil
	}
}

// Forget must be told of a replica that has been removed.
func (w *Watch) Forget(id shard.ID, p *Pulse) {
	delete(w.elections, id)
	if p != nil {
		p.waiting, p.marks, p.sampled = nil, nil, w.window-idleWindows
	}
}

// AppendActivity appends the table. A write that is still waiting counts with
// its wait so far, so that a stuck shard shows as slow.
func (w *Watch) AppendActivity(all []Activity) []Activity {
	now := w.recorder.Now()
	for _, p := range w.pulses {
		a := p.Activity
		if len(p.waiting) > 0 {
			a.Quorum = max(a.Quorum, between(p.waiting[0].arrived, now))
		}
		all = append(all, a)
	}
	return all
}
