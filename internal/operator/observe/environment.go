package observe

import (
	"context"
	"log/slog"
	"math"
	"math/rand/v2"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetricgrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlpmetric/otlpmetrichttp"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/propagation"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/shard"
)

// environment reads the standard variables that the SDK leaves to its user.
type environment struct{ log *slog.Logger }

func variable(name string) string { return strings.TrimSpace(os.Getenv(name)) }

func (e environment) ignore(name, wanted string) {
	e.log.Warn("ignoring a variable", "name", name, "wanted", wanted)
}

// choice returns one of the values. The first is the default.
func (e environment) choice(name string, values ...string) string {
	value := strings.ToLower(variable(name))
	if slices.Contains(values, value) {
		return value
	}
	if value != "" {
		e.ignore(name, "one of "+strings.Join(slices.DeleteFunc(slices.Clone(values), func(v string) bool { return v == "" }), ", "))
	}
	return values[0]
}

// lists reports whether a list is unset, or has an item.
func lists(name, item string) bool {
	list := strings.ToLower(variable(name))
	return list == "" || slices.Contains(strings.Split(strings.ReplaceAll(list, " ", ""), ","), item)
}

// protocol returns how "TRACES" or "METRICS" are exported, or "" if they are not.
// An exporter without a valid endpoint would dial localhost.
func (e environment) protocol(signal string) string {
	setting := func(suffix string) string {
		if own := "OTEL_EXPORTER_OTLP_" + signal + suffix; variable(own) != "" {
			return own
		}
		return "OTEL_EXPORTER_OTLP" + suffix
	}
	name := setting("_ENDPOINT")
	if variable(name) == "" || !lists("OTEL_"+signal+"_EXPORTER", "otlp") {
		return ""
	}
	if u, err := url.Parse(variable(name)); err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		e.ignore(name, "a URL that starts with http:// or https://")
		return ""
	}
	return e.choice(setting("_PROTOCOL"), "http/protobuf", "grpc")
}

// number returns a variable if it is from 1 to most, and otherwise the default.
func (e environment) number(name string, most, byDefault int) int {
	value := variable(name)
	if n, err := strconv.Atoi(value); err == nil && n >= 1 && n <= most {
		return n
	} else if value != "" {
		e.ignore(name, "a number from 1 to "+strconv.Itoa(most))
	}
	return byDefault
}

// batching reads the variables of the batch span processor, which does not check them: it
// panics at a negative size, and keeps a core busy at a delay of zero.
func (e environment) batching() []sdktrace.BatchSpanProcessorOption {
	const maxSpans = 1 << 24
	queue := e.number("OTEL_BSP_MAX_QUEUE_SIZE", maxSpans, sdktrace.DefaultMaxQueueSize)
	batch := e.number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", maxSpans, sdktrace.DefaultMaxExportBatchSize)
	if batch > queue {
		batch = min(queue, sdktrace.DefaultMaxExportBatchSize) // as the SDK does
	}
	delay := e.number("OTEL_BSP_SCHEDULE_DELAY", math.MaxInt32, sdktrace.DefaultScheduleDelay)
	return []sdktrace.BatchSpanProcessorOption{
		sdktrace.WithMaxQueueSize(queue), sdktrace.WithMaxExportBatchSize(batch), sdktrace.WithBatchTimeout(time.Duration(delay) * time.Millisecond),
	}
}

func newSpanExporter(ctx context.Context, protocol string) (sdktrace.SpanExporter, error) {
	if protocol == "grpc" {
		return otlptracegrpc.New(ctx)
	}
	return otlptracehttp.New(ctx)
}

func newMetricExporter(ctx context.Context, protocol string) (sdkmetric.Exporter, error) {
	if protocol == "grpc" {
		return otlpmetricgrpc.New(ctx)
	}
	return otlpmetrichttp.New(ctx)
}

const (
	// By default each group of shards begins a trace at most once in a pause. The
	// groups keep a flood on one shard from taking all the traces.
	pacedGroups = 16
	pacedPause  = 500 * time.Millisecond
)

// A sampler decides which requests are traced.
type sampler struct {
	paced       bool
	coolingDown [pacedGroups]atomic.Bool
	ratio       float64
	// override, unless nil, decides in the place of a caller's traceparent.
	override sdktrace.Sampler
	// propagates is false if callers' contexts are ignored.
	propagates bool
}

// sampler returns nil if nothing is ever to be traced.
func (e environment) sampler() *sampler {
	kind := e.choice("OTEL_TRACES_SAMPLER", "", "always_on", "always_off", "traceidratio",
		"parentbased_always_on", "parentbased_always_off", "parentbased_traceidratio")
	root, parentBased := strings.CutPrefix(kind, "parentbased_")
	s := &sampler{paced: kind == "", ratio: 1, propagates: lists("OTEL_PROPAGATORS", "tracecontext")}
	switch arg := variable("OTEL_TRACES_SAMPLER_ARG"); {
	case kind == "always_off":
		return nil
	case root == "always_off":
		s.ratio = 0
	case root == "traceidratio" && arg != "":
		if ratio, err := strconv.ParseFloat(arg, 64); err == nil && ratio >= 0 && ratio <= 1 {
			s.ratio = ratio
		} else {
			e.ignore("OTEL_TRACES_SAMPLER_ARG", "a number from 0 to 1")
			s.paced = true
		}
	}
	if !parentBased && !s.paced {
		s.override = sdktrace.TraceIDRatioBased(s.ratio)
	}
	return s
}

// begins is the host's Sample.
func (s *sampler) begins(id shard.ID) bool {
	if id == cluster.DirectoryID { // which every host reads in the background
		return false
	}
	if !s.paced {
		return rand.Float64() < s.ratio
	}
	coolingDown := &s.coolingDown[id%pacedGroups]
	if coolingDown.Load() || coolingDown.Swap(true) {
		return false
	}
	time.AfterFunc(pacedPause, func() { coolingDown.Store(false) })
	return true
}

// Adopt puts ctx under a caller's W3C trace context. One that is malformed is
// ignored, as the standard asks.
func (t *Telemetry) Adopt(ctx context.Context, traceparent, tracestate string) context.Context {
	s := t.sampler
	if traceparent == "" || s == nil || !s.propagates {
		return ctx
	}
	ctx = propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{"traceparent": traceparent, "tracestate": tracestate})
	if parent := trace.SpanContextFromContext(ctx); parent.IsValid() && s.override != nil {
		sampled := s.override.ShouldSample(sdktrace.SamplingParameters{ParentContext: ctx, TraceID: parent.TraceID()}).Decision == sdktrace.RecordAndSample
		ctx = trace.ContextWithRemoteSpanContext(ctx, parent.WithTraceFlags(parent.TraceFlags().WithSampled(sampled)))
	}
	return ctx
}
