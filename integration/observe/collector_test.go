package observe

import (
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	metricservice "go.opentelemetry.io/proto/otlp/collector/metrics/v1"
	traceservice "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	commonpb "go.opentelemetry.io/proto/otlp/common/v1"
	tracepb "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// A collector takes OTLP over HTTP and over gRPC.
type collector struct {
	// overHTTP and overGRPC are the variables that send a host's telemetry here.
	overHTTP, overGRPC []string

	mu    sync.Mutex
	spans []span
	// metrics holds "instance name" for each metric seen.
	metrics map[string]bool
	raw     []byte
}

// A span is one that was exported, and the process that it came from.
type span struct {
	*tracepb.Span
	instance string
}

func newCollector(t *testing.T) *collector {
	c := &collector{metrics: map[string]bool{}}
	mux := http.NewServeMux()
	mux.Handle("POST /v1/traces", receive(t, traceReceiver{collector: c}.Export))
	mux.Handle("POST /v1/metrics", receive(t, metricReceiver{collector: c}.Export))
	web := httptest.NewServer(mux)
	t.Cleanup(web.Close)

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	rpc := grpc.NewServer()
	traceservice.RegisterTraceServiceServer(rpc, traceReceiver{collector: c})
	metricservice.RegisterMetricsServiceServer(rpc, metricReceiver{collector: c})
	go func() { _ = rpc.Serve(listener) }() // which ends with Stop
	t.Cleanup(rpc.Stop)

	soon := []string{"OTEL_BSP_SCHEDULE_DELAY=20", "OTEL_METRIC_EXPORT_INTERVAL=500"}
	c.overHTTP = slices.Concat(soon, []string{"OTEL_EXPORTER_OTLP_ENDPOINT=" + web.URL})
	c.overGRPC = slices.Concat(soon, []string{"OTEL_EXPORTER_OTLP_ENDPOINT=http://" + listener.Addr().String(), "OTEL_EXPORTER_OTLP_PROTOCOL=grpc"})
	return c
}

func receive[Request, Response any, P interface {
	*Request
	proto.Message
}](t *testing.T, export func(context.Context, P) (Response, error)) http.HandlerFunc {
	return func(_ http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(r.Body)
		if err != nil {
			return // the host was killed
		}
		request := P(new(Request))
		if err = proto.Unmarshal(body, request); err == nil {
			_, err = export(r.Context(), request)
		}
		if err != nil {
			t.Errorf("%s: %v", r.URL, err)
		}
	}
}

type traceReceiver struct {
	traceservice.UnimplementedTraceServiceServer
	*collector
}

func (c traceReceiver) Export(_ context.Context, req *traceservice.ExportTraceServiceRequest) (_ *traceservice.ExportTraceServiceResponse, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, from := range req.GetResourceSpans() {
		instance := lookUp(from.GetResource().GetAttributes(), "service.instance.id").GetStringValue()
		for _, scope := range from.GetScopeSpans() {
			for _, s := range scope.GetSpans() {
				c.spans = append(c.spans, span{s, instance})
			}
		}
	}
	c.raw, err = proto.MarshalOptions{}.MarshalAppend(c.raw, req)
	return new(traceservice.ExportTraceServiceResponse), err
}

type metricReceiver struct {
	metricservice.UnimplementedMetricsServiceServer
	*collector
}

func (c metricReceiver) Export(_ context.Context, req *metricservice.ExportMetricsServiceRequest) (_ *metricservice.ExportMetricsServiceResponse, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, from := range req.GetResourceMetrics() {
		instance := lookUp(from.GetResource().GetAttributes(), "service.instance.id").GetStringValue()
		for _, scope := range from.GetScopeMetrics() {
			for _, m := range scope.GetMetrics() {
				c.metrics[instance+" "+m.GetName()] = true
			}
		}
	}
	c.raw, err = proto.MarshalOptions{}.MarshalAppend(c.raw, req)
	return new(metricservice.ExportMetricsServiceResponse), err
}

func lookUp(attributes []*commonpb.KeyValue, key string) *commonpb.AnyValue {
	for _, a := range attributes {
		if a.GetKey() == key {
			return a.GetValue()
		}
	}
	return nil
}

func (s span) attribute(key string) *commonpb.AnyValue { return lookUp(s.GetAttributes(), key) }

func (s span) duration() time.Duration {
	return time.Duration(s.GetEndTimeUnixNano() - s.GetStartTimeUnixNano())
}

// label is "name@process", with "→peer" if there is one.
func (s span) label() string {
	return strings.TrimSuffix(fmt.Sprintf("%s@%s→%s", s.GetName(), s.instance, s.attribute("raft.peer").GetStringValue()), "→")
}

func (c *collector) find(keep func(span) bool) []span {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(c.spans), func(s span) bool { return !keep(s) })
}

func (c *collector) trace(id string) []span {
	return c.find(func(s span) bool { return hex.EncodeToString(s.GetTraceId()) == id })
}

// tree returns a trace as sorted lines of "parent > label". A parent that was not exported is given by its ID.
func tree(spans []span) (lines []string) {
	for _, s := range spans {
		parent := hex.EncodeToString(s.GetParentSpanId())
		if i := slices.IndexFunc(spans, func(p span) bool { return slices.Equal(p.GetSpanId(), s.GetParentSpanId()) }); i >= 0 {
			parent = spans[i].GetName()
		}
		lines = append(lines, parent+" > "+s.label())
	}
	slices.Sort(lines)
	return lines
}
