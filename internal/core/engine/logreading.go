package engine

import (
	"maps"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/wal"
	"github.com/rafthost/raft-host/shard"
)

const (
	// defaultShardsAtStart is twice the most shards that a key space can have.
	defaultShardsAtStart = 1 << 15
	// maxPackedBytes is the most records that a replica which is left unloaded may have.
	maxPackedBytes = 2 << 10
)

// A logReading reads the log at the start. It decodes the records of the first shards that
// it meets. Those of the others it only copies, as unloaded replicas, so that a host with
// a million shards serves within seconds.
type logReading struct {
	engine *Engine
	folder
	// again holds the shards that turned out not to suit being left unloaded. A second
	// reading decodes them.
	again map[shard.ID]bool
}

func (l *logReading) add(at wal.Batch, batch []byte) error {
	return codec.OutlineBatch(batch, func(r codec.RecordOutline, from, to int) error {
		table := &l.engine.workerFor(r.Shard).replicas.unloaded
		u := table.find(r.Shard)
		switch {
		case u != nil:
		case len(l.all) < l.engine.config.ShardsAtStart || l.all[r.Shard] != nil:
			return l.folder.add(batch, wal.Part{Batch: at, Offset: uint32(from), Bytes: uint32(to - from)})
		default:
			u = table.add(unloadedReplica{id: r.Shard, leader: -1})
		}
		if r.Kind == codec.RecordCheckpoint {
			u.checkpointSegment = uint64(at.Segment)
			delete(l.again, r.Shard)
		}
		switch held := len(u.Records()); {
		case r.Kind == codec.RecordCheckpoint && !r.NamesFile && to-from <= maxPackedBytes,
			r.Kind == codec.RecordUpdate && held > 0 && held+to-from <= maxPackedBytes:
			u.AddRecord(r.Kind, batch[from:to])
		default:
			u.Packed, l.again[r.Shard] = replica.Packed{}, true
		}
		return nil
	})
}

func (l *logReading) finish(log *wal.Log) error {
	if len(l.again) == 0 {
		return nil
	}
	for _, id := range slices.Sorted(maps.Keys(l.again)) {
		l.engine.workerFor(id).replicas.unloaded.take(id)
	}
	return log.Scan(l.all.fold(func(id shard.ID) bool { return l.again[id] }, l.memoryBytes-l.heldBytes))
}
