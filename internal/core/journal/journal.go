package journal

import (
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/shard"
)

const (
	// Retention is how long records are kept, unless a list overflows.
	Retention = 10 * time.Minute
	// maxRecords bounds each list. If all were full they would take about 12 MiB.
	maxRecords = 1 << 15
	// sievePeriod is the time whose requests share one sieve.
	sievePeriod = 250 * time.Millisecond
	// maxCopiesPerSecond bounds the records of snapshots that were quick.
	maxCopiesPerSecond = 16
)

// A list is records in about the order of their ends.
type list[T Record] struct {
	runq.FIFO[T]
	// lost is the end of the last record that was dropped for room.
	lost Instant
}

func (l *list[T]) add(r T) {
	if l.Len() == maxRecords {
		l.lost = l.Pop().When().End
	}
	l.Push(r)
}

func (l *list[T]) expire(before Instant) {
	for l.Len() > 0 && l.All()[0].When().End < before {
		l.Pop()
	}
	if l.Len() == 0 {
		l.FIFO = runq.FIFO[T]{}
	}
}

func (l *list[T]) within(i Interval) []T { return within(l.All(), i) }

func within[T Record](all []T, i Interval) (found []T) {
	for _, r := range all {
		if when := r.When(); when.End >= i.Start && when.Start <= i.End {
			found = append(found, r)
		}
	}
	return found
}

// A Journal is one host's records. It is safe for concurrent use. Its lock is taken once in
// a worker's tick, for a heartbeat, and for something slow, but never for a request.
type Journal struct {
	slow, silent time.Duration

	mu         sync.Mutex
	seconds    list[Second]
	requests   list[Request]
	served     list[Served]
	syncs      list[Sync]
	pauses     list[Pause]
	calls      list[Call]
	roundTrips list[RoundTrip]
	silences   list[Silence]
	elections  list[Election]
	copies     list[Copy]

	// period is the start of the time that recent and servedSieve cover.
	period      Instant
	recent      SlowRequests
	servedSieve sieve

	heard       map[shard.HostID]Instant
	copying     map[*Copy]struct{}
	quickCopies struct {
		second Instant
		count  int
	}
	totals Totals
}

// Totals count from the host's start.
type Totals struct {
	SlowRequests int64
	Paused       time.Duration
}

// New returns a journal that keeps requests from the latency slow on, and the gaps in a
// peer's heartbeats from the length silent on.
func New(slow, silent time.Duration) *Journal {
	return &Journal{slow: slow, silent: silent, heard: make(map[shard.HostID]Instant), copying: make(map[*Copy]struct{})}
}

// Notable is the time from which a sync, a pause or the like is worth a record: a few in a
// row make a request slow.
func (j *Journal) Notable() time.Duration { return j.slow / 4 }

// Add takes a worker's batch, and empties it.
func (j *Journal) Add(b *Batch, now Instant) {
	if b.empty() {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.turnPeriod(now)
	s := j.second(now)
	s.Latency.Merge(&b.Latency)
	s.Elections, s.Moves = s.Elections+b.Elections, s.Moves+b.Moves
	s.Served.Requests, s.Served.Bytes = s.Served.Requests+b.Served.Requests, s.Served.Bytes+b.Served.Bytes
	if b.Busiest.Requests > 0 {
		s.addBusy(b.Busiest)
	}
	if b.Heaviest.Requests > 0 && b.Heaviest.Shard != b.Busiest.Shard {
		s.addBusy(b.Heaviest)
	}
	for _, r := range b.Requests.List {
		j.addRequest(r)
	}
	for _, s := range b.slowlyServed {
		if _, found := j.servedSieve.like(s.Shard, s.Duration()); !found {
			j.served.add(s)
		}
	}
	for _, e := range b.won {
		j.elections.add(e)
	}
	b.reset()
}

func (j *Journal) addRequest(r Request) {
	j.totals.SlowRequests += r.Count
	j.recent.Add(r)
}

func (j *Journal) turnPeriod(now Instant) {
	if now >= j.period && now < j.period+Instant(sievePeriod) {
		return
	}
	for _, r := range j.recent.List {
		j.requests.add(r)
	}
	j.recent.Reset()
	j.period, j.servedSieve = now, sieve{}
}

func (j *Journal) second(now Instant) *Second {
	start := now - now%Instant(time.Second)
	// Another worker may have read the clock later, and come first.
	if all := j.seconds.All(); len(all) > 0 && (all[len(all)-1].Start == start || all[len(all)-1].Start == start+Instant(time.Second)) {
		return &all[len(all)-1]
	}
	j.seconds.add(Second{Interval: Interval{start, start + Instant(time.Second)}})
	return &j.seconds.All()[j.seconds.Len()-1]
}

// AddLockWait notes that a request waited for a lock in a shard, if that alone made it slow.
func (j *Journal) AddLockWait(id shard.ID, wait Interval) {
	if wait.Duration() < j.slow {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.turnPeriod(wait.End)
	j.addRequest(Request{Interval: wait, Shard: id, Count: 1, Lock: true})
}

// AddSync takes a sync that was notable.
func (j *Journal) AddSync(s Sync) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.syncs.add(s)
}

// AddCall takes a state machine's work that was notable.
func (j *Journal) AddCall(c Call) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.calls.add(c)
}

// AddPause takes a pause that was notable. Several goroutines may report the same one.
func (j *Journal) AddPause(p Pause) {
	j.mu.Lock()
	defer j.mu.Unlock()
	all := j.pauses.All()
	if len(all) == 0 || all[len(all)-1].Overlap(p.Interval) == 0 {
		j.totals.Paused += p.Duration()
		j.pauses.add(p)
		return
	}
	last := &all[len(all)-1]
	j.totals.Paused += p.Duration() - last.Overlap(p.Interval)
	if last.Load < 0 {
		last.Load = p.Load
	}
	last.Interval = Interval{min(last.Start, p.Start), max(last.End, p.End)}
}

// Heard takes a peer's heartbeat, which ended a round trip.
func (j *Journal) Heard(peer shard.HostID, trip Interval) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if gap := (Interval{j.heard[peer], trip.End}); gap.Start != 0 && gap.Duration() >= j.silent {
		j.silences.add(Silence{gap, peer})
	} else if trip.Duration() >= j.Notable() {
		j.roundTrips.add(RoundTrip{trip, peer})
	}
	j.heard[peer] = trip.End
}

// BeginCopy notes the start of a snapshot's sending, receiving or restoring.
func (j *Journal) BeginCopy(id shard.ID, to shard.HostID, now Instant) (end func(Instant)) {
	c := &Copy{Interval{now, now}, id, to}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.copying[c] = struct{}{}
	return func(now Instant) {
		j.mu.Lock()
		defer j.mu.Unlock()
		delete(j.copying, c)
		if c.End = now; c.Duration() < j.Notable() {
			quick := &j.quickCopies
			if second := now / Instant(time.Second); second != quick.second {
				quick.second, quick.count = second, 0
			}
			if quick.count++; quick.count > maxCopiesPerSecond {
				return
			}
		}
		j.copies.add(*c)
	}
}

// Expire drops the records that are too old.
func (j *Journal) Expire(now Instant) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.turnPeriod(now)
	for _, l := range []interface{ expire(Instant) }{
		&j.seconds, &j.requests, &j.served, &j.syncs, &j.pauses, &j.calls, &j.roundTrips, &j.silences, &j.elections, &j.copies,
	} {
		l.expire(now - Instant(Retention))
	}
}

// Totals returns the counts since the host's start.
func (j *Journal) Totals() Totals {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.totals
}

// Seconds returns the counts of an interval.
func (j *Journal) Seconds(i Interval) []Second {
	j.mu.Lock()
	defer j.mu.Unlock()
	seconds := j.seconds.within(i)
	for i := range seconds {
		seconds[i].Busiest = slices.Clone(seconds[i].Busiest)
	}
	return seconds
}

// Requests returns the slow requests of an interval.
func (j *Journal) Requests(i Interval) []Request {
	j.mu.Lock()
	defer j.mu.Unlock()
	all := j.requests.All()
	// They were added soon after their ends, so the older ones need no look.
	from, _ := slices.BinarySearchFunc(all, i.Start-Instant(time.Minute), func(r Request, t Instant) int { return int(min(max(r.End-t, -1), 1)) })
	return append(within(all[from:], i), within(j.recent.List, i)...)
}

// Read returns a copy of all the records that touch an interval.
func (j *Journal) Read(i Interval, now Instant) Records {
	r := Records{Now: now, Slow: j.slow, Seconds: j.Seconds(i), Requests: j.Requests(i)}
	j.mu.Lock()
	defer j.mu.Unlock()
	r.Complete = max(now-Instant(Retention), j.requests.lost, j.served.lost, j.syncs.lost, j.pauses.lost, j.calls.lost)
	r.Served, r.Syncs, r.Pauses, r.Calls = j.served.within(i), j.syncs.within(i), j.pauses.within(i), j.calls.within(i)
	r.RoundTrips, r.Silences, r.Elections, r.Copies = j.roundTrips.within(i), j.silences.within(i), j.elections.within(i), j.copies.within(i)
	for peer, heard := range j.heard {
		if gap := (Interval{heard, now}); gap.Duration() >= j.silent {
			r.Silences = append(r.Silences, Silence{gap, peer})
		}
	}
	for c := range j.copying {
		r.Copies = append(r.Copies, Copy{Interval{c.Start, now}, c.Shard, c.To})
	}
	return r
}
