package telemetry

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/core/explain"
)

// Export gives the provider the trace of a slow request, under the ID that it has in findings.
// Tracing must be on.
func (r *Recorder) Export(t explain.Trace) {
	// A context with a trace's ID and no span's begins a root span in that trace.
	root := trace.ContextWithSpanContext(context.Background(), trace.SpanContext{}.WithTraceID(t.ID))
	contexts := make([]context.Context, len(t.Spans))
	for i, s := range t.Spans {
		parent, attrs := root, []attribute.KeyValue{KeyHost.String(s.Host)}
		if s.Parent >= 0 {
			parent = contexts[s.Parent]
		} else {
			attrs = append(attrs, KeyCause.String(string(t.Cause)))
		}
		if s.Shard != 0 {
			attrs = append(attrs, shardAttr(s.Shard))
		}
		for key, value := range map[attribute.Key]string{KeyPeer: s.Peer, KeyDecider: s.Decider, KeyError: s.Error} {
			if value != "" {
				attrs = append(attrs, key.String(value))
			}
		}
		var span trace.Span
		if contexts[i], span = r.tracer.Start(parent, s.Name, at(s.Start), trace.WithAttributes(attrs...)); s.Error != "" {
			span.SetStatus(codes.Error, s.Error)
		}
		span.End(at(s.End))
	}
}
