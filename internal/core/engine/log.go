package engine

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/internal/core/wal"
)

// stallTicks is how long a sync may take before the host falls silent, so that
// its shards find leaders elsewhere.
const stallTicks = 3 * raft.ElectionTicks

// keptBufferBytes is the largest buffer that is kept for reuse.
const keptBufferBytes = 16 << 20

func emptiedBuffer(b []byte) []byte {
	if cap(b) > keptBufferBytes {
		return nil
	}
	return b[:0]
}

// The logWriter syncs one batch for all shards while the next fills.
type logWriter struct {
	engine                *Engine
	wal                   *wal.Log
	signal, prepareSignal runq.Signal

	mu      sync.Mutex
	filling batch
	sealDue bool

	writing batch // the stage's own, as is tracer
	tracer  *telemetry.BatchTracer
	synced  atomic.Uint64
	stalled atomic.Bool

	// These belong to Tick.
	lastSynced uint64
	waited     int
	sealed     bool
}

type batch struct {
	number uint64
	// at is set before the batch counts as synced.
	at      *wal.Batch
	records []byte
	waiters []*worker
}

func newLogWriter(e *Engine, log *wal.Log) *logWriter {
	return &logWriter{engine: e, wal: log, signal: runq.NewSignal(), prepareSignal: runq.NewSignal(), filling: batch{number: 1, at: new(wal.Batch)}, tracer: e.recorder.NewBatchTracer(0)}
}

// A slot is where records lie, or will once they are written.
type slot struct {
	batch  uint64
	at     *wal.Batch
	offset uint32
}

// append adds records to the batch that is filling. It returns their place, and an
// empty buffer in exchange.
func (l *logWriter) append(w *worker, records []byte) (_ slot, spare []byte) {
	l.engine.shared.Unsynced.Add(int64(len(records)))
	l.mu.Lock()
	b := &l.filling
	place := slot{b.number, b.at, uint32(len(b.records))}
	if len(b.records) == 0 {
		b.records, records = records, b.records
	} else {
		b.records = append(b.records, records...)
	}
	if n := len(b.waiters); n == 0 || b.waiters[n-1] != w {
		b.waiters = append(b.waiters, w)
	}
	l.tracer.Add(b.number, w.observer.Log)
	w.observer.Log = nil
	l.mu.Unlock()
	l.signal.Notify()
	return place, emptiedBuffer(records)
}

// write is the log's stage.
func (l *logWriter) write() bool {
	b := &l.writing
	l.mu.Lock()
	busy, seal := len(l.filling.waiters) > 0, l.sealDue
	l.sealDue = false
	if busy {
		*b, l.filling = l.filling, batch{l.filling.number + 1, new(wal.Batch), emptiedBuffer(b.records), b.waiters[:0]}
	}
	l.mu.Unlock()

	var err error
	began := l.engine.recorder.BeginSync()
	if busy && len(b.records) > 0 {
		*b.at, err = l.wal.Append(b.records)
	} else if seal {
		err = l.wal.Seal()
	}
	ended := l.engine.recorder.EndSync(b.records, busy)
	if err != nil {
		l.engine.Stop(fmt.Errorf("writing the log: %w", err))
	}
	if !busy || l.engine.Err() != nil {
		return false
	}
	l.engine.shared.Unsynced.Add(-int64(len(b.records)))
	l.synced.Store(b.number)
	for _, w := range b.waiters {
		w.inbox.wake()
	}
	l.report(b, began, ended)
	if l.wal.NeedsPrepare() {
		l.prepareSignal.Notify()
	}
	return true
}

// prepare is the stage that readies the next segment.
func (l *logWriter) prepare() bool {
	if !l.wal.NeedsPrepare() {
		return false
	}
	if err := l.wal.Prepare(); err != nil {
		l.engine.config.Logger.Warn("cannot prepare the next log segment", "error", err)
	}
	return true
}

// tick watches for a stalled disk, and seals the log once it is idle.
func (l *logWriter) tick() {
	synced := l.synced.Load()
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case synced != l.lastSynced:
		l.lastSynced, l.waited, l.sealed = synced, 0, false
	case len(l.filling.waiters) > 0 || l.filling.number > synced+1:
		l.waited++
	case !l.sealed:
		l.sealed, l.sealDue = true, true
		l.signal.Notify()
	}
	if stalled := l.waited >= stallTicks; l.stalled.Swap(stalled) != stalled {
		l.engine.config.Logger.Warn("the log's disk has changed state", "stalled", stalled)
	}
}
