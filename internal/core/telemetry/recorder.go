// Package telemetry times a sample of a host's requests, and turns the timings
// into OpenTelemetry spans and metrics.
//
// The host on which a request is made decides once whether it is timed, and
// whether it is also traced. A timed request carries a [codec.Trace] to its
// leader, and as a [codec.Mark] on to the followers. For all others the engine
// pays a nil check at each hook.
//
//	Timing   a request, on the host where it was made
//	ShardObserver    a worker's requests, elections and changes, on the serving host
//	BatchRequests    the timed requests in one sync or one frame
//
// Whatever the sample, the same hooks fill the host's [journal.Journal] with its slow
// requests and what may have delayed them. That is in slow.go and watcher.go.
//
// The hooks only note times. What they leave in a bounded queue, [Recorder.Start]'s
// goroutine hands to the providers, so no exporter can hold up a worker. The package reads
// only the clock that it is given, and nothing in it steers the engine.
package telemetry

import (
	"context"
	"iter"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/time/rate"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/shard"
)

// Scope is the instrumentation scope of every span and metric.
const Scope = "github.com/rafthost/raft-host"

// Config says where telemetry goes. With neither provider it goes nowhere.
type Config struct {
	Traces  trace.TracerProvider
	Metrics metric.MeterProvider
	// Sample, unless nil, says whether a request without a span begins a trace.
	Sample func(shard.ID) bool
	// Detailed, if positive, is how many of the traces that Sample begins in a second get
	// spans for their stages.
	Detailed int
	// Name returns a host's name. It is needed with either provider.
	Name func(shard.HostID) string
	// Slow, if positive, is the latency from which the journal keeps a request. Then
	// Heartbeat must be the time between ticks.
	Slow, Heartbeat time.Duration
}

const (
	// maxQueued bounds the timings that wait for the providers.
	maxQueued = 1 << 14
	// gatherPause lets timings pile up, so that they do not each wake a goroutine.
	gatherPause = 10 * time.Millisecond
	// eventsPerSecond bounds the traces of elections, changes and snapshots,
	// of which one host's death can cause thousands.
	eventsPerSecond = 100
	// slowRequest is the latency past which a traced request is logged.
	slowRequest = 500 * time.Millisecond
	// silentTicks is the gap in a peer's heartbeats that the journal keeps: two are missing.
	silentTicks = 5
)

// A Recorder is one host's telemetry. Its methods are safe for concurrent use.
type Recorder struct {
	config Config
	self   shard.HostID
	clock  func() time.Time
	logger *slog.Logger
	tracer trace.Tracer // nil when tracing is off
	meters *meters      // nil when metrics are off

	journal *journal.Journal // nil when none is kept
	watcher watcher
	// syncing is when the log began the write that is under way, or zero.
	syncing atomic.Int64

	events, slowLogs *rate.Limiter
	detailed         *rate.Limiter // nil when there is no limit
	pace             pace

	// SnapshotsSent and SnapshotsReceived count bytes.
	SnapshotsSent, SnapshotsReceived atomic.Int64
	requests, leaderChanges, dropped atomic.Int64

	signal runq.Signal
	mu     sync.Mutex
	queue  []func()
	names  map[shard.HostID]string
}

// New returns the recorder of a host.
func New(c Config, self shard.HostID, clock func() time.Time, logger *slog.Logger) (r *Recorder, err error) {
	r = &Recorder{
		config: c, self: self, clock: clock, logger: logger,
		events: rate.NewLimiter(eventsPerSecond, eventsPerSecond), slowLogs: rate.NewLimiter(1, 5),
		signal: runq.NewSignal(), names: make(map[shard.HostID]string),
	}
	if c.Detailed > 0 {
		r.detailed = rate.NewLimiter(rate.Limit(c.Detailed), c.Detailed)
	}
	if c.Slow > 0 {
		r.journal = journal.New(c.Slow, silentTicks*c.Heartbeat)
		r.watcher.recorder, r.watcher.signal, r.watcher.calls = r, runq.NewSignal(), make(map[shard.ID]*watchedCall)
	}
	if c.Traces != nil {
		r.tracer = c.Traces.Tracer(Scope)
	}
	if c.Metrics != nil {
		r.meters, err = newMeters(c.Metrics.Meter(Scope))
	}
	return r, err
}

// An Instant is a time in nanoseconds since 1970. Zero means not yet.
type Instant = int64

// Now reads the clock.
func (r *Recorder) Now() Instant { return r.clock().UnixNano() }

// between is never negative, though the clock may be set back.
func between(start, end Instant) time.Duration { return time.Duration(max(0, end-start)) }

// later has emit run on the recorder's goroutine, unless too much is waiting.
func (r *Recorder) later(emit func()) {
	if r.tracer == nil && r.meters == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	switch len(r.queue) {
	case maxQueued:
		r.dropped.Add(1)
		return
	case 0:
		r.signal.Notify()
	}
	r.queue = append(r.queue, emit)
}

// Start begins handing timings to the providers, and watching the state machines for the
// journal. Stop hands over the last of the timings.
func (r *Recorder) Start(machines iter.Seq[MachineCall]) (stop func()) {
	var running sync.WaitGroup
	stopped := make(chan struct{})
	running.Go(func() { r.run(stopped) })
	if r.journal != nil {
		running.Go(func() { r.watcher.run(machines, stopped) })
	}
	return func() {
		close(stopped)
		running.Wait()
	}
}

func (r *Recorder) run(stop <-chan struct{}) {
	var batch []func()
	for running := true; running; {
		select {
		case <-r.signal:
			select {
			case <-time.After(gatherPause):
			case <-stop:
			}
		case <-stop:
			running = false
		}
		r.mu.Lock()
		batch, r.queue = r.queue, batch[:0]
		r.mu.Unlock()
		for _, emit := range batch {
			emit()
		}
		clear(batch)
	}
}

// name returns a host's name, which never changes once it is known.
func (r *Recorder) name(id shard.HostID) string {
	r.mu.Lock()
	name, known := r.names[id]
	r.mu.Unlock()
	if known {
		return name
	}
	if name = r.config.Name(id); name == "" {
		return id.String()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.names[id] = name
	return name
}

// log writes a line that names the trace in ctx.
func (r *Recorder) log(ctx context.Context, level slog.Level, message string, attrs ...slog.Attr) {
	if sc := trace.SpanContextFromContext(ctx); sc.IsSampled() {
		r.logger.LogAttrs(ctx, level, message, append(attrs, slog.String("trace_id", sc.TraceID().String()))...)
	}
}
