package engine

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/wal"
	"github.com/rafthost/raft-host/shard"
)

// segmentsPerCollection is how many segments the log grows by between collections.
const segmentsPerCollection = 8

// replayed is the log, folded by shard.
type replayed map[shard.ID]*replayedShard

type replayedShard struct {
	replica.Stored
	checkpointSegment uint64
}

// fold returns a function that adds a batch's records, for the shards that pass a test.
// Past so many bytes of entries, it leaves those that are committed on disk.
func (all replayed) fold(wanted func(shard.ID) bool, memoryBytes int64) func(wal.Batch, []byte) error {
	f := folder{all: all, memoryBytes: memoryBytes}
	return func(at wal.Batch, batch []byte) error {
		return codec.OutlineBatch(batch, func(r codec.RecordOutline, from, to int) error {
			if !wanted(r.Shard) {
				return nil
			}
			return f.add(batch, wal.Part{Batch: at, Offset: uint32(from), Bytes: uint32(to - from)})
		})
	}
}

type folder struct {
	all                    replayed
	memoryBytes, heldBytes int64
}

// add decodes the record at a part of a batch.
func (f *folder) add(batch []byte, part wal.Part) error {
	return codec.DecodeBatch(batch[part.Offset:][:part.Bytes], func(r *codec.Record) error {
		s := f.all[r.Shard]
		if s == nil {
			s = new(replayedShard)
			f.all[r.Shard] = s
		}
		if r.Kind != codec.RecordUpdate {
			s.checkpointSegment = uint64(part.Segment)
		}
		f.heldBytes -= s.Bytes()
		err := s.Fold(r, part)
		if f.heldBytes+s.Bytes() > f.memoryBytes {
			s.Trim()
		}
		f.heldBytes += s.Bytes()
		return err
	})
}

func (e *Engine) restart() error {
	c, all := &e.config, replayed{}
	if err := c.FS.MkdirAll(e.shared.ImageDir); err != nil {
		return err
	}
	dir := filepath.Join(c.Dir, LogDir)
	options := wal.Options{SegmentBytes: min(c.LogBytes/segmentsPerCollection, wal.MaxSegmentBytes), Identity: uint64(c.Host)}
	reading := logReading{engine: e, folder: folder{all: all, memoryBytes: e.shared.Retained.Share()}, again: make(map[shard.ID]bool)}
	log, err := wal.Open(c.FS, dir, options, reading.add)
	if err != nil {
		return err
	}
	err = reading.finish(log)
	e.log = newLogWriter(e, log)
	ids := slices.Sorted(maps.Keys(all))
	for _, id := range ids {
		if err == nil && all[id].Kind == codec.RecordUpdate {
			err = fmt.Errorf("%s has lost the start of shard %d: empty this host's directory and join again", dir, id)
		}
	}
	if err == nil {
		err = e.removeStrayImages(all)
	}
	if err != nil {
		_ = log.Close() // the first error is the one to report
		return err
	}
	for _, id := range ids {
		e.workerFor(id).replicas.restore(id, all[id])
	}
	for _, w := range e.workers {
		for u := range w.replicas.unloaded.all() {
			u.awaitsLoad, u.checksLeader = true, true
			w.waker.unopened.Push(u.id)
		}
		w.waker.unexamined = w.waker.unopened.Len()
		e.shared.Unopened.Add(int64(len(w.replicas.unloaded.places)))
		w.inbox.wake()
	}
	return nil
}

// removeStrayImages deletes the files that a crash left unnamed or superseded.
func (e *Engine) removeStrayImages(all replayed) error {
	names, err := e.config.FS.List(e.shared.ImageDir)
	if err != nil {
		return err
	}
	named := make(map[string]bool)
	for _, s := range all {
		named[s.Snapshot.Image.File] = true
	}
	for _, name := range names {
		if !named[name] && filepath.Ext(name) == ".snap" {
			e.shared.RemoveImage(codec.Image{File: name})
		}
	}
	return e.shared.FindRemovedCopies(names)
}

func (rs *replicaTable) restore(id shard.ID, s *replayedShard) {
	m := newManagedReplica(rs.w, id)
	if s.Kind == codec.RecordCheckpoint {
		m.Replica, m.checkpointSegment = replica.Restart(rs.w.engine.shared, &m.workerAdapter, id, &s.Stored), s.checkpointSegment
		rs.insert(m)
		rs.w.waker.wakeSoon(m)
		return
	}
	t := &tombstone{highest: s.Replica, checkpointSegment: s.checkpointSegment}
	rs.tombstones[id] = t
	if t.final() {
		rs.w.engine.removals.add(id, nil)
	}
	if s.Kind == codec.RecordRemoval {
		t.undestroyed = &s.Snapshot.Spec
		replica.DestroyStored(rs.w.engine.shared, &m.workerAdapter, id, &s.Stored, rs.onDestroyed(id, t))
	}
}
