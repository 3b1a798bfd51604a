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
	// detailedTraces is how many traces a second have their stages, where not all do.
	detailedTraces = 40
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
	duration := flags.Duration("duration", time.Second, "how long each setting is measured in a round")
	binary := flags.String("binary", "", binaryUsage)
	library := flags.Bool("library", false, "measure the library alone, and not the store")
	journal := flags.Bool("journal", false, "measure only what the journal of slow requests costs")
	sampling := flags.Bool("sampling", false, "measure only what sampling costs")
	return func(ctx context.Context, e *env) error {
		if *journal && *sampling {
			return errors.New("give --journal or --sampling, or neither for both")
		}
		r := &tracingRun{e, *runs, *duration, table{{"load", "tracing", "rate", "p50", "p99", "CPU", "allocations"}}, newScorecard()}
		var err error
		if !*sampling {
			err = r.journal(ctx)
		}
		if err == nil && !*journal {
			err = r.library(ctx)
		}
		if err == nil && !*library && !*journal && !e.profiled {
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

// byTurns samples each setting once in every round. The order is random, since a setting
// leaves work behind for the next.
func (r *tracingRun) byTurns(ctx context.Context, name string, l load, settings ...*setting) error {
	for range r.runs {
		for _, i := range rand.Perm(len(settings)) {
			s := settings[i]
			got, o, err := sampleLoad(ctx, l, s.client, r.duration)
			if err := errors.Join(err, o.failure); err != nil {
				return fmt.Errorf("%s, %s: %w", name, s.name, err)
			}
			r.progress("%s, %s: %s", name, s.name, perSecond(got.rate))
			s.writes.add(o)
			s.samples = append(s.samples, got)
		}
	}
	return nil
}

func (r *tracingRun) addRows(name string, settings []*setting) {
	for _, s := range settings {
		m, cpu, allocations := median(s.samples), none, none
		if s.inProcess {
			cpu, allocations = m.cpu.String(), fmt.Sprintf("%.2f", m.allocations)
		}
		r.rows.add(name, s.name, perSecond(m.rate), millis(m.p50), millis(m.p99), cpu, allocations)
	}
}

// exportingByTurns is byTurns and addRows, and fails unless something is exported meanwhile.
func (r *tracingRun) exportingByTurns(ctx context.Context, name string, l load, exports *atomic.Int64, settings ...*setting) error {
	before := exports.Load()
	if err := r.byTurns(ctx, name, l, settings...); err != nil {
		return err
	}
	r.addRows(name, settings)
	return until(ctx, 50*time.Millisecond, func() error {
		if exports.Load() == before {
			return fmt.Errorf("%s: no span was exported", name)
		}
		return nil
	})
}

// cost compares the samples of each round, so that the machine's drift cancels out.
func (r *tracingRun) cost(name string, off, on *setting, limit float64) {
	rounds := make([]int, len(on.samples))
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

// libraryLoads are those of the rows g48-sync and g48-async of compare.
var libraryLoads = []load{blocking(tracedGroups, 256), pipelined(tracedGroups, 16)}

func libraryName(l load) string { return fmt.Sprintf("library, %d in flight", l.clients*l.window) }

// journal measures clusters with the defaults against ones that keep no journal. The
// difference is far below the machine's noise, so the rounds are many and short. It is also
// below that between two like clusters, so there are several pairs, opened in either order.
func (r *tracingRun) journal(ctx context.Context) error {
	const shorter = 10
	pairs, brisk := min(r.runs, 6), *r
	brisk.runs, brisk.duration = r.runs*shorter/pairs, r.duration/shorter
	var settings [][]*setting // by load
	for range libraryLoads {
		settings = append(settings, []*setting{{name: "no journal", inProcess: true}, {name: "journal", inProcess: true}})
	}
	for pair := range pairs {
		tunes := make([]func(*host.Config), 2)
		tunes[pair%2] = func(c *host.Config) { c.SlowRequest = -1 }
		err := r.withClusters(ctx, tunes, nil, func(clusters []lent) (err error) {
			for i, l := range libraryLoads {
				for j, s := range settings[i] {
					s.client, s.writes = clusters[(pair+j)%2].client, clusters[(pair+j)%2].writes
				}
				err = errors.Join(err, brisk.byTurns(ctx, libraryName(l), l, settings[i]...))
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	for i, l := range libraryLoads {
		r.addRows(libraryName(l), settings[i])
		r.cost(libraryName(l)+": throughput lost to the journal", settings[i][0], settings[i][1], maxJournalCost)
	}
	return nil
}

// library measures three clusters: one with no providers, and two whose sampling is
// switched, of which one gives every trace its stages.
func (r *tracingRun) library(ctx context.Context) error {
	var sampling atomic.Bool
	var spans spanCounter
	traces := sdktrace.NewTracerProvider(sdktrace.WithBatcher(&spans, sdktrace.WithBatchTimeout(100*time.Millisecond)))
	provided := func(detailed int) func(*host.Config) {
		return func(c *host.Config) {
			c.TracerProvider, c.MeterProvider = traces, sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
			c.Sample, c.DetailedTraces = func(shard.ID) bool { return sampling.Load() && rand.Float64() < tracedShare }, detailed
		}
	}
	tunes := []func(*host.Config){nil, provided(detailedTraces), provided(0)}
	err := r.withClusters(ctx, tunes, nil, func(clusters []lent) error {
		on := func(cluster int, name string, sampled bool) *setting {
			return &setting{name: name, writes: clusters[cluster].writes, inProcess: true, client: func(slots int, reads bool) client {
				sampling.Store(sampled)
				return clusters[cluster].client(slots, reads)
			}}
		}
		for _, l := range libraryLoads {
			name := libraryName(l)
			usual, off, traced, detailed := on(0, "no providers", false), on(1, "off", false), on(1, fmt.Sprintf("1%%, %d a second in detail", detailedTraces), true), on(2, "1%, all in detail", true)
			if err := r.exportingByTurns(ctx, name, l, &spans.Int64, usual, off, traced, detailed); err != nil {
				return err
			}
			added := median(off.samples).allocations - median(usual.samples).allocations
			r.card.check(name+": allocations added when off", fmt.Sprintf("%.2f", added), fmt.Sprint("< ", allocationNoise), added < allocationNoise)
			r.cost(name+": throughput lost at 1%", off, detailed, maxTracingCost)
			r.cost(name+": the same, with DetailedTraces", off, traced, maxTracingCost)
		}
		return r.profileMemory()
	})
	return errors.Join(err, traces.Shutdown(context.WithoutCancel(ctx)))
}

// A lent cluster comes with the count of the writes made on it.
type lent struct {
	*ours
	writes *outcomes
}

// withClusters adds to those that are lent a cluster for each way to tune its hosts.
func (r *tracingRun) withClusters(ctx context.Context, tunes []func(*host.Config), clusters []lent, use func([]lent) error) error {
	if len(tunes) == 0 {
		return use(clusters)
	}
	e := *r.env
	e.tune = tunes[0]
	return e.withCluster(ctx, func(c *ours, writes *outcomes) error {
		return r.withClusters(ctx, tunes[1:], append(clusters, lent{c, writes}), use)
	})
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
	if err := r.exportingByTurns(ctx, name, l, &exports, off, traced); err != nil {
		return err
	}
	r.cost(name+": throughput lost at 1%", off, traced, maxTracingCost)
	return nil
}
