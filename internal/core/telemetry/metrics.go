package telemetry

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// The metrics that the daemon reads back for its console.
const (
	MetricRequestDuration = "raft_host.request.duration"
	MetricStageDuration   = "raft_host.stage.duration"
	MetricSyncDuration    = "raft_host.log.sync.duration"
	MetricRequests        = "raft_host.requests"
	MetricRoundTrip       = "raft_host.peer.round_trip"
	MetricFramesLost      = "raft_host.peer.frames.lost"
	MetricPeerLive        = "raft_host.peer.live"
)

var (
	secondBuckets = []float64{
		10e-6, 25e-6, 50e-6, 100e-6, 250e-6, 500e-6, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10,
	}
	byteBuckets = []float64{64, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20}
)

// meters are a host's instruments. None has a label for the shard.
type meters struct {
	meter                   metric.Meter
	requests, stages, syncs metric.Float64Histogram
	batches, frames         metric.Int64Histogram
	elections               metric.Int64Counter
	byStage                 [Stages][]metric.RecordOption
	byOp                    [codec.OpReadStale + 1][]metric.RecordOption
	errs                    []error
}

// made notes an instrument's error, for one check after many.
func made[T any](instrument T, err error) func(*meters) T {
	return func(m *meters) T {
		m.errs = append(m.errs, err)
		return instrument
	}
}

func label(key, value string) metric.MeasurementOption {
	return metric.WithAttributes(attribute.String(key, value))
}

func newMeters(meter metric.Meter) (*meters, error) {
	m := &meters{meter: meter}
	seconds := func(name, help string) metric.Float64Histogram {
		return made(meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(help), metric.WithExplicitBucketBoundaries(secondBuckets...)))(m)
	}
	bytes := func(name, help string) metric.Int64Histogram {
		return made(meter.Int64Histogram(name, metric.WithUnit("By"), metric.WithDescription(help), metric.WithExplicitBucketBoundaries(byteBuckets...)))(m)
	}
	m.requests = seconds(MetricRequestDuration, "Latency of a sample of the requests made on this host.")
	m.stages = seconds(MetricStageDuration, "Latency of each stage of a sample of requests.")
	m.syncs = seconds(MetricSyncDuration, "Time to write and sync one batch of the log.")
	m.batches = bytes("raft_host.log.batch.size", "Size of the batches of the log.")
	m.frames = bytes("raft_host.frame.size", "Size of a sample of the frames of entries and requests.")
	m.elections = made(meter.Int64Counter("raft_host.elections", metric.WithDescription("Campaigns that this host's replicas have ended.")))(m)
	// A series that begins at zero lets an alert see the first increase.
	for _, outcome := range []string{"won", "lost"} {
		m.elections.Add(context.Background(), 0, label("outcome", outcome))
	}
	for s := range Stages {
		m.byStage[s] = []metric.RecordOption{label("stage", s.String())}
	}
	for op := range m.byOp {
		m.byOp[op] = []metric.RecordOption{label("op", opNames[codec.Op(op)])}
	}
	return m, errors.Join(m.errs...)
}

// PeerStats is what a host measures of its traffic with one peer.
type PeerStats struct {
	roundTrip      atomic.Int64
	received, lost atomic.Int64
	// lead is the peer's clock at its last heartbeat, less ours on its arrival.
	lead atomic.Int64
}

// Stamp fills in an outgoing heartbeat's times. The echo is the time of the
// peer's last heartbeat, moved on by how long that has been held here, so the
// round trip needs no agreement between the clocks.
func (p *PeerStats) Stamp(b *codec.Beat, now Instant) {
	if b.Sent = now; p.lead.Load() != 0 {
		b.Echo = now + p.lead.Load()
	}
}

// Beat takes a heartbeat from the peer. Calls must not overlap.
func (p *PeerStats) Beat(b codec.Beat, now Instant) {
	if b.Sent != 0 {
		p.lead.Store((b.Sent - now) | 1)
	}
	if b.Echo != 0 {
		sample, old := int64(between(b.Echo, now)), p.roundTrip.Load()
		if old != 0 {
			sample = old + (sample-old)/4
		}
		p.roundTrip.Store(sample)
	}
}

// Frame takes the sequence number of a frame from the peer, and that of the one
// before it on its lane, or zero.
func (p *PeerStats) Frame(previous, sequence uint64) {
	p.received.Add(1)
	if previous != 0 && sequence > previous+1 {
		p.lost.Add(int64(sequence - previous - 1))
	}
}

// A Reading is the state of a host when its metrics are collected.
type Reading struct {
	// Queues holds bytes, and Replicas counts, by their labels.
	Queues, Replicas map[string]int64
	LogBytes         int64
	// DiskFree and DiskBytes are of the data directory's file system. The size is zero if it is unknown.
	DiskFree, DiskBytes int64
	Peers               []PeerReading
	// Level is the cluster's, and Hosts counts its members.
	Level uint32
	Hosts map[Build]int64
}

// A Build is what a host runs.
type Build struct {
	Version  string
	MaxLevel uint32
}

// A PeerReading is part of a [Reading].
type PeerReading struct {
	ID          shard.HostID
	Live        bool
	QueuedBytes int64
	Stats       *PeerStats
}

// Observe has read called whenever metrics are collected, and at no other time,
// until stop is called. It cannot fail, since the SDK exports nothing at all from a
// collection in which one callback has failed.
func (r *Recorder) Observe(read func(context.Context) Reading) (stop func() error, err error) {
	m := r.meters
	if m == nil {
		return func() error { return nil }, nil
	}
	var all []metric.Observable
	gauge := func(name, unit, help string) metric.Int64Observable {
		g := made(m.meter.Int64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(help)))(m)
		all = append(all, g)
		return g
	}
	counter := func(name, unit, help string) metric.Int64Observable {
		c := made(m.meter.Int64ObservableCounter(name, metric.WithUnit(unit), metric.WithDescription(help)))(m)
		all = append(all, c)
		return c
	}
	var (
		requests  = counter(MetricRequests, "{request}", "Requests made on this host.")
		leaders   = counter("raft_host.leader.changes", "{change}", "Times that a replica here has learnt of a new leader.")
		snapshots = counter("raft_host.snapshot.transferred", "By", "Bytes of snapshots sent to peers and received from them.")
		dropped   = counter("raft_host.telemetry.dropped", "{timing}", "Timings dropped because their queue was full.")
		replicas  = gauge("raft_host.replicas", "{replica}", "This host's replicas, by states that overlap.")
		queues    = gauge("raft_host.queue.size", "By", "Bytes held against each of the host's bounds.")
		logSize   = gauge("raft_host.log.size", "By", "The live part of the log on disk.")
		diskFree  = gauge("raft_host.disk.free", "By", "Free space on the data directory's file system.")
		diskSize  = gauge("raft_host.disk.size", "By", "Size of the data directory's file system.")
		slow      = counter("raft_host.slow_requests", "{request}", "Reads and writes made on this host that were slow, and slow waits for locks.")
		paused    = made(m.meter.Float64ObservableCounter("raft_host.paused", metric.WithUnit("s"), metric.WithDescription("Time in which the process was found paused, or short of processors.")))(m)
		level     = gauge("raft_host.cluster.level", "{level}", "The cluster's level, as stored on this host.")
		hosts     = gauge("raft_host.cluster.hosts", "{host}", "The cluster's hosts, by what they run.")
		live      = gauge(MetricPeerLive, "{peer}", "1 if the peer was heard within the election timeout.")
		queued    = gauge("raft_host.peer.queue.size", "By", "Bytes of frames that wait for the peer.")
		received  = counter("raft_host.peer.frames.received", "{frame}", "Frames that came from the peer.")
		lost      = counter(MetricFramesLost, "{frame}", "Frames that the peer sent and that never came.")
		roundTrip = made(m.meter.Float64ObservableGauge(MetricRoundTrip, metric.WithUnit("s"), metric.WithDescription("Smoothed round trip of heartbeats.")))(m)
	)
	if err := errors.Join(m.errs...); err != nil {
		return nil, err
	}
	registration, err := m.meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		reading := read(ctx)
		o.ObserveInt64(requests, r.requests.Load())
		o.ObserveInt64(leaders, r.leaderChanges.Load())
		o.ObserveInt64(dropped, r.dropped.Load())
		o.ObserveInt64(snapshots, r.SnapshotsSent.Load(), label("direction", "sent"))
		o.ObserveInt64(snapshots, r.SnapshotsReceived.Load(), label("direction", "received"))
		o.ObserveInt64(logSize, reading.LogBytes)
		if reading.DiskBytes > 0 {
			o.ObserveInt64(diskFree, reading.DiskFree)
			o.ObserveInt64(diskSize, reading.DiskBytes)
		}
		if r.journal != nil {
			totals := r.journal.Totals()
			o.ObserveInt64(slow, totals.SlowRequests)
			o.ObserveFloat64(paused, totals.Paused.Seconds())
		}
		o.ObserveInt64(level, int64(reading.Level))
		for b, n := range reading.Hosts {
			o.ObserveInt64(hosts, n, metric.WithAttributes(attribute.String("version", b.Version), attribute.Int("max_level", int(b.MaxLevel))))
		}
		for state, n := range reading.Replicas {
			o.ObserveInt64(replicas, n, label("state", state))
		}
		for queue, n := range reading.Queues {
			o.ObserveInt64(queues, n, label("queue", queue))
		}
		for _, p := range reading.Peers {
			peer, up := label("peer", r.name(p.ID)), int64(0)
			if p.Live {
				up = 1
				o.ObserveFloat64(roundTrip, time.Duration(p.Stats.roundTrip.Load()).Seconds(), peer)
			}
			o.ObserveInt64(live, up, peer)
			o.ObserveInt64(queued, p.QueuedBytes, peer)
			o.ObserveInt64(received, p.Stats.received.Load(), peer)
			o.ObserveInt64(lost, p.Stats.lost.Load(), peer)
		}
		return nil
	}, append(all, roundTrip, paused)...)
	if err != nil {
		return nil, err
	}
	return registration.Unregister, nil
}
