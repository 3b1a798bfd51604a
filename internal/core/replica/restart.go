package replica

import (
	"fmt"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// Stored is what the log says of one shard: its records, folded together.
type Stored struct {
	// Kind is that of the last record that was not an update. It is
	// codec.RecordUpdate while only updates to a dropped checkpoint were seen.
	Kind    codec.RecordKind
	Replica raft.ReplicaID
	State   raft.State
	Base    codec.Base
	Splits  []raft.Position
	Entries []raft.Entry
}

// Fold adds the shard's next record.
func (s *Stored) Fold(r *codec.Record) error {
	if r.Kind != codec.RecordUpdate {
		*s = Stored{Kind: r.Kind, Replica: r.Replica, Splits: r.Splits}
		if r.Base != nil {
			s.Base = *r.Base
		}
	}
	if s.Kind != codec.RecordCheckpoint || r.Replica != s.Replica {
		return nil
	}
	s.State = r.State
	if len(r.Entries) == 0 {
		return nil
	}
	first, base := r.Entries[0].Index, s.Base.Cut.Index
	if first <= base || first-base-1 > uint64(len(s.Entries)) {
		return fmt.Errorf("shard %d has entry %d after a log of %d to %d", r.Shard, first, base, base+uint64(len(s.Entries)))
	}
	s.Entries = append(s.Entries[:first-base-1], r.Entries...)
	return nil
}

// Restart brings a stored replica back. It opens the state machine, since one
// on disk knows how much of the log is applied. If that fails, so has the replica.
func Restart(shared *Shared, w Worker, id shard.ID, s *Stored) *Replica {
	base, state := s.Base.Cut.Index, s.State
	last := base + uint64(len(s.Entries))
	var m *Machine
	var applied uint64
	var err error
	if base != 0 {
		m = newMachine(shared, w, id, s.Replica, s.Base.Charter)
		applied, err = m.reopen(s.Base, last)
		state.Commit = max(state.Commit, applied)
	}
	r := newReplica(shared, w, id, s.Replica, raft.Stored{State: state, Base: s.Base.Cut, Splits: s.Splits, Entries: s.Entries})
	r.charter, r.machine = s.Base.Charter, m
	r.disk = checkpoint{index: base, image: s.Base.Image, claim: s.Base.Claim, replayed: last}
	if m == nil {
		return r
	}
	m.onFailure = r.fail
	switch {
	case err != nil:
		m.failed.Store(true)
		r.fail(err)
	case applied != 0:
		r.handed = applied
		m.moveTo(r.node.CutAt(applied))
		r.forgetLargeInline()
		if applied > base && s.Entries[applied-base-1].Kind == raft.EntrySplit {
			r.handSplit(s.Entries[applied-base-1], nil)
		}
	}
	return r
}

// reopen returns the index that the state machine is at, or zero if it must be
// restored from the base's image.
func (m *Machine) reopen(base codec.Base, last uint64) (applied uint64, err error) {
	if err := checkLevel(base.Cut.Config); err != nil {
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
	case applied >= base.Cut.Index:
		return applied, nil
	case base.Image.Exists():
		return 0, protect(func() error { return m.mustReserve(base.Claim) })
	case base.Cut.Position == raft.Origin:
		return raft.Origin.Index, protect(func() error { return m.mustReserve(m.claim()) })
	}
	return 0, fmt.Errorf("the state machine is at index %d, but had synced %d: its data was lost or rolled back", applied, base.Cut.Index)
}

// Purge destroys the data of a replica whose removal a restart interrupted, and
// then calls done on the worker.
func Purge(shared *Shared, w Worker, id shard.ID, s *Stored, done func(error)) {
	if s.Base.Charter.Kind == "" {
		done(nil)
		return
	}
	newMachine(shared, w, id, s.Replica, s.Base.Charter).destroy(done)
}
