package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"time"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

const (
	tracedGroups = 48
	tracedShare  = 0.01
	// These are the shares of throughput that the journal of slow requests and tracing may take.
	maxJournalCost, maxTracingCost = 0.02, 0.05
	// allocationNoise is how far the allocations of a write move with the size of batches.
	allocationNoise = 0.1
)

// A tracingRun is one use of the command.
type tracingRun struct {
	*env
	runs     int
	duration time.Duration
	rows     table
	card     *scorecard
}

func tracingCommand(flags *flag.FlagSet) func(context.Context, *env) error {
	runs := positiveFlag(flags, "runs", 15, "take the median of `N` rounds")
	duration := flags.Duration("duration", 500*time.Millisecond, "how long each setting is measured in a round")
	binary := flags.String("binary", "", binaryUsage)
	library := flags.Bool("library", false, "measure the library alone, and not the store")
	return func(ctx context.Context, e *env) error {
		r := &tracingRun{e, *runs, *duration, table{{"load", "tracing", "rate", "p50", "p99", "CPU", "allocations"}}, newScorecard()}
		err := r.library(ctx)
		if err == nil && !*library && !e.profiled {
			err = r.store(ctx, *binary)
		}
		if err != nil {
			return err
		}
		return r.card.printAfter(e.out, r.rows)
	}
}

// A setting is one way to run a load, and its samples.
type setting struct {
	name    string
	client  func(slots int, reads bool) client
	writes  *outcomes
	samples []sample
	// inProcess is set if the samples' CPU time covers the hosts.
	inProcess bool
}

// byTurns samples each setting once in every round, beginning with another each
// time. It fails unless something is exported meanwhile.
func (r *tracingRun) byTurns(ctx context.Context, name string, l load, exports *atomic.Int64, settings ...*setting) error {
	before := exports.Load()
	for round := range r.runs {
		for i := range settings {
			s := settings[(round+i)%len(settings)]
			got, o, err := sampleLoad(ctx, l, s.client, r.duration)
			if err := errors.Join(err, o.failure); err != nil {
				return fmt.Errorf("%s, %s: %w", name, s.name, err)
			}
			r.progress("%s, %s: %s", name, s.name, perSecond(got.rate))
			s.writes.add(o)
			s.samples = append(s.samples, got)
		}
	}
	return until(ctx, 50*time.Millisecond, func() error {
		if exports.Load() == before {
			return fmt.Errorf("%s: no span was exported", name)
		}
		return nil
	})
}

// cost compares the samples of each round, so that the machine's drift cancels out.
func (r *tracingRun) cost(name string, off, on *setting, limit float64) {
	rounds := make([]int, r.runs)
	for i := range rounds {
		rounds[i] = i
	}
	loss := medianOf(rounds, func(i int) float64 { return 1 - on.samples[i].rate/off.samples[i].rate })
	cpu := medianOf(rounds, func(i int) float64 { return float64(on.samples[i].cpu)/float64(off.samples[i].cpu) - 1 })
	got := percent(loss)
	if off.inProcess {
		got += fmt.Sprintf(" (CPU for each write %+.1f%%)", 100*cpu)
	}
	r.card.check(name, got, "< "+percent(limit), loss < limit)
}

// A spanCounter is an exporter that only counts.
type spanCounter struct{ atomic.Int64 }

func (c *spanCounter) ExportSpans(_ context.Context, spans []sdktrace.ReadOnlySpan) error {
	c.Add(int64(len(spans)))
	return nil
}

func (*spanCounter) Shutdown(context.Context) error { return nil }

// library measures three clusters: one that keeps no journal, one with the defaults and no
// providers, and one whose sampling is switched.
func (r *tracingRun) library(ctx context.Context) error {
	var sampling atomic.Bool
	var spans spanCounter
	traces := sdktrace.NewTracerProvider(sdktrace.WithBatcher(&spans, sdktrace.WithBatchTimeout(100*time.Millisecond)))
	provided := *r.env
	provided.tune = func(c *host.Config) {
		c.TracerProvider, c.MeterProvider = traces, sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
		c.Sample = func(shard.ID) bool { return sampling.Load() && rand.Float64() < tracedShare }
	}
	unrecorded := *r.env
	unrecorded.tune = func(c *host.Config) { c.SlowRequest = -1 }
	err := unrecorded.withCluster(ctx, func(bare *ours, bareWrites *outcomes) error {
		return r.withCluster(ctx, func(usual *ours, usualWrites *outcomes) error {
			return provided.withCluster(ctx, func(c *ours, writes *outcomes) error {
				switched := func(on bool) func(int, bool) client {
					return func(slots int, reads bool) client {
						sampling.Store(on)
						return c.client(slots, reads)
					}
				}
				for _, l := range []load{blocking(tracedGroups, 256), pipelined(tracedGroups, 16)} {
					err := r.libraryLoad(ctx, l, &spans.Int64,
						&setting{name: "no journal", client: bare.client, writes: bareWrites, inProcess: true},
						&setting{name: "no providers", client: usual.client, writes: usualWrites, inProcess: true},
						&setting{name: "off", client: switched(false), writes: writes, inProcess: true},
						&setting{name: "1%", client: switched(true), writes: writes, inProcess: true})
					if err != nil {
						return err
					}
				}
				return r.profileMemory()
			})
		})
	})
	return errors.Join(err, traces.Shutdown(context.WithoutCancel(ctx)))
}

func (r *tracingRun) libraryLoad(ctx context.Context, l load, exports *atomic.Int64, bare, usual, off, traced *setting) error {
	name := fmt.Sprintf("library, %d in flight", l.clients*l.window)
	if err := r.byTurns(ctx, name, l, exports, bare, usual, off, traced); err != nil {
		return err
	}
	for _, s := range []*setting{bare, usual, off, traced} {
		m := median(s.samples)
		r.rows.add(name, s.name, perSecond(m.rate), millis(m.p50), millis(m.p99), m.cpu.String(), fmt.Sprintf("%.2f", m.allocations))
	}
	r.cost(name+": throughput lost to the journal", bare, usual, maxJournalCost)
	added := median(off.samples).allocations - median(usual.samples).allocations
	r.card.check(name+": allocations added when off", fmt.Sprintf("%.2f", added), fmt.Sprint("< ", allocationNoise), added < allocationNoise)
	r.cost(name+": throughput lost at 1%", off, traced, maxTracingCost)
	return nil
}

// withCluster lends out a new cluster, and then checks its totals against the writes made.
func (e *env) withCluster(ctx context.Context, use func(*ours, *outcomes) error) error {
	return e.fresh(func(dir string) (err error) {
		c, err := startOurs(ctx, e, dir, tracedGroups)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, c.close()) }()
		var writes outcomes
		if err := use(c, &writes); err != nil {
			return err
		}
		return verify(ctx, c, writes)
	})
}

// store measures two clusters of daemons, which export OTLP to this process.
func (r *tracingRun) store(ctx context.Context, binary string) error {
	program, err := r.daemon(ctx, binary)
	if err != nil {
		return err
	}
	var exports atomic.Int64
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, req *http.Request) {
		if _, err := io.Copy(io.Discard, req.Body); err == nil {
			exports.Add(1)
		}
	}))
	defer collector.Close()
	l := blocking(10000, 512)
	l.bytes = 256
	off, traced := &setting{name: "off"}, &setting{name: "1%"}
	for s, sampler := range map[*setting]string{off: "always_off", traced: "traceidratio"} {
		e, daemons := *r.env, &store{variables: []string{
			"OTEL_TRACES_SAMPLER=" + sampler, fmt.Sprint("OTEL_TRACES_SAMPLER_ARG=", tracedShare),
			// The spans must leave during the turn that made them.
			"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=" + collector.URL + "/v1/traces", "OTEL_BSP_SCHEDULE_DELAY=100",
		}}
		defer daemons.stop()
		if e.dir, err = os.MkdirTemp(r.dir, ""); err != nil {
			return err
		}
		if err := daemons.startOurs(ctx, &e, program); err != nil {
			return err
		}
		if err := daemons.fill(ctx, l); err != nil {
			return err
		}
		s.client, s.writes = func(int, bool) client { return &storeClient{store: daemons, ctx: ctx} }, new(outcomes)
	}
	name := fmt.Sprintf("store, %d in flight", l.clients)
	if err := r.byTurns(ctx, name, l, &exports, off, traced); err != nil {
		return err
	}
	for _, s := range []*setting{off, traced} {
		m := median(s.samples)
		r.rows.add(name, s.name, perSecond(m.rate), millis(m.p50), millis(m.p99), none, none)
	}
	r.cost(name+": throughput lost at 1%", off, traced, maxTracingCost)
	return nil
}
