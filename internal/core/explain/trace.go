package explain

import (
	"cmp"
	"context"
	"encoding/binary"
	"math/bits"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/shard"
)

// The ID of a slow request's trace says where to find its records, so any host can put the
// trace together for as long as they last.
//
//	0    2        3       11      14     16
//	│mark│duration│ start │ shard │ host │
//
// The duration is a number of doublings, and the shard and the host are their low bits. The
// start is by the clock of that host, so the ID is the same whichever host is asked.
const (
	traceMark    = 0x5107
	stillWaiting = 40 // doublings of a nanosecond, which outlast the journal
)

func (w *way) traceID() (id trace.TraceID) {
	binary.BigEndian.PutUint16(id[:], traceMark)
	if id[2] = byte(min(bits.Len64(uint64(w.Duration())), stillWaiting)); w.Outcome == journal.Waiting {
		id[2] = stillWaiting
	}
	binary.BigEndian.PutUint64(id[3:], uint64(w.Start+journal.Instant(w.origin.ahead)))
	id[11], id[12], id[13] = byte(w.Shard>>16), byte(w.Shard>>8), byte(w.Shard)
	binary.BigEndian.PutUint16(id[14:], uint16(w.origin.ID))
	return id
}

func traceStart(id trace.TraceID) journal.Instant {
	return journal.Instant(binary.BigEndian.Uint64(id[3:]))
}

// IsSlowTrace reports whether an ID has the form of a slow request's.
func IsSlowTrace(id trace.TraceID) bool {
	return binary.BigEndian.Uint16(id[:]) == traceMark && id[2] <= stillWaiting && traceStart(id) > 0
}

// A Trace is the way of a slow request, as the records show it.
type Trace struct {
	ID trace.TraceID
	// Spans begin with the request's own. Each comes after its parent.
	Spans []Span
	Cause Cause
	// Text says what held the request up.
	Text string
}

// A Span is part of a [Trace].
type Span struct {
	journal.Interval
	// Parent is a position in the trace, or -1.
	Parent                    int
	Name, Host, Peer, Decider string
	Shard                     shard.ID
	// Error is "abandoned" or "waiting" for a request without an answer.
	Error string
}

// GatherTrace asks the hosts for the records of a slow request, and puts its trace together.
func GatherTrace(ctx context.Context, call Caller, hosts []Host, id trace.TraceID) (Trace, bool) {
	for _, h := range hosts {
		if uint16(h.ID) != binary.BigEndian.Uint16(id[14:]) {
			continue
		}
		origin := []Host{h}
		if Gather(ctx, call, origin, Query{Only: Clock}); origin[0].Records == nil {
			continue
		}
		start := traceStart(id) - journal.Instant(origin[0].ahead)
		Gather(ctx, call, hosts, Query{Window: journal.Interval{Start: start, End: start + 1<<min(id[2], stillWaiting)}})
		if t, found := findTrace(hosts, id); found {
			return t, true
		}
	}
	return Trace{}, false
}

// findTrace puts together the trace with an ID, if its request is among the records.
func findTrace(hosts []Host, id trace.TraceID) (Trace, bool) {
	q := newInquiry(hosts)
	// The request's record may since have been merged into a like one.
	nearest := time.Second
	var found way
	for _, h := range q.hosts {
		for _, r := range cmp.Or(h.Records, new(journal.Records)).Requests {
			w := way{Request: r, origin: h}
			other := w.traceID()
			off := time.Duration(traceStart(other) - traceStart(id)).Abs()
			if [5]byte(other[11:]) == [5]byte(id[11:]) && (off < nearest || off == nearest && other[2] == id[2]) {
				found, nearest = w, off
			}
		}
	}
	if found.origin == nil {
		return Trace{}, false
	}
	t := q.trace(found.origin, found.Request)
	t.ID = id
	return t, true
}

// Traces puts together the traces of some requests that were made on one of the hosts.
func Traces(hosts []Host, origin shard.HostID, requests []journal.Request) (traces []Trace) {
	q := newInquiry(hosts)
	if h := q.host(origin); h != nil {
		for _, r := range requests {
			traces = append(traces, q.trace(h, r))
		}
	}
	return traces
}

var outcomes = map[journal.Outcome]string{journal.Abandoned: "abandoned", journal.Waiting: "waiting"}

func (q *inquiry) trace(origin *witness, r journal.Request) Trace {
	w := q.follow(origin, r)
	b := w.cause()
	t := Trace{ID: w.traceID(), Cause: b.cause}
	t.Text, _ = b.words()
	top := Span{Interval: r.Interval, Parent: -1, Name: "write", Host: origin.Name, Shard: r.Shard, Error: outcomes[r.Outcome]}
	if r.Read {
		top.Name = "read"
	}
	t.Spans = append(t.Spans, top)
	at := r.Start
	for _, s := range joined(w.stages) {
		span := Span{Interval: journal.Interval{Start: at, End: at + journal.Instant(s.duration)}, Name: s.name, Host: s.host.Name}
		if s.name == "quorum" {
			span.Decider = s.peer.name()
		} else {
			span.Peer = s.peer.name()
		}
		at, t.Spans = span.End, append(t.Spans, span)
		if s.cause == "" || s.cause == Unknown || s.cause == Lock || 8*s.duration < r.Duration() {
			continue
		}
		// What held the stage up goes under it.
		cause := Span{Interval: span.Interval, Parent: len(t.Spans) - 1, Name: string(s.cause), Host: s.blame.host.name(), Shard: s.culprit}
		if s.cause == Link {
			cause.Peer = s.blame.peer.name()
		}
		t.Spans = append(t.Spans, cause)
	}
	return t
}

// joined makes one stage of two in a row that are the same, with the blame of the longer.
func joined(stages []stage) (list []stage) {
	for _, s := range stages {
		if len(list) == 0 || list[len(list)-1].name != s.name || list[len(list)-1].host != s.host {
			list = append(list, s)
			continue
		}
		last := &list[len(list)-1]
		if s.duration > last.duration {
			last.blame = s.blame
		}
		last.duration += s.duration
	}
	return list
}
