package engine

import (
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/wal"
)

// A logBuffer gathers a worker's records for the log, and acts on them once they are durable.
type logBuffer struct {
	w       *worker
	records []byte // those of this turn
	// waiting is what to do as records become durable, oldest first. The last
	// fresh of them are of this turn, and have no batch yet.
	waiting runq.FIFO[pendingWrite]
	fresh   int
}

type pendingWrite struct {
	slot
	replica *managedReplica
	// first is the index from which a replica's record replaces its entries, or zero.
	// bytes is the record's size, if it has any.
	first uint64
	bytes uint32
	seq   uint64
	then  func()
}

// add queues a record, and returns its size.
func (b *logBuffer) add(r *codec.Record, d pendingWrite) int64 {
	before := len(b.records)
	b.records = codec.AppendRecord(b.records, r)
	if d.first, d.offset = r.FirstReplaced(), uint32(before); len(r.Entries) > 0 {
		d.bytes = uint32(len(b.records) - before)
	}
	if d.seq != 0 || d.first != 0 || d.then != nil {
		b.waiting.Push(d)
		b.fresh++
	}
	return int64(len(b.records) - before)
}

// addEncoded queues records for which nothing waits.
func (b *logBuffer) addEncoded(records []byte) { b.records = append(b.records, records...) }

// afterSync calls fn once all that the worker has recorded so far is durable.
func (b *logBuffer) afterSync(fn func()) {
	b.waiting.Push(pendingWrite{then: fn})
	b.fresh++
}

func (b *logBuffer) flush() {
	if len(b.records) == 0 && b.fresh == 0 {
		return
	}
	var place slot
	place, b.records = b.w.engine.log.append(b.w, b.records)
	all := b.waiting.All()
	for i := len(all) - b.fresh; i < len(all); i++ {
		all[i].slot = slot{place.batch, place.at, place.offset + all[i].offset}
	}
	b.fresh = 0
}

func (b *logBuffer) noteSyncs() {
	synced := b.w.engine.log.synced.Load()
	for i := 0; b.waiting.Len() > b.fresh && b.waiting.Front().batch <= synced; i++ {
		if b.w.crowded() && i%prefetchGroup == 0 {
			b.w.flush()
			b.w.prefetchWrites(groupAt(b.waiting.All(), 0))
		}
		d := b.waiting.Pop()
		if d.first != 0 {
			d.replica.Stored(d.first, wal.Part{Batch: *d.at, Offset: d.offset, Bytes: d.bytes})
		}
		if d.seq != 0 && d.replica.Running() {
			d.replica.Synced(d.seq)
			b.w.observer.Progress(d.replica.stats, d.replica, b.w.self)
			b.w.touch(d.replica)
		}
		if d.then != nil {
			d.then()
		}
	}
}
