package telemetry

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// timedPerTick is about how many requests are timed for metrics in a tick.
const timedPerTick = 32

// A pace picks requests at random, one in mask+1, and adapts that to the load.
type pace struct{ mask, picked atomic.Uint32 }

func (p *pace) pick() bool {
	mask := p.mask.Load()
	if rand.Uint32()&mask != 0 {
		return false
	}
	if p.picked.Add(1)%timedPerTick == 0 {
		p.mask.Store(mask<<1 | 1)
	}
	return true
}

// Tick must be called once every heartbeat interval.
func (r *Recorder) Tick() {
	if r.journal != nil {
		r.watcher.tick()
	}
	if p := &r.pace; p.picked.Swap(0) < timedPerTick/4 {
		p.mask.Store(p.mask.Load() >> 1)
	}
}

// A Timing follows a request on the host where it was made. It is nil for a
// request that is not timed, and its methods then do nothing.
type Timing struct {
	recorder *Recorder
	// trace is what travels with the request. It is nil if only the request's own span is wanted.
	trace *codec.Trace
	span  trace.Span // nil unless one was started
	op    codec.Op
	shard shard.ID
	began Instant
	// The caller may give up while the worker is making an attempt.
	launched, attempts atomic.Int64
}

var opNames = map[codec.Op]string{
	codec.OpWrite: "write", codec.OpRead: "read", codec.OpReadStale: "read.stale",
	codec.OpChange: "change", codec.OpFinish: "change.finish", codec.OpCancel: "change.cancel", codec.OpTransfer: "transfer",
}

func isData(op codec.Op) bool { return op >= codec.OpWrite && op <= codec.OpReadAt }

// isMetered reports the calls whose latency is a metric. The library's own calls for a
// read index, as before an export, are not among them.
func isMetered(op codec.Op) bool { return op >= codec.OpWrite && op <= codec.OpReadStale }

// Begin decides, on the caller's goroutine, whether a request is timed.
func (r *Recorder) Begin(ctx context.Context, op codec.Op, id shard.ID, bytes int) *Timing {
	traced := r.tracer != nil && r.wanted(ctx, op, id)
	if !traced && (r.meters == nil || !isMetered(op) || !r.pace.pick()) {
		return nil
	}
	t := &Timing{recorder: r, trace: untraced, op: op, shard: id, began: r.Now()}
	switch {
	case traced && r.brief(ctx):
		_, t.span = r.start(ctx, opNames[op], t.began, nil, shardAttr(id), KeyBytes.Int(bytes), KeyBrief.Bool(true))
		if r.meters == nil || !r.pace.pick() {
			t.trace = nil
		}
	case traced:
		// The other hosts need the span's ID, so this one span cannot be put off.
		// It is ended even if it is not sampled, since a provider may record it all the same.
		_, t.span = r.start(ctx, opNames[op], t.began, nil, shardAttr(id), KeyBytes.Int(bytes))
		if sc := t.span.SpanContext(); sc.IsSampled() {
			t.trace = Encode(sc)
		}
	}
	return t
}

// brief reports whether a request that begins a trace is past those that get their stages.
// Each span costs the SDK as much as a whole write costs the host, and a write has ten.
func (r *Recorder) brief(ctx context.Context) bool {
	return r.detailed != nil && !trace.SpanContextFromContext(ctx).HasTraceID() && !r.detailed.AllowN(r.clock(), 1)
}

func (r *Recorder) wanted(ctx context.Context, op codec.Op, id shard.ID) bool {
	if parent := trace.SpanContextFromContext(ctx); parent.HasTraceID() {
		return parent.IsSampled() && opNames[op] != ""
	}
	return r.config.Sample != nil && isMetered(op) && r.config.Sample(id)
}

// Group begins a span for several requests, if it is sampled. If it is not, they
// do not begin traces of their own.
func (r *Recorder) Group(ctx context.Context, name string) (_ context.Context, end func(error)) {
	switch {
	case r.tracer == nil:
	case r.wanted(ctx, codec.OpRead, 0):
		ctx, span := r.start(ctx, name, r.Now(), nil)
		return ctx, func(err error) { finish(span, r.Now(), err) }
	case !trace.SpanContextFromContext(ctx).HasTraceID():
		// Without a span's ID the context is not valid, so it goes no further.
		ctx = trace.ContextWithSpanContext(ctx, trace.SpanContext{}.WithTraceID(trace.TraceID{15: 1}))
	}
	return ctx, func(error) {}
}

// Launch notes an attempt, and gives it the request's context.
func (t *Timing) Launch(q *codec.Request) {
	if t == nil || t.trace == nil {
		return
	}
	q.Trace, q.Arrived = t.trace, t.recorder.Now()
	if q.Op != codec.OpReadAt { // which is the second half of an attempt
		t.launched.Store(q.Arrived)
		t.attempts.Add(1)
	}
}

// End notes the request's outcome. It must be called once.
func (t *Timing) End(err error) {
	if t != nil {
		t.end(err)
	}
}

func (t *Timing) end(err error) {
	r := t.recorder
	ended, launched, attempts := r.Now(), t.launched.Load(), t.attempts.Load()
	if launched == 0 {
		launched = ended
	}
	r.later(func() {
		ctx, latency := within(t.trace), between(t.began, ended)
		metered := isMetered(t.op) && t.trace != nil
		if metered {
			r.stage(ctx, Route, t.began, launched, nil, KeyAttempts.Int64(attempts))
		}
		if t.span != nil {
			finish(t.span, max(t.began, ended), err)
			if latency >= slowRequest && r.slowLogs.AllowN(r.clock(), 1) {
				r.log(ctx, slog.LevelWarn, "slow request", slog.String("op", opNames[t.op]), slog.Uint64("shard", uint64(t.shard)), slog.Duration("latency", latency))
			}
		}
		if m := r.meters; m != nil && metered {
			labels := m.byOp[t.op]
			if err != nil {
				labels = []metric.RecordOption{metric.WithAttributes(attribute.String("op", opNames[t.op]), KeyError.String(errorType(err)))}
			}
			m.requests.Record(ctx, latency.Seconds(), labels...)
		}
	})
}
