package observe

import (
	"context"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/internal/operator/insight"
)

// windowStep is the least age of the totals that a report subtracts, if it has a choice.
const windowStep = 5 * time.Second

// A window turns the host's own cumulative metrics into figures of the last few
// seconds. It moves only when it is read, so the first reading after a pause
// covers the pause.
type window struct {
	reader *sdkmetric.ManualReader // nil when the SDK is disabled

	mu           sync.Mutex
	older, newer totals
}

type totals struct {
	at       time.Time
	requests int64
	buckets  map[string][]uint64
}

func (w *window) open() {
	w.reader = sdkmetric.NewManualReader()
	w.older.at, w.newer.at = time.Now(), time.Now()
}

func labelOf(labels attribute.Set, key attribute.Key) string {
	v, _ := labels.Value(key)
	return v.AsString()
}

func (w *window) read(ctx context.Context) (insight.Host, error) {
	h := insight.Host{Answered: true, Latency: map[string]insight.Quantiles{}, Peers: map[string]insight.Peer{}}
	if w.reader == nil {
		return h, nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	var collected metricdata.ResourceMetrics
	if err := w.reader.Collect(ctx, &collected); err != nil {
		return h, err
	}
	now := totals{at: time.Now(), buckets: map[string][]uint64{}}
	var bounds []float64
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			if histogram, ok := m.Data.(metricdata.Histogram[float64]); ok {
				for _, p := range histogram.DataPoints {
					bounds = p.Bounds
					now.add(m.Name, p)
				}
			}
			readPoints(&h, &now, m)
		}
	}
	if now.at.Sub(w.newer.at) >= windowStep {
		w.older, w.newer = w.newer, now
	}
	h.Rate = float64(now.requests-w.older.requests) / max(now.at.Sub(w.older.at), time.Millisecond).Seconds()
	for name, counts := range now.buckets {
		counts = slices.Clone(counts)
		for i, n := range w.older.buckets[name] {
			counts[i] -= n
		}
		if slices.Max(counts) > 0 {
			h.Latency[name] = insight.Quantiles{P50: quantile(.5, bounds, counts), P99: quantile(.99, bounds, counts)}
		}
	}
	return h, nil
}

// add sums a histogram by operation or by stage, whatever its other labels.
func (t *totals) add(metric string, p metricdata.HistogramDataPoint[float64]) {
	name := "log.sync"
	if metric != telemetry.MetricSyncDuration {
		name = labelOf(p.Attributes, "op") + labelOf(p.Attributes, "stage")
	}
	if t.buckets[name] == nil {
		t.buckets[name] = make([]uint64, len(p.BucketCounts))
	}
	for i, n := range p.BucketCounts {
		t.buckets[name][i] += n
	}
}

func readPoints(h *insight.Host, now *totals, m metricdata.Metrics) {
	note := func(labels attribute.Set, value float64) {
		name := labelOf(labels, "peer")
		peer := h.Peers[name]
		switch m.Name {
		case telemetry.MetricRequests:
			now.requests = int64(value)
		case telemetry.MetricPeerLive:
			peer.Live = value == 1
		case telemetry.MetricFramesLost:
			peer.FramesLost = int64(value)
		case telemetry.MetricRoundTrip:
			peer.RoundTrip = time.Duration(value * float64(time.Second))
		}
		if name != "" {
			h.Peers[name] = peer
		}
	}
	switch data := m.Data.(type) {
	case metricdata.Sum[int64]:
		eachPoint(data.DataPoints, note)
	case metricdata.Gauge[int64]:
		eachPoint(data.DataPoints, note)
	case metricdata.Gauge[float64]:
		eachPoint(data.DataPoints, note)
	}
}

func eachPoint[N int64 | float64](points []metricdata.DataPoint[N], fn func(attribute.Set, float64)) {
	for _, p := range points {
		fn(p.Attributes, float64(p.Value))
	}
}

// quantile interpolates within a bucket, as Prometheus does.
func quantile(q float64, bounds []float64, counts []uint64) time.Duration {
	var rank, lower float64
	for _, n := range counts {
		rank += q * float64(n)
	}
	for i, upper := range bounds {
		n := float64(counts[i])
		if rank <= n {
			lower += (upper - lower) * rank / n
			break
		}
		rank, lower = rank-n, upper
	}
	return time.Duration(lower * float64(time.Second))
}
