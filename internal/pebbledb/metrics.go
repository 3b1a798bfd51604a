package pebbledb

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
)

// Pebble's metrics are waited for in ticks, so that a pause of the whole process counts as only one.
const metricsTick, metricsTicks = 100 * time.Millisecond, 20

// meters is what a database keeps for its metrics.
type meters struct {
	// overdue counts the calls for Pebble's metrics that were given up on and have yet to return.
	overdue atomic.Int32

	// mu guards the rest. Pebble reports stalls under its own lock, so
	// mu is never held across a call into Pebble.
	mu         sync.Mutex
	stalls     int64
	stalled    time.Duration
	stallBegan time.Time // zero unless writes are stalled now

	registrations []metric.Registration
}

func (m *meters) beginStall() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.stallBegan.IsZero() {
		m.stalls, m.stallBegan = m.stalls+1, time.Now()
	}
}

func (m *meters) endStall() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.stallBegan.IsZero() {
		m.stalled, m.stallBegan = m.stalled+time.Since(m.stallBegan), time.Time{}
	}
}

// readStalls counts a stall that goes on with its time so far.
func (m *meters) readStalls() (count int64, total time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.stallBegan.IsZero() {
		return m.stalls, m.stalled
	}
	return m.stalls, m.stalled + time.Since(m.stallBegan)
}

func (m *meters) close() {
	m.mu.Lock()
	registrations := m.registrations
	m.mu.Unlock()
	for _, r := range registrations {
		_ = r.Unregister() // the callback does nothing from now on
	}
}

// pebbleMetrics returns nil if the database is closed or does not answer in time. Pebble
// waits for any write of its manifest, which on a frozen disk does not end.
func (db *DB) pebbleMetrics(ctx context.Context) *pebble.Metrics {
	if db.meters.overdue.Load() > 0 {
		return nil
	}
	result := make(chan *pebble.Metrics, 1)
	go func() {
		var m *pebble.Metrics
		_ = db.WhileOpen(func() error { m = db.Pebble.Metrics(); return nil }) // if it is closed, m stays nil
		result <- m
	}()
	ticker := time.NewTicker(metricsTick)
	defer ticker.Stop()
	for ticks := 0; ticks < metricsTicks && ctx.Err() == nil; ticks++ {
		select {
		case m := <-result:
			return m
		case <-ticker.C:
		}
	}
	db.meters.overdue.Add(1)
	go func() { <-result; db.meters.overdue.Add(-1) }()
	return nil
}

// Meter gives a provider the database's metrics until it is closed. They are read only
// when the provider collects them. A nil provider gets none.
func (db *DB) Meter(provider metric.MeterProvider) error {
	if provider == nil {
		return nil
	}
	meter := provider.Meter("github.com/rafthost/raft-host/store")
	var all []metric.Observable
	var errs []error
	gauge := func(name, unit, help string) metric.Int64Observable {
		g, err := meter.Int64ObservableGauge("raft_host.store."+name, metric.WithUnit(unit), metric.WithDescription(help))
		all, errs = append(all, g), append(errs, err)
		return g
	}
	counter := func(name, unit, help string) metric.Float64Observable {
		c, err := meter.Float64ObservableCounter("raft_host.store."+name, metric.WithUnit(unit), metric.WithDescription(help))
		all, errs = append(all, c), append(errs, err)
		return c
	}
	var (
		size      = gauge("size", "By", "The store's files on disk.")
		memory    = gauge("memtable.size", "By", "Memory that holds the store's changes until they are flushed.")
		debt      = gauge("compaction.debt", "By", "Bytes that compactions have yet to rewrite.")
		sublevels = gauge("sublevels", "{sublevel}", "Overlapping runs of tables in level 0. At 64, writes stall.")
		written   = counter("written", "By", "Bytes that flushes and compactions have written.")
		lookups   = counter("cache.lookups", "{lookup}", "Lookups in the block cache.")
		stalls    = counter("stalls", "{stall}", "Times that writes were stopped until flushes or compactions caught up.")
		stalled   = counter("stalled", "s", "Time for which writes were stopped.")
	)
	if err := errors.Join(errs...); err != nil {
		return err
	}
	label := func(key, value string) metric.ObserveOption {
		return metric.WithAttributes(attribute.String(key, value))
	}
	registration, err := meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		m := db.pebbleMetrics(ctx)
		count, total := db.meters.readStalls()
		o.ObserveFloat64(stalls, float64(count))
		o.ObserveFloat64(stalled, total.Seconds())
		if m == nil {
			return nil
		}
		o.ObserveInt64(size, int64(m.DiskSpaceUsage()))
		o.ObserveInt64(memory, int64(m.MemTable.Size))
		o.ObserveInt64(debt, int64(m.Compact.EstimatedDebt))
		o.ObserveInt64(sublevels, int64(m.Levels[0].Sublevels))
		var flushed, compacted uint64
		for i := range m.Levels {
			flushed, compacted = flushed+m.Levels[i].TableBytesFlushed, compacted+m.Levels[i].TableBytesCompacted
		}
		o.ObserveFloat64(written, float64(flushed), label("by", "flush"))
		o.ObserveFloat64(written, float64(compacted), label("by", "compaction"))
		o.ObserveFloat64(lookups, float64(m.BlockCache.Hits), label("result", "hit"))
		o.ObserveFloat64(lookups, float64(m.BlockCache.Misses), label("result", "miss"))
		return nil
	}, all...)
	if err == nil {
		db.meters.mu.Lock()
		defer db.meters.mu.Unlock()
		db.meters.registrations = append(db.meters.registrations, registration)
	}
	return err
}
