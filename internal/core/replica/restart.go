package replica

import (
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/wal"
	"github.com/rafthost/raft-host/shard"
)

// Stored is what the log says of one shard: its records, folded together.
type Stored struct {
	// Kind is that of the last record that was not an update. It is
	// codec.RecordUpdate while only updates to a dropped checkpoint were seen.
	Kind     codec.RecordKind
	Replica  raft.ReplicaID
	State    raft.HardState
	Snapshot codec.Snapshot
	Splits   []raft.Position
	// Evicted is as in [raft.Stored]. Entries follow it.
	Evicted, Entries []raft.Entry

	index logIndex
	bytes int64 // of Entries
}

// Fold adds the shard's next record, which lies at a part of the log.
func (s *Stored) Fold(r *codec.Record, at wal.Part) error {
	if r.Kind != codec.RecordUpdate {
		*s = Stored{Kind: r.Kind, Replica: r.Replica, Splits: r.Splits}
		if r.Snapshot != nil {
			s.Snapshot = *r.Snapshot
		}
	}
	if s.Kind != codec.RecordCheckpoint || r.Replica != s.Replica {
		return nil
	}
	s.State = r.State
	if len(r.Entries) == 0 {
		return nil
	}
	first, snapshot, trimmed := r.Entries[0].Index, s.Snapshot.Meta.Index, s.trimmedThrough()
	if first <= snapshot || first > s.last()+1 {
		return fmt.Errorf("shard %d has entry %d after a log of %d to %d", r.Shard, first, snapshot, s.last())
	}
	s.index.add(first, at)
	// A record may repeat entries that are committed, but never changes them.
	added := r.Entries[min(max(first, trimmed+1)-first, uint64(len(r.Entries))):]
	kept := max(first, trimmed+1) - trimmed - 1
	s.bytes += sizeOf(added) - sizeOf(s.Entries[kept:])
	s.Entries = append(s.Entries[:kept], added...)
	return nil
}

func sizeOf(entries []raft.Entry) (bytes int64) {
	for i := range entries {
		bytes += entries[i].Size()
	}
	return bytes
}

func (s *Stored) trimmedThrough() uint64 {
	if n := len(s.Evicted); n > 0 {
		return s.Evicted[n-1].Index
	}
	return s.Snapshot.Meta.Index
}

func (s *Stored) last() uint64 { return s.trimmedThrough() + uint64(len(s.Entries)) }

// Bytes returns the size of the entries in memory.
func (s *Stored) Bytes() int64 { return s.bytes }

// Trim leaves the committed entries on disk, from where the replica will read them back.
func (s *Stored) Trim() {
	n := slices.IndexFunc(s.Entries, func(e raft.Entry) bool { return e.Index > s.State.Commit })
	if n < 0 {
		n = len(s.Entries)
	}
	s.bytes -= sizeOf(s.Entries[:n])
	for _, e := range s.Entries[:n] {
		if i := len(s.Evicted) - 1; i >= 0 && s.Evicted[i].Term == e.Term && s.Evicted[i].Config == nil && s.Evicted[i].Kind != raft.EntrySplit {
			s.Evicted = s.Evicted[:i]
		}
		if e.Kind != raft.EntrySplit {
			e.Data = nil
		}
		s.Evicted = append(s.Evicted, e)
	}
	s.Entries = slices.Delete(s.Entries, 0, n)
}

// splitAt returns the entry at an index, if it is a split.
func (s *Stored) splitAt(index uint64) (raft.Entry, bool) {
	for _, entries := range [][]raft.Entry{s.Evicted, s.Entries} {
		if i := slices.IndexFunc(entries, func(e raft.Entry) bool { return e.Index == index }); i >= 0 {
			return entries[i], entries[i].Kind == raft.EntrySplit
		}
	}
	return raft.Entry{}, false
}

// Restart brings a stored replica back. It opens the state machine, since one
// on disk knows how much of the log is applied. If that fails, so has the replica.
func Restart(shared *Shared, w Worker, id shard.ID, s *Stored) *Replica {
	r := fromStored(shared, w, id, s)
	if r.machine != nil {
		applied, err := r.machine.reopen(s.Snapshot, s.last())
		r.reopened(s, applied, err, func(step func()) { step() })
	}
	return r
}

// fromStored returns a replica whose state machine, if it has a log, is yet to be opened.
func fromStored(shared *Shared, w Worker, id shard.ID, s *Stored) *Replica {
	r := &Replica{id: id, shared: shared, worker: w}
	r.startNode(s, s.State.Commit)
	r.retention.index = s.index
	r.checkpoints.index, r.checkpoints.image, r.checkpoints.claim = s.Snapshot.Meta.Index, s.Snapshot.Image, s.Snapshot.Claim
	if s.Snapshot.Meta.Index != 0 {
		r.createMachine(s.Snapshot.Spec)
	}
	return r
}

func (r *Replica) startNode(s *Stored, commit uint64) {
	stored := raft.Stored{State: s.State, Snapshot: s.Snapshot.Meta, Splits: s.Splits, Evicted: s.Evicted, Entries: s.Entries}
	stored.State.Commit, r.checkpoints.replayed = commit, commit
	r.init(raft.NewNode(nodeEnv{r.worker, r}, raft.Addr{Replica: s.Replica, Host: r.shared.Host}, uint64(r.id), stored))
}

// reopened takes the outcome of reopen. The node must not have acted since it was made.
// onMachine runs a function as the machine's next step.
func (r *Replica) reopened(s *Stored, applied uint64, err error, onMachine func(func())) {
	m := r.machine
	if applied > s.State.Commit {
		r.startNode(s, applied)
	}
	switch {
	case err != nil:
		m.failed.Store(true)
		r.fail(err)
	case applied != 0:
		meta := r.Log().MetaAt(applied)
		r.queued = applied
		onMachine(func() { m.moveTo(meta) })
		r.checkpoints.forgetLargeInline()
		if split, ok := s.splitAt(applied); ok {
			r.ensureOptional().splits.queue(split, nil)
		}
	}
}

// reopen returns the index that the state machine is at, or zero if it must be
// restored from the snapshot's image.
func (m *Machine) reopen(snapshot codec.Snapshot, last uint64) (applied uint64, err error) {
	if err := checkLevel(snapshot.Meta.Config); err != nil {
		return 0, err
	}
	err = protect(func() (err error) {
		if err = m.open(); err == nil {
			applied, err = m.loadMarks()
		}
		return err
	})
	switch {
	case err != nil:
		return 0, err
	case applied > last:
		return 0, fmt.Errorf("the state machine is at index %d, but the log ends at %d: the log was lost or rolled back", applied, last)
	case applied >= snapshot.Meta.Index:
		return applied, nil
	case snapshot.Image.Exists():
		return 0, protect(func() error { return m.reserveFor(snapshot) })
	case snapshot.Meta.Position == raft.Origin:
		return raft.Origin.Index, protect(func() error { return m.mustReserve(m.claim()) })
	}
	return 0, fmt.Errorf("the state machine is at index %d, but had synced %d: its data was lost or rolled back", applied, snapshot.Meta.Index)
}

// DestroyStored destroys the data of a replica whose removal a restart interrupted, and
// then calls done on the worker.
func DestroyStored(shared *Shared, w Worker, id shard.ID, s *Stored, done func(error)) {
	if s.Snapshot.Spec.Kind == "" {
		done(nil)
		return
	}
	newMachine(shared, w, id, s.Replica, s.Snapshot.Spec).destroy(done)
}
