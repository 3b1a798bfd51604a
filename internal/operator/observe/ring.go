package observe

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/internal/operator/insight"
)

const (
	ringSpans = 1 << 13
	// slowRequests is how many of the slowest are kept, for up to slowAge.
	slowRequests = 16
	slowAge      = 5 * time.Minute
)

// A ring is a span processor that keeps the latest spans, and the slowest requests.
type ring struct {
	// unsaved is notified when a slow request's spans have yet to be saved.
	unsaved runq.Signal

	mu    sync.Mutex
	spans []sdktrace.ReadOnlySpan
	next  int
	slow  []*slowRequest // slowest first
}

// A slowRequest holds on to its spans from all hosts, which their rings soon forget.
type slowRequest struct {
	insight.Request
	id    trace.TraceID
	spans []insight.Span
}

func newRing() *ring { return &ring{unsaved: runq.NewSignal()} }

func (*ring) OnStart(context.Context, sdktrace.ReadWriteSpan) {}
func (*ring) Shutdown(context.Context) error                  { return nil }
func (*ring) ForceFlush(context.Context) error                { return nil }

func (r *ring) OnEnd(s sdktrace.ReadOnlySpan) {
	if s.Name() == "log.sync" || s.Name() == "frame" {
		return // the stages that waited for it say all that a waterfall shows
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.spans) < ringSpans {
		r.spans = append(r.spans, s)
	} else {
		r.spans[r.next], r.next = s, (r.next+1)%ringSpans
	}
	switch s.Name() {
	case "write", "read", "read.stale", "scan":
		r.rank(s)
	}
}

func (r *ring) rank(s sdktrace.ReadOnlySpan) {
	r.expire(s.EndTime())
	id, duration := s.SpanContext().TraceID(), s.EndTime().Sub(s.StartTime())
	place, _ := slices.BinarySearchFunc(r.slow, duration, func(q *slowRequest, d time.Duration) int { return cmp.Compare(d, q.Duration) })
	sameTrace := func(q *slowRequest) bool { return q.id == id }
	if place == slowRequests || slices.ContainsFunc(r.slow[:place], sameTrace) {
		return
	}
	span := convert(s)
	r.slow = slices.Insert(slices.DeleteFunc(r.slow, sameTrace), place, &slowRequest{id: id, Request: insight.Request{
		Trace: id.String(), Name: span.Name, Host: span.Host, Shard: span.Shard, Start: span.Start, Duration: duration, Error: span.Error,
	}})
	r.slow = slices.Delete(r.slow, min(len(r.slow), slowRequests), len(r.slow))
	r.unsaved.Notify()
}

func (r *ring) expire(now time.Time) {
	r.slow = slices.DeleteFunc(r.slow, func(q *slowRequest) bool { return now.Sub(q.Start)-q.Duration > slowAge })
}

func (r *ring) slowest() (list []insight.Request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.expire(time.Now())
	for _, q := range r.slow {
		list = append(list, q.Request)
	}
	return list
}

// toSave returns the slow requests' traces whose spans have not been saved.
func (r *ring) toSave() (ids []trace.TraceID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, q := range r.slow {
		if q.spans == nil {
			ids = append(ids, q.id)
		}
	}
	return ids
}

func (r *ring) save(found traces) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, q := range r.slow {
		if spans := found[q.id]; spans != nil {
			q.spans = spans[:min(len(spans), ringSpans/slowRequests)]
		}
	}
}

// traces holds spans by their trace.
type traces map[trace.TraceID][]insight.Span

func (r *ring) find(ids []trace.TraceID) traces {
	found := traces{}
	r.mu.Lock()
	spans := slices.Clone(r.spans)
	for _, q := range r.slow {
		if slices.Contains(ids, q.id) {
			found[q.id] = slices.Clone(q.spans)
		}
	}
	r.mu.Unlock()
	for _, s := range spans {
		if id := s.SpanContext().TraceID(); slices.Contains(ids, id) {
			found[id] = append(found[id], convert(s))
		}
	}
	return found
}

func convert(s sdktrace.ReadOnlySpan) insight.Span {
	span := insight.Span{
		ID: s.SpanContext().SpanID().String(), Parent: s.Parent().SpanID().String(), Name: s.Name(),
		Start: s.StartTime(), Duration: s.EndTime().Sub(s.StartTime()),
	}
	for _, a := range s.Attributes() {
		switch a.Key {
		case telemetry.KeyHost:
			span.Host = a.Value.AsString()
		case telemetry.KeyPeer:
			span.Peer = a.Value.AsString()
		case telemetry.KeyDecider:
			span.Decider = a.Value.AsString()
		case telemetry.KeyError:
			span.Error = a.Value.AsString()
		case telemetry.KeyShard:
			span.Shard = uint64(a.Value.AsInt64())
		case telemetry.KeyBytes:
			span.Bytes = a.Value.AsInt64()
		case telemetry.KeyNeighbour:
			span.Neighbour = uint64(a.Value.AsInt64())
		case telemetry.KeyNeighbourBytes:
			span.NeighbourBytes = a.Value.AsInt64()
		}
	}
	return span
}
