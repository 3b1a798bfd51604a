// Package journal keeps a host's records of its last minutes: its slow requests, and
// whatever was slow enough to have delayed one. Package explain puts the records of
// all hosts together.
//
// What is quick leaves only counts, so a healthy host writes a few records a second.
// Every list has a bound.
package journal

import (
	"time"

	"github.com/rafthost/raft-host/shard"
)

// An Instant is a time in nanoseconds since 1970.
type Instant = int64

// An Interval is a stretch of time.
type Interval struct{ Start, End Instant }

// Duration is never negative, though the clock may be set back.
func (i Interval) Duration() time.Duration { return time.Duration(max(0, i.End-i.Start)) }

// Intersect returns the time that is in both. Its Duration is zero if there is none.
func (i Interval) Intersect(o Interval) Interval {
	return Interval{max(i.Start, o.Start), min(i.End, o.End)}
}

// Overlap returns how much time is in both.
func (i Interval) Overlap(o Interval) time.Duration { return i.Intersect(o).Duration() }

// Widen moves both ends outwards.
func (i Interval) Widen(d time.Duration) Interval {
	return Interval{i.Start - Instant(d), i.End + Instant(d)}
}

// When returns the interval of any record.
func (i Interval) When() Interval { return i }

func (i *Interval) shift(d time.Duration) { i.Start, i.End = i.Start+Instant(d), i.End+Instant(d) }

// A Record is anything that took an interval.
type Record interface{ When() Interval }

// An Outcome is how a request ended.
type Outcome uint8

// The outcomes. A request that a shard refused was answered.
const (
	Answered Outcome = iota
	Abandoned
	Waiting
)

// A Request is a slow read or write, on the host where it was made.
type Request struct {
	Interval
	Shard shard.ID
	// Leader is the shard's leader as far as the host knew at the end, or zero.
	Leader shard.HostID
	// Routing is the time until its last attempt began.
	Routing time.Duration
	// Count is how many requests of like duration the record stands for.
	Count   int64
	Read    bool
	Outcome Outcome
	// Traced is set if the request has a trace of its own.
	Traced bool
	// Lock is set if the interval is a wait for a lock in the shard.
	Lock bool
}

// Served is the way of a slow request through the replica that served it. A replica follows
// one request at a time, which stands for the others that it had meanwhile.
type Served struct {
	Interval
	Shard shard.ID
	// Queue, Quorum and then the state machine divide the interval. Sync is the
	// part of Quorum until this host's copy was synced.
	Queue, Quorum, Sync time.Duration
	// Decider is the host whose sync or answer completed the quorum, or zero if none did.
	Decider shard.HostID
	Read    bool
}

// A Sync is a slow write and sync of one batch of the log.
type Sync struct {
	Interval
	Bytes int64
	// Heaviest is the shard with over half of a large batch's bytes, if there is one.
	Heaviest      shard.ID
	HeaviestBytes int64
}

// A Pause is a time in which a goroutine that was due to run did not, or a worker's long turn.
type Pause struct {
	Interval
	// Load is how many cores the process used meanwhile, as a share of those that it may use.
	// It is negative where that is unknown.
	Load float32
}

// A Call is a time that one shard's state machine spent at work without a break.
type Call struct {
	Interval
	Shard shard.ID
	// Method is that of the longest single call in it.
	Method string
}

// A RoundTrip is a heartbeat to a peer and back that was slow.
type RoundTrip struct {
	Interval
	Peer shard.HostID
}

// A Silence is a gap in a peer's heartbeats.
type Silence struct {
	Interval
	Peer shard.HostID
}

// An Election is a campaign that a replica won.
type Election struct {
	Interval
	Shard shard.ID
}

// A Copy is the sending, the receiving or the restoring of a snapshot.
type Copy struct {
	Interval
	Shard shard.ID
	// To is the receiver, which may be this host.
	To shard.HostID
}

// Records is what one host has of some interval. What is still going on ends at Now.
type Records struct {
	// Now is the host's clock, and Complete the time from which it has dropped nothing.
	Now, Complete Instant
	// Slow is the latency from which it keeps requests. It is zero if it keeps none.
	Slow time.Duration

	Seconds    []Second
	Requests   []Request
	Served     []Served
	Syncs      []Sync
	Pauses     []Pause
	Calls      []Call
	RoundTrips []RoundTrip
	Silences   []Silence
	Elections  []Election
	Copies     []Copy
}

// KeepLatest cuts each list of causes to its last n records, and moves Complete as the
// journal does when the same list overflows.
func (r *Records) KeepLatest(n int) {
	r.Complete = max(r.Complete, keepLatest(&r.Served, n), keepLatest(&r.Syncs, n), keepLatest(&r.Pauses, n), keepLatest(&r.Calls, n))
	keepLatest(&r.RoundTrips, n)
	keepLatest(&r.Silences, n)
	keepLatest(&r.Elections, n)
	keepLatest(&r.Copies, n)
}

// keepLatest returns the end of the last record that it drops, or zero.
func keepLatest[T Record](list *[]T, n int) (lost Instant) {
	if extra := len(*list) - n; extra > 0 {
		lost, *list = (*list)[extra-1].When().End, (*list)[extra:]
	}
	return lost
}

// Shift moves every time, to correct the host's clock.
func (r *Records) Shift(d time.Duration) {
	r.Now, r.Complete = r.Now+Instant(d), r.Complete+Instant(d)
	shift(r.Seconds, d)
	shift(r.Requests, d)
	shift(r.Served, d)
	shift(r.Syncs, d)
	shift(r.Pauses, d)
	shift(r.Calls, d)
	shift(r.RoundTrips, d)
	shift(r.Silences, d)
	shift(r.Elections, d)
	shift(r.Copies, d)
}

func shift[T any, P interface {
	*T
	shift(time.Duration)
}](list []T, d time.Duration) {
	for i := range list {
		P(&list[i]).shift(d)
	}
}
