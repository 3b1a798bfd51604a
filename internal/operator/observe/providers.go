// Package observe is a host's side of telemetry: the OpenTelemetry SDK as the
// OTEL_* variables configure it, the recent spans in memory, and their gathering
// from all hosts, so that a trace can be seen with no collector.
package observe

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.opentelemetry.io/otel/attribute"
	promexporter "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/rafthost/raft-host/host"
)

// flushTimeout is all that a dead collector can add to a host's stop.
const flushTimeout = time.Second

// Telemetry is one host's providers, and what it keeps of their output.
type Telemetry struct {
	env      environment
	sampler  *sampler
	traces   *sdktrace.TracerProvider // nil when tracing is off
	metrics  *sdkmetric.MeterProvider // nil when the SDK is disabled
	registry *prometheus.Registry
	spans    *ring
	window   window
}

// Open reads the environment, and gives a host's configuration its providers. It
// dials nothing. A variable that makes no sense is logged and passed over, since
// such variables are often set for a whole fleet.
func Open(cfg *host.Config, service string, log *slog.Logger) (*Telemetry, error) {
	t := &Telemetry{env: environment{log}, registry: prometheus.NewRegistry(), spans: newRing()}
	t.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	if t.env.choice("OTEL_SDK_DISABLED", "false", "true") == "true" {
		return t, nil
	}
	ctx := context.Background()
	who, err := resource.New(ctx, resource.WithTelemetrySDK(),
		resource.WithAttributes(attribute.String("service.name", service), attribute.String("service.instance.id", cfg.Name)),
		resource.WithFromEnv())
	if err != nil {
		log.Warn("part of OTEL_RESOURCE_ATTRIBUTES is ignored", "error", err)
	}
	if err := errors.Join(t.openMetrics(ctx, who), t.openTraces(ctx, who)); err != nil {
		return nil, errors.Join(err, t.Close())
	}
	if cfg.MeterProvider = t.metrics; t.traces != nil {
		if cfg.TracerProvider = t.traces; cfg.Sample == nil {
			cfg.Sample = t.sampler.begins
		}
	}
	return t, nil
}

func (t *Telemetry) openMetrics(ctx context.Context, who *resource.Resource) error {
	scrapes, err := promexporter.New(promexporter.WithRegisterer(t.registry), promexporter.WithoutScopeInfo())
	if err != nil {
		return err
	}
	t.window.open()
	options := []sdkmetric.Option{sdkmetric.WithResource(who), sdkmetric.WithReader(scrapes), sdkmetric.WithReader(t.window.reader)}
	if protocol := t.env.protocol("METRICS"); protocol != "" {
		exporter, err := newMetricExporter(ctx, protocol)
		if err != nil {
			return err
		}
		options = append(options, sdkmetric.WithReader(sdkmetric.NewPeriodicReader(exporter)))
	}
	t.metrics = sdkmetric.NewMeterProvider(options...)
	return nil
}

func (t *Telemetry) openTraces(ctx context.Context, who *resource.Resource) error {
	if t.sampler = t.env.sampler(); t.sampler == nil {
		return nil
	}
	// The host has sampled before it starts a span, so the SDK keeps them all.
	options := []sdktrace.TracerProviderOption{
		sdktrace.WithResource(who), sdktrace.WithSampler(sdktrace.ParentBased(sdktrace.AlwaysSample())), sdktrace.WithSpanProcessor(t.spans),
	}
	if protocol := t.env.protocol("TRACES"); protocol != "" {
		exporter, err := newSpanExporter(ctx, protocol)
		if err != nil {
			return err
		}
		// The batcher drops what does not fit in its queue, and never waits.
		options = append(options, sdktrace.WithBatcher(exporter, t.env.batching()...))
	}
	t.traces = sdktrace.NewTracerProvider(options...)
	return nil
}

// Metrics serves Prometheus. The OpenMetrics format also has exemplars.
func (t *Telemetry) Metrics() http.Handler {
	return promhttp.HandlerFor(t.registry, promhttp.HandlerOpts{
		EnableOpenMetrics: true, MaxRequestsInFlight: 8, ErrorLog: slog.NewLogLogger(t.env.log.Handler(), slog.LevelWarn),
	})
}

// Close exports what is left, briefly. Failing to is no failure of the host.
func (t *Telemetry) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), flushTimeout)
	defer cancel()
	var flushing sync.WaitGroup
	flush := func(shutdown func(context.Context) error) {
		flushing.Go(func() {
			if err := shutdown(ctx); err != nil {
				t.env.log.Warn("the last telemetry was not exported", "error", err)
			}
		})
	}
	if t.traces != nil {
		flush(t.traces.Shutdown)
	}
	if t.metrics != nil {
		flush(t.metrics.Shutdown)
	}
	flushing.Wait()
	return nil
}
