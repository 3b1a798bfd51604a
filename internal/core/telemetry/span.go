package telemetry

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// A Stage is a step on a request's way. It names a span, and labels a metric.
type Stage uint8

// The stages.
const (
	Route Stage = iota
	Forward
	Queue
	LeaderSync
	Send
	FollowerSync
	Quorum
	Apply
	Confirm
	CatchUp
	Query
	// Stages is how many there are.
	Stages
)

var stageNames = [Stages]string{
	"route", "forward", "queue", "leader.sync", "send", "follower.sync", "quorum", "apply", "confirm", "catch_up", "query",
}

func (s Stage) String() string { return stageNames[s] }

// The attributes of spans. None ever holds a command, a query, a result, or the
// text of an error, which might quote them.
const (
	KeyHost     = attribute.Key("raft.host")
	KeyShard    = attribute.Key("raft.shard")
	KeyPeer     = attribute.Key("raft.peer")
	KeyIndex    = attribute.Key("raft.index")
	KeyTerm     = attribute.Key("raft.term")
	KeyBytes    = attribute.Key("raft.bytes")
	KeyAttempts = attribute.Key("raft.attempts")
	KeyOutcome  = attribute.Key("raft.outcome")
	KeyVoters   = attribute.Key("raft.voters")
	KeyTarget   = attribute.Key("raft.target")
	// KeyBrief marks a request's span whose stages have none.
	KeyBrief = attribute.Key("raft.brief")
	// KeyCause marks a trace that was put together from the journals, and says why it was slow.
	KeyCause = attribute.Key("raft.cause")
	// KeyDecider is the host whose sync or answer completed a quorum.
	KeyDecider = attribute.Key("raft.decider")
	// KeyShards lists the shards with the most bytes in a sync or a frame,
	// KeyShardBytes their bytes, and KeyShardCount counts them all.
	KeyShards     = attribute.Key("raft.shards")
	KeyShardBytes = attribute.Key("raft.shards.bytes")
	KeyShardCount = attribute.Key("raft.shards.count")
	// KeyNeighbour is the other shard with the most bytes in the syncs or the
	// frames for which a request waited.
	KeyNeighbour      = attribute.Key("raft.neighbour")
	KeyNeighbourBytes = attribute.Key("raft.neighbour.bytes")
	KeyError          = attribute.Key("error.type")
)

// untraced is the context of a request that is timed for metrics alone.
var untraced = new(codec.Trace)

func sampled(t *codec.Trace) bool { return t != nil && trace.TraceFlags(t[24]).IsSampled() }

// Encode returns a span's context as it travels between hosts.
func Encode(sc trace.SpanContext) *codec.Trace {
	t, traceID, spanID := new(codec.Trace), sc.TraceID(), sc.SpanID()
	copy(t[:], traceID[:])
	copy(t[16:], spanID[:])
	t[24] = byte(sc.TraceFlags())
	return t
}

func decode(t *codec.Trace) trace.SpanContext {
	return trace.NewSpanContext(trace.SpanContextConfig{
		TraceID: trace.TraceID(t[:16]), SpanID: trace.SpanID(t[16:24]), TraceFlags: trace.TraceFlags(t[24]),
	})
}

// within returns a context under the span that t names, if it is sampled.
func within(t *codec.Trace) context.Context {
	if !sampled(t) {
		return context.Background()
	}
	return trace.ContextWithSpanContext(context.Background(), decode(t))
}

func at(t Instant) trace.SpanEventOption { return trace.WithTimestamp(time.Unix(0, t)) }

// start begins a span of this host. Tracing must be on.
func (r *Recorder) start(ctx context.Context, name string, t Instant, links []trace.Link, attrs ...attribute.KeyValue) (context.Context, trace.Span) {
	all := append(make([]attribute.KeyValue, 0, 1+len(attrs)), KeyHost.String(r.name(r.self)))
	options := append(make([]trace.SpanStartOption, 0, 3), at(t), trace.WithAttributes(append(all, attrs...)...))
	if len(links) > 0 {
		options = append(options, trace.WithLinks(links...))
	}
	return r.tracer.Start(ctx, name, options...)
}

// traces reports whether spans are wanted under ctx.
func (r *Recorder) traces(ctx context.Context) bool {
	return r.tracer != nil && trace.SpanContextFromContext(ctx).IsSampled()
}

// child emits a finished span, if ctx is traced.
func (r *Recorder) child(ctx context.Context, name string, start, end Instant, links []trace.Link, attrs ...attribute.KeyValue) {
	if r.traces(ctx) {
		_, span := r.start(ctx, name, start, links, attrs...)
		span.End(at(max(start, end)))
	}
}

// stage emits a stage's span, and its latency with the trace as an exemplar.
func (r *Recorder) stage(ctx context.Context, s Stage, start, end Instant, links []trace.Link, attrs ...attribute.KeyValue) {
	r.child(ctx, s.String(), start, end, links, attrs...)
	if m := r.meters; m != nil {
		m.stages.Record(ctx, between(start, end).Seconds(), m.byStage[s]...)
	}
}

var errorTypes = []struct {
	cause error
	name  string
}{
	{shard.ErrOutcomeUnknown, "outcome_unknown"},
	{shard.ErrBusy, "busy"},
	{shard.ErrNoLeader, "no_leader"},
	{shard.ErrNotFound, "not_found"},
	{shard.ErrTooLarge, "too_large"},
	{shard.ErrClosed, "closed"},
	{shard.ErrQuery, "query"},
	{context.DeadlineExceeded, "timeout"},
	{context.Canceled, "canceled"},
}

func errorType(err error) string {
	for _, t := range errorTypes {
		if errors.Is(err, t.cause) {
			return t.name
		}
	}
	return "other"
}

func finish(span trace.Span, t Instant, err error) {
	if err != nil {
		span.SetAttributes(KeyError.String(errorType(err)))
		span.SetStatus(codes.Error, errorType(err))
	}
	span.End(at(t))
}

func shardAttr(id shard.ID) attribute.KeyValue { return KeyShard.Int64(int64(id)) }
