package mesh

import (
	"context"

	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/base/level"
)

// The data of a chunk of kindTrace is a W3C trace context:
//
//	| trace ID 16 | span ID 8 | flags 1 | tracestate ... |
//
// A tracestate has at most 32 members of 513 bytes, so it fits in a chunk.
const traceHeadBytes = 25

// traceOf returns the trace context to send with a call, or nil. A host of the first
// level would close the connection on getting one.
func (m *Mesh) traceOf(ctx context.Context) []byte {
	span := trace.SpanContextFromContext(ctx)
	if !span.IsValid() || m.Agreed().Level == level.First {
		return nil
	}
	traceID, spanID := span.TraceID(), span.SpanID()
	data := append(append(traceID[:], spanID[:]...), byte(span.TraceFlags()))
	return append(data, span.TraceState().String()...)
}

// withTrace makes the caller's span the parent of those that a handler starts.
func withTrace(ctx context.Context, data []byte) context.Context {
	state, _ := trace.ParseTraceState(string(data[traceHeadBytes:])) // the trace goes on without a bad one
	return trace.ContextWithRemoteSpanContext(ctx, trace.NewSpanContext(trace.SpanContextConfig{
		TraceID: trace.TraceID(data[:16]), SpanID: trace.SpanID(data[16:24]), TraceFlags: trace.TraceFlags(data[24]), TraceState: state,
	}))
}
