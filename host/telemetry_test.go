package host_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

// An observed cluster has one provider of spans, and a reader of each host's metrics.
type observed struct {
	*hosttest.Cluster
	t        *testing.T
	spans    *tracetest.SpanRecorder
	tracer   trace.Tracer
	readers  map[string]*sdkmetric.ManualReader
	machines testmachine.Machines
}

// observe runs a test on hosts a to d, with shards from 1 up on a, b and c.
func observe(t *testing.T, shards int, test func(*testing.T, *observed)) {
	synctest.Test(t, func(t *testing.T) {
		o := &observed{t: t, spans: tracetest.NewSpanRecorder(), readers: map[string]*sdkmetric.ManualReader{}}
		provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(o.spans))
		o.tracer = provider.Tracer("test")
		o.Cluster = hosttest.New(t, hosttest.Config{
			Hosts: []string{"a", "b", "c", "d"}, Machines: o.machines.Factories(),
			Configure: func(c *host.Config) {
				o.readers[c.Name] = sdkmetric.NewManualReader()
				c.TracerProvider, c.MeterProvider = provider, sdkmetric.NewMeterProvider(sdkmetric.WithReader(o.readers[c.Name]))
			},
		})
		var specs []host.Spec
		for id := range shard.ID(shards) {
			specs = append(specs, host.Spec{ID: id + 1, Kind: testmachine.Memory, Params: testmachine.Padding(100 << 10), Voters: o.IDs("a", "b", "c")})
		}
		o.check(o.Host("a").Create(t.Context(), specs...))
		o.check(o.Host("a").Shard(1).TransferLeadership(t.Context(), o.Host("a").ID()))
		o.Host("d").Shard(1).Hint(o.Host("a").ID())
		test(t, o)
	})
}

func (o *observed) check(err error) {
	o.t.Helper()
	if err != nil {
		o.t.Fatal(err)
	}
}

// ended returns the spans so far, once the hosts have had time to emit them.
func (o *observed) ended(keep func(sdktrace.ReadOnlySpan) bool) []sdktrace.ReadOnlySpan {
	time.Sleep(5 * time.Second)
	return slices.DeleteFunc(o.spans.Ended(), func(s sdktrace.ReadOnlySpan) bool { return !keep(s) })
}

// traced runs a request under a new trace, and returns that trace's spans.
func (o *observed) traced(request func(context.Context) error) []sdktrace.ReadOnlySpan {
	o.t.Helper()
	ctx, span := o.tracer.Start(o.t.Context(), "caller")
	o.check(request(ctx))
	span.End()
	return o.ended(func(s sdktrace.ReadOnlySpan) bool { return s.SpanContext().TraceID() == span.SpanContext().TraceID() })
}

func attrOf(s sdktrace.ReadOnlySpan, key attribute.Key) string {
	set := attribute.NewSet(s.Attributes()...)
	if v, ok := set.Value(key); ok {
		return v.String()
	}
	return ""
}

// expectTree compares spans with lines of the form "parent > name@host[→peer]".
func expectTree(t *testing.T, spans []sdktrace.ReadOnlySpan, want ...string) {
	t.Helper()
	names := map[trace.SpanID]string{}
	for _, s := range spans {
		names[s.SpanContext().SpanID()] = s.Name()
	}
	var got []string
	for _, s := range spans {
		if s.Name() != "caller" {
			line := fmt.Sprintf("%s > %s@%s→%s", names[s.Parent().SpanID()], s.Name(), attrOf(s, "raft.host"), attrOf(s, "raft.peer"))
			got = append(got, strings.TrimSuffix(line, "→"))
		}
	}
	slices.Sort(got)
	if slices.Sort(want); !slices.Equal(got, want) {
		t.Errorf("the spans are\n\t%s\nwant\n\t%s", strings.Join(got, "\n\t"), strings.Join(want, "\n\t"))
	}
}

func (o *observed) metrics(name string) map[string]metricdata.Aggregation {
	var collected metricdata.ResourceMetrics
	o.check(o.readers[name].Collect(o.t.Context(), &collected))
	all := map[string]metricdata.Aggregation{}
	for _, m := range collected.ScopeMetrics[0].Metrics {
		all[m.Name] = m.Data
	}
	return all
}

// series returns a host's integer metrics, and the counts of its histograms of
// time, by name and labels.
func (o *observed) series(name string) map[string]int64 {
	all := map[string]int64{}
	for metric, data := range o.metrics(name) {
		put := func(labels attribute.Set, n int64) { all[metric+" "+labels.Encoded(attribute.DefaultEncoder())] = n }
		var points []metricdata.DataPoint[int64]
		switch data := data.(type) {
		case metricdata.Gauge[int64]:
			points = data.DataPoints
		case metricdata.Sum[int64]:
			points = data.DataPoints
		case metricdata.Histogram[float64]:
			for _, p := range data.DataPoints {
				put(p.Attributes, int64(p.Count))
			}
		}
		for _, p := range points {
			put(p.Attributes, p.Value)
		}
	}
	return all
}

func TestAForwardedWriteIsOneTraceOverAllItsHosts(t *testing.T) {
	observe(t, 1, func(t *testing.T, o *observed) {
		spans := o.traced(func(ctx context.Context) error {
			_, err := o.Host("d").Shard(1).Write(ctx, []byte("secret"))
			return err
		})
		expectTree(t, spans, "caller > write@d", "write > route@d", "write > forward@d→a", "write > queue@a", "write > leader.sync@a",
			"write > send@a→b", "write > send@a→c", "write > follower.sync@b", "write > follower.sync@c", "write > quorum@a", "write > apply@a")
		if all := fmt.Sprint(tracetest.SpanStubsFromReadOnlySpans(o.spans.Ended())); strings.Contains(all, "secret") {
			t.Errorf("the command is in a span: %s", all)
		}
		stages := o.metrics("b")["raft_host.stage.duration"].(metricdata.Histogram[float64])
		if e := stages.DataPoints[0].Exemplars; len(e) != 1 || trace.TraceID(e[0].TraceID) != spans[0].SpanContext().TraceID() {
			t.Errorf("the follower's exemplars are %v", e)
		}
	})
}

func TestReadsAreTracedWhereTheyAreServed(t *testing.T) {
	observe(t, 1, func(t *testing.T, o *observed) {
		read := func(name string, how func(host.Shard, context.Context, []byte) ([]byte, error)) []sdktrace.ReadOnlySpan {
			return o.traced(func(ctx context.Context) error {
				_, err := how(o.Host(name).Shard(1), ctx, nil)
				return err
			})
		}
		expectTree(t, read("a", host.Shard.Read), "caller > read@a", "read > route@a", "read > queue@a", "read > confirm@a", "read > query@a")
		expectTree(t, read("b", host.Shard.Read), "caller > read@b", "read > route@b", "read > forward@b→a", "read > queue@a", "read > confirm@a",
			"read > catch_up@b", "read > query@b")
		expectTree(t, read("c", host.Shard.ReadStale), "caller > read.stale@c", "read.stale > route@c", "read.stale > queue@c", "read.stale > query@c")
	})
}

func TestAChangeIsTracedByPhaseWithItsSnapshot(t *testing.T) {
	observe(t, 1, func(t *testing.T, o *observed) {
		spans := o.traced(func(ctx context.Context) error {
			return o.Host("b").Shard(1).Change(ctx, shard.Change{Voters: o.IDs("a", "b", "d")})
		})
		// The change may be asked for again while the new leader settles in.
		spans = slices.DeleteFunc(spans, func(s sdktrace.ReadOnlySpan) bool { return s.Name() == "forward" })
		expectTree(t, spans, "caller > change@b", "change > reconfigure@a",
			"reconfigure > reconfigure.catch_up@a", "reconfigure > reconfigure.joint@a", "reconfigure > reconfigure.final@a",
			"reconfigure > snapshot.send@a→d", "snapshot.send > snapshot.receive@d", "snapshot.send > snapshot.restore@d")
		sent, received := o.series("a")["raft_host.snapshot.transferred direction=sent"], o.series("d")["raft_host.snapshot.transferred direction=received"]
		if sent < 100<<10 || sent != received {
			t.Errorf("%d bytes of snapshot were sent and %d received", sent, received)
		}
	})
}

func TestAnElectionIsTracedAndCounted(t *testing.T) {
	observe(t, 1, func(t *testing.T, o *observed) {
		won := func() int64 {
			return o.series("b")["raft_host.elections outcome=won"] + o.series("c")["raft_host.elections outcome=won"]
		}
		time.Sleep(time.Second)
		crashed, before := time.Now(), won()
		o.Crash("a")
		winner := o.Leader(1)
		spans := o.ended(func(s sdktrace.ReadOnlySpan) bool {
			return s.StartTime().After(crashed) && attrOf(s, "raft.host") == winner
		})
		expectTree(t, spans, " > election@"+winner, "election > election.prevote@"+winner, "election > election.vote@"+winner)
		if won() != before+1 || o.series("b")["raft_host.peer.live peer=a"] != 0 || o.series("b")["raft_host.peer.live peer=c"] != 1 {
			t.Errorf("after %d wins, b has %v and c has %v", before, o.series("b"), o.series("c"))
		}
	})
}

func TestOnlySampledRequestsAreTracedAndFailuresGiveNoText(t *testing.T) {
	observe(t, 1, func(t *testing.T, o *observed) {
		// A first leader that reaches a host before Create does sends it a snapshot.
		o.ended(func(sdktrace.ReadOnlySpan) bool { return false })
		o.spans.Reset()
		unsampled := trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1}, SpanID: trace.SpanID{1}})
		for _, ctx := range []context.Context{t.Context(), trace.ContextWithSpanContext(t.Context(), unsampled)} {
			_, err := o.Host("b").Shard(1).Write(ctx, nil)
			o.check(err)
		}
		expectTree(t, o.ended(func(s sdktrace.ReadOnlySpan) bool { return !strings.HasPrefix(s.Name(), "election") }))
		if n := o.series("a")["raft_host.stage.duration stage=quorum"]; n != 2 {
			t.Errorf("%d of 2 untraced writes were timed", n)
		}

		o.Partition("a")
		for _, s := range o.traced(func(ctx context.Context) error {
			ctx, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
			defer cancel()
			_, _ = o.Host("a").Shard(1).Write(ctx, nil)
			return nil
		}) {
			if s.Name() == "write" && s.Status().Description == "outcome_unknown" {
				return
			}
		}
		t.Error("no write failed with the status outcome_unknown")
	})
}

func TestMetricsDoNotGrowWithTheShardsAndTheTableFindsTheSlowAndTheBusy(t *testing.T) {
	var names [][]string
	for _, shards := range []int{6, 60} {
		observe(t, shards, func(t *testing.T, o *observed) {
			const slow, busy = 2, 3
			a := o.Host("a")
			o.machines.OnApply(func(id shard.ID) error {
				if id == slow {
					time.Sleep(40 * time.Millisecond)
				}
				return nil
			})
			for id := range shard.ID(shards) {
				o.check(a.Shard(id+1).TransferLeadership(t.Context(), a.ID()))
			}
			for range 25 {
				for id := range shard.ID(shards) {
					_, err := a.Shard(id+1).WriteBatch(t.Context(), make([][]byte, map[bool]int{true: 50, false: 1}[id+1 == busy]))
					o.check(err)
				}
				time.Sleep(160 * time.Millisecond)
			}
			table, err := a.Activity(t.Context())
			o.check(err)
			busiest := slices.MaxFunc(table, func(a, b host.Activity) int { return int(a.Rate - b.Rate) })
			if len(table) != shards || table[0].Shard != slow || table[0].Apply != 40*time.Millisecond || busiest.Shard != busy || busiest.Rate != 250 {
				t.Errorf("of %d shards the slowest is %+v and the busiest %+v", len(table), table[0], busiest)
			}

			time.Sleep(2 * time.Minute)
			series := o.series("a")
			if table, err = a.Activity(t.Context()); err != nil || len(table) != 0 {
				t.Errorf("an idle host's table has %d shards, %v", len(table), err)
			}
			if series["raft_host.replicas state=asleep"] != int64(shards) || series["raft_host.requests "] < int64(25*(shards+49)) {
				t.Errorf("with %d shards: %v", shards, series)
			}
			names = append(names, slices.Sorted(maps.Keys(series)))
		})
	}
	if len(names[0]) != len(names[1]) {
		t.Errorf("6 shards have the series %q, and 60 have %q", names[0], names[1])
	}
}
