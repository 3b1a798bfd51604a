package pebbledb

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
)

// meters is what a database keeps for its metrics.
type meters struct {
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
	registration, err := meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		var m *pebble.Metrics
		if db.WhileOpen(func() error { m = db.Pebble.Metrics(); return nil }) != nil {
			return nil // a closed database has no metrics
		}
		count, total := db.meters.readStalls()
		o.ObserveFloat64(stalls, float64(count))
		o.ObserveFloat64(stalled, total.Seconds())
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
