package telemetry

import (
	"context"
	"log/slog"
	"slices"
	"testing"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

func newRecorder(t *testing.T, c Config) *Recorder {
	c.Name = shard.HostID.String
	r, err := New(c, 1, time.Now, slog.New(slog.DiscardHandler))
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestTheHooksAllocateNothingForAnUnsampledWrite(t *testing.T) {
	for name, config := range map[string]Config{
		"off":       {},
		"journal":   {Slow: time.Hour, Heartbeat: time.Hour},
		"unsampled": {Traces: sdktrace.NewTracerProvider(), Sample: func(shard.ID) bool { return false }},
	} {
		r := newRecorder(t, config)
		// The journal allocates for each new second.
		began, reads := time.Unix(1, 0), time.Duration(0)
		r.clock = func() time.Time { reads++; return began.Add(reads) }
		w, tracer, node := r.NewShardObserver(), r.NewBatchTracer(0), Replica(idleReplica{})
		q, m, reply := &codec.Request{Shard: 1, Op: codec.OpWrite}, &codec.Message{Shard: 1}, &codec.Reply{Shard: 1}
		var stats *ShardStats
		// One run is many writes and ticks, so that a rare allocation is not rounded away.
		allocations := testing.AllocsPerRun(1, func() {
			for range 1000 {
				w.BeginTurn()
				w.Attempt(q, w.Stamp())
				timing := r.Begin(context.Background(), q.Op, q.Shard, 16)
				timing.Launch(q)
				w.Serve(&stats, q, node)
				w.EndTurn()
				tracer.Add(1, stats.Sending(m))
				tracer.Synced(tracer.Take(1), nil, 1, 2)
				w.Stepped(stats, m, node, 0)
				w.Replied(reply)
				timing.End(nil)
				w.Ended(q.Shard, q.Op, w.Stamp())
				w.Tick()
			}
		})
		if allocations != 0 || stats.Rate == 0 {
			t.Errorf("%s: %v allocations in 1,000 writes, at a rate of %v", name, allocations, stats.Rate)
		}
	}
}

func TestOnlyWritesAndReadsHaveTheirLatencyMeasured(t *testing.T) {
	reader := sdkmetric.NewManualReader()
	r := newRecorder(t, Config{Metrics: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))})
	stop := r.Start(nil)
	for op := range codec.Op(255) {
		r.Begin(t.Context(), op, 1, 0).End(nil)
	}
	stop()
	var collected metricdata.ResourceMetrics
	if err := reader.Collect(t.Context(), &collected); err != nil {
		t.Fatal(err)
	}
	var ops []string
	for _, m := range collected.ScopeMetrics[0].Metrics {
		histogram, _ := m.Data.(metricdata.Histogram[float64])
		for _, point := range histogram.DataPoints {
			if op, ok := point.Attributes.Value("op"); ok {
				ops = append(ops, op.AsString())
			}
		}
	}
	if slices.Sort(ops); !slices.Equal(ops, []string{"read", "read.stale", "write"}) {
		t.Errorf("measured %q", ops)
	}
}

func TestAStageNamesTheShardThatFilledTheSyncAheadOfIt(t *testing.T) {
	spans := tracetest.NewSpanRecorder()
	r := newRecorder(t, Config{Traces: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))})
	stop := r.Start(nil)
	batch := func(kib ...int) (records []byte) {
		for i, n := range kib {
			records = codec.AppendRecord(records, &codec.Record{Shard: shard.ID(i + 1), Entries: []raft.Entry{{Index: 1, Data: make([]byte, n<<10)}}})
		}
		return records
	}
	request := &codec.Trace{0: 1, 16: 1, 24: 1}
	tracer := r.NewBatchTracer(0)
	tracer.Add(3, WaitingRequests{{request, LeaderSync, 1, 25}})
	tracer.Synced(tracer.Take(1), batch(0, 900), 10, 20) // over before the request came
	tracer.Synced(tracer.Take(2), batch(0, 0, 500), 20, 30)
	tracer.Synced(tracer.Take(3), batch(700, 1, 2, 3, 4, 5, 6, 7, 8, 9), 30, 40)
	stop()

	if len(spans.Ended()) != 2 {
		t.Fatalf("got %d spans", len(spans.Ended()))
	}
	shared, stage := spans.Ended()[0], spans.Ended()[1]
	value := func(s sdktrace.ReadOnlySpan, key attribute.Key) attribute.Value {
		v, _ := new(attribute.NewSet(s.Attributes()...)).Value(key)
		return v
	}
	if got := value(stage, KeyNeighbour).AsInt64(); got != 3 {
		t.Errorf("the neighbour is %d", got)
	}
	if got := value(shared, KeyShards).AsInt64Slice(); !slices.Equal(got, []int64{1, 10, 9, 8, 7, 6, 5, 4}) || value(shared, KeyShardCount).AsInt64() != 10 {
		t.Errorf("the sync has the attributes %v", shared.Attributes())
	}
	if !shared.Links()[0].SpanContext.Equal(decode(request)) || !stage.Links()[0].SpanContext.Equal(shared.SpanContext()) {
		t.Errorf("the links are %v and %v", shared.Links(), stage.Links())
	}
}

func TestAStuckProviderCostsOnlyABoundedQueue(t *testing.T) {
	r := newRecorder(t, Config{Traces: sdktrace.NewTracerProvider(), Sample: func(shard.ID) bool { return true }})
	for range maxQueued + 7 {
		r.Begin(context.Background(), codec.OpWrite, 1, 0).End(nil)
	}
	if len(r.queue) != maxQueued || r.dropped.Load() != 7 {
		t.Errorf("%d are queued and %d dropped", len(r.queue), r.dropped.Load())
	}
}

func TestAFullTableKeepsTheSlowestAndTheBusiest(t *testing.T) {
	w := newRecorder(t, Config{}).NewShardObserver()
	stats := make([]*ShardStats, maxStats+1)
	for i := range stats {
		if added := w.addStats(&stats[i], shard.ID(i), false); added != (i < maxStats) {
			t.Fatalf("stats %d: added is %v", i, added)
		}
	}
	slow, busy := &stats[maxStats-1], &stats[maxStats-2]
	(*slow).Quorum, (*busy).requests = time.Second, 1000
	for range windowTicks {
		w.Tick()
	}
	if n := len(w.AppendActivity(nil)); n != maxStats/2 || *slow == nil || *busy == nil || stats[maxStats-3] != nil {
		t.Errorf("the table kept %d, the slowest as %v and the busiest as %v", n, *slow, *busy)
	}
}

func TestTheRoundTripNeedsNoAgreementOfClocksAndGapsAreLosses(t *testing.T) {
	const ms, skew = Instant(time.Millisecond), Instant(time.Hour)
	var a, b PeerStats
	var there, back codec.Beat
	a.Stamp(&there, 1000*ms)
	b.Beat(there, skew+1003*ms)
	b.Stamp(&back, skew+1080*ms)
	a.Beat(back, 1084*ms)
	if got := time.Duration(a.roundTrip.Load()).Round(time.Microsecond); got != 7*time.Millisecond {
		t.Errorf("the round trip is %v", got)
	}
	for _, pair := range [][2]uint64{{0, 5}, {5, 6}, {6, 10}, {10, 10}} {
		a.Frame(pair[0], pair[1])
	}
	if a.lost.Load() != 3 {
		t.Errorf("%d frames were lost", a.lost.Load())
	}
}

// An idleReplica neither leads nor has a log.
type idleReplica struct{ Replica }

func (idleReplica) Raft() raft.Status { return raft.Status{} }

func TestPastTheLimitASampledRequestHasOnlyItsOwnSpanButACallersTraceIsWhole(t *testing.T) {
	spans := tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	r := newRecorder(t, Config{Traces: provider, Sample: func(shard.ID) bool { return true }, Detailed: 3})
	r.clock = func() time.Time { return time.Unix(1, 0) }
	stop := r.Start(nil)
	caller, _ := provider.Tracer("test").Start(t.Context(), "caller")
	travelled := 0
	for _, ctx := range append(slices.Repeat([]context.Context{t.Context()}, 10), caller) {
		timing, q := r.Begin(ctx, codec.OpWrite, 1, 0), new(codec.Request)
		if timing.Launch(q); sampled(q.Trace) {
			travelled++
		}
		timing.End(nil)
	}
	stop()
	counts := map[string]int{}
	for _, s := range spans.Ended() {
		if counts[s.Name()]++; slices.Contains(s.Attributes(), KeyBrief.Bool(true)) {
			counts["brief"]++
		}
	}
	if counts["write"] != 11 || counts["brief"] != 7 || counts["route"] != 4 || travelled != 4 {
		t.Errorf("%d contexts went with their requests, and the spans are %v", travelled, counts)
	}
}

// recordOnly has the provider record every span and export none.
type recordOnly struct{ sdktrace.Sampler }

func (recordOnly) ShouldSample(sdktrace.SamplingParameters) sdktrace.SamplingResult {
	return sdktrace.SamplingResult{Decision: sdktrace.RecordOnly}
}

func TestASpanThatIsRecordedAndNotSampledIsEnded(t *testing.T) {
	spans := tracetest.NewSpanRecorder()
	provider := sdktrace.NewTracerProvider(sdktrace.WithSampler(recordOnly{sdktrace.NeverSample()}), sdktrace.WithSpanProcessor(spans))
	r := newRecorder(t, Config{Traces: provider, Sample: func(shard.ID) bool { return true }})
	stop := r.Start(nil)
	r.Begin(t.Context(), codec.OpWrite, 1, 0).End(nil)
	stop()
	if started, ended := len(spans.Started()), len(spans.Ended()); started != 1 || ended != 1 {
		t.Errorf("%d spans were started and %d ended, want 1 of each", started, ended)
	}
}
