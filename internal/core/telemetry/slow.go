package telemetry

import (
	"maps"
	"math"
	"time"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/shard"
)

// Directory is the shard of a cluster's directory. Every host reads it in the background,
// so its requests are left out of the journal.
const Directory shard.ID = 1 << 52

const (
	// A worker follows this many requests in a tick as they come. After those a shard rests
	// between two, for half the time of a slow request.
	freeStopwatches = 24
	// maxStopwatchesPerTick bounds what following costs a worker with many busy shards.
	maxStopwatchesPerTick = 1024
	// maxRetried bounds the shards whose latest retry a worker remembers.
	maxRetried = 1 << 14
)

// slowLog is a worker's part in the journal. It reads the clock twice in a turn, and never
// for a request.
type slowLog struct {
	// now is when the turn began. It stays zero if the host keeps no journal.
	now    Instant
	worked bool
	batch  journal.Batch
	// retried is when each shard's calls were last sent in a later turn than they were made.
	retried map[shard.ID]Instant

	// busy are the shards that have served a request in the tick with this number, in
	// which so many requests were followed.
	busy     []*ShardStats
	tick     uint32
	followed int
}

// A Stamp is when a call was made, in a form that wraps round after an hour.
type Stamp uint32

const stampShift = 10

// BeginTurn must come before a turn's input is handled.
func (o *ShardObserver) BeginTurn() {
	if o.recorder.journal != nil {
		o.now = o.recorder.Now()
	}
}

// Stamp returns the time of this turn, for a call to keep.
func (o *ShardObserver) Stamp() Stamp { return Stamp(o.now >> stampShift) }

func (o *ShardObserver) age(s Stamp) time.Duration {
	return time.Duration(max(0, int32(o.Stamp()-s))) << stampShift
}

// Attempt must see each attempt at a call.
func (o *ShardObserver) Attempt(q *codec.Request, made Stamp) {
	if made != o.Stamp() && q.Op != codec.OpReadAt && len(o.retried) < maxRetried {
		o.retried[q.Shard] = o.now
	}
}

// Ended must see each call that leaves the worker. If it reports that the call was slow,
// [ShardObserver.Slow] must follow.
func (o *ShardObserver) Ended(id shard.ID, op codec.Op, made Stamp) (slow bool) {
	if o.now == 0 || !isMetered(op) || id == Directory {
		return false
	}
	latency := o.age(made)
	o.batch.Latency.Add(latency)
	o.worked = true
	return latency >= o.recorder.config.Slow
}

// A SlowCall is what a worker knows of a call that is slow.
type SlowCall struct {
	Shard   shard.ID
	Op      codec.Op
	Made    Stamp
	Leader  shard.HostID
	Outcome journal.Outcome
	// Blocked is set if the call has no answer because no attempt could be made.
	Blocked bool
	Timing  *Timing
}

// Slow keeps a call that has ended.
func (o *ShardObserver) Slow(c SlowCall) { o.batch.Requests.Add(o.describe(c)) }

// Overdue reports whether a call that has yet to end is slow already.
func (o *ShardObserver) Overdue(id shard.ID, op codec.Op, made Stamp) bool {
	return o.now != 0 && isMetered(op) && id != Directory && o.age(made) >= o.recorder.config.Slow
}

// Unfinished is what the workers have in hand when the journal is read.
type Unfinished struct {
	requests journal.SlowRequests
	served   []journal.Served
}

// Waiting adds an overdue call.
func (o *ShardObserver) Waiting(u *Unfinished, c SlowCall) { u.requests.Add(o.describe(c)) }

// Flush gives the journal all that the worker has seen, and adds to u the requests that
// its replicas are slow to answer.
func (o *ShardObserver) Flush(u *Unfinished) {
	if o.now == 0 {
		return
	}
	o.handOver()
	for _, pr := range o.stopwatches {
		if len(u.served) < maxStopwatchesPerTick && o.worthKeeping(pr, o.now) {
			u.served = append(u.served, pr.served(o.now))
		}
	}
}

func (o *ShardObserver) describe(c SlowCall) journal.Request {
	r := journal.Request{
		Interval: journal.Interval{Start: o.now>>stampShift<<stampShift - Instant(o.age(c.Made)), End: o.now},
		Shard:    c.Shard, Leader: c.Leader, Count: 1, Read: c.Op != codec.OpWrite, Outcome: c.Outcome,
		Traced: c.Timing != nil && sampled(c.Timing.trace),
	}
	if r.Routing = between(r.Start, o.retried[c.Shard]); c.Blocked {
		r.Routing = r.Duration()
	}
	return r
}

// countLoad must see each request that comes to follow.
func (o *ShardObserver) countLoad(p *ShardStats, q *codec.Request) {
	if p.tick != o.tick {
		p.tick, p.load, o.busy = o.tick, journal.Load{Shard: p.shard}, append(o.busy, p)
		o.worked = o.worked || p.shard != Directory
	}
	p.count(q)
}

// wantsStopwatch reports whether a request that is not timed should be followed, and sets
// the time before which the shard's next one is not.
func (o *ShardObserver) wantsStopwatch(p *ShardStats) bool {
	switch r := o.recorder; {
	case r.journal == nil || o.followed >= maxStopwatchesPerTick:
		p.due = math.MaxInt64
		return p.sampled != o.window
	case o.followed >= freeStopwatches:
		p.due = o.now + Instant(r.config.Slow/2)
	default:
		p.due = 0
	}
	o.followed++
	return true
}

func (o *ShardObserver) worthKeeping(pr *stopwatch, end Instant) bool {
	return o.now != 0 && between(pr.arrived, end) >= o.recorder.config.Slow/2 && pr.stats.shard != Directory
}

// served gives the stage that has not ended all the time that is left.
func (pr *stopwatch) served(end Instant) journal.Served {
	until := func(t Instant) Instant {
		if t == 0 {
			return end
		}
		return t
	}
	ready := until(pr.ready)
	proposed := min(until(pr.proposed), ready)
	s := journal.Served{
		Interval: journal.Interval{Start: pr.arrived, End: end}, Shard: pr.stats.shard, Read: pr.op != codec.OpWrite,
		Queue: between(pr.arrived, proposed), Quorum: between(proposed, ready), Decider: pr.decider,
	}
	if !s.Read {
		s.Sync = between(proposed, until(pr.synced))
	}
	return s
}

// endTurn notes a turn that was long, and keeps the watcher awake while there are requests.
func (o *ShardObserver) endTurn(end Instant) {
	r := o.recorder
	if turn := (journal.Interval{Start: o.now, End: end}); turn.Duration() >= r.journal.Notable() {
		r.journal.AddPause(journal.Pause{Interval: turn, Load: -1})
	}
	if o.worked {
		o.worked = false
		r.watcher.stir()
	}
}

func (o *ShardObserver) handOver() {
	for _, p := range o.busy {
		if p.shard != Directory {
			o.batch.AddLoad(p.load)
		}
	}
	clear(o.busy)
	o.busy, o.tick, o.followed = o.busy[:0], o.tick+1, 0
	if j := o.recorder.journal; j != nil {
		j.Add(&o.batch, o.now)
	}
}

func (o *ShardObserver) expireRetries(now Instant) {
	maps.DeleteFunc(o.retried, func(_ shard.ID, at Instant) bool { return between(at, now) > time.Minute })
	if len(o.retried) == 0 && o.stats == nil {
		o.busy = nil
	}
}

// Journal returns the host's journal, or nil if it keeps none.
func (r *Recorder) Journal() *journal.Journal { return r.journal }

// Records reads the journal, and adds what is still going on.
func (r *Recorder) Records(i journal.Interval, u *Unfinished) journal.Records {
	now := r.Now()
	if r.journal == nil {
		return journal.Records{Now: now}
	}
	records := r.journal.Read(i, now)
	records.Requests, records.Served = append(records.Requests, u.requests.List...), append(records.Served, u.served...)
	records.Calls = r.watcher.appendCalls(records.Calls)
	if sync := (journal.Interval{Start: r.syncing.Load(), End: now}); sync.Start != 0 && sync.Duration() >= r.journal.Notable() {
		records.Syncs = append(records.Syncs, journal.Sync{Interval: sync})
	}
	return records
}

// BeginSync returns the time at which the log begins a write. [Recorder.EndSync] must follow.
func (r *Recorder) BeginSync() Instant {
	now := r.Now()
	r.syncing.Store(now)
	return now
}

// largeBatch is the size from which a slow sync's record says which shard filled it.
const largeBatch = 64 << 10

// EndSync takes the batch's records and whether they were written now, and returns the time.
func (r *Recorder) EndSync(records []byte, written bool) Instant {
	if !written {
		records = nil
	}
	s := journal.Sync{Interval: journal.Interval{Start: r.syncing.Load(), End: r.Now()}, Bytes: int64(len(records))}
	if r.journal != nil && s.Duration() >= r.journal.Notable() {
		if len(records) >= largeBatch {
			s.Heaviest, s.HeaviestBytes = majority(records)
		}
		r.journal.AddSync(s)
	}
	r.syncing.Store(0)
	return s.End
}

// majority finds the shard with over half of the bytes, by Boyer and Moore's vote.
func majority(records []byte) (id shard.ID, bytes int64) {
	lead := 0
	for other, n := range codec.Shares(records) {
		if other == id {
			lead += n
		} else if lead -= n; lead < 0 {
			id, lead = other, -lead
		}
	}
	for other, n := range codec.Shares(records) {
		if other == id {
			bytes += int64(n)
		}
	}
	if 2*bytes <= int64(len(records)) {
		return 0, 0
	}
	return id, bytes
}

// Heard takes a peer's heartbeat.
func (r *Recorder) Heard(peer shard.HostID, b codec.Beat, now Instant) {
	if r.journal == nil {
		return
	}
	trip := journal.Interval{Start: now, End: now}
	if b.Echo != 0 {
		trip.Start = b.Echo
	}
	r.journal.Heard(peer, trip)
}

// LockWaited notes a request's wait for a lock in a shard, which has just ended.
func (r *Recorder) LockWaited(id shard.ID, waited time.Duration) {
	if r.journal != nil && waited >= r.config.Slow {
		now := r.Now()
		r.journal.AddLockWait(id, journal.Interval{Start: now - Instant(waited), End: now})
	}
}

func (r *Recorder) beginCopy(id shard.ID, to shard.HostID) (end func()) {
	if r.journal == nil {
		return func() {}
	}
	ended := r.journal.BeginCopy(id, to, r.Now())
	return func() { ended(r.Now()) }
}
