package engine

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"path/filepath"
	"slices"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/wal"
	"github.com/rafthost/raft-host/shard"
)

const (
	// TermGap puts a recovered or imported shard's terms, which are fencing tokens, past those
	// of the elections that this host missed.
	TermGap = 1_000_000
	// newLogBatchBytes is about how much of the new log is synced at once.
	newLogBatchBytes = 4 << 20
)

// ForceNewCluster reads the log of a stopped host, and writes one in another directory in
// which that host is the only member of every shard. The shards in without are left
// out. It returns the replicas as they were, by ID.
func ForceNewCluster(fs vfs.FS, from, to string, host shard.HostID, without []shard.ID) (were []shard.Status, err error) {
	all, dir := replayed{}, filepath.Join(from, LogDir)
	if err := wal.Read(fs, dir, uint64(host), all.fold(func(shard.ID) bool { return true }, math.MaxInt64)); err != nil {
		return nil, err
	}
	log, err := wal.Open(fs, filepath.Join(to, LogDir), wal.Options{Identity: uint64(host)},
		func(wal.Batch, []byte) error { return fmt.Errorf("%s has a log already", to) })
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, log.Close()) }()
	var batch []byte
	for _, id := range slices.Sorted(maps.Keys(all)) {
		s := &all[id].Stored
		r := codec.Record{Shard: id, Replica: s.Replica, Kind: s.Kind}
		switch {
		case s.Kind == codec.RecordUpdate:
			return nil, fmt.Errorf("%s has lost the start of shard %d: recover from another host", dir, id)
		case s.Kind == codec.RecordRemoval:
			r.Snapshot = &s.Snapshot
		case s.Kind == codec.RecordCheckpoint && s.Snapshot.Meta.Index != 0:
			were = append(were, describeStored(id, host, s))
			r = alone(id, host, s)
		case s.Replica != everyReplica:
			continue // a vote or a tombstone, which bound this host only to its old peers
		}
		if slices.Contains(without, id) {
			continue
		}
		if batch = codec.AppendRecord(batch, &r); len(batch) >= newLogBatchBytes {
			if err := log.Write(batch); err != nil {
				return nil, err
			}
			batch = batch[:0]
		}
	}
	return were, log.Write(batch)
}

func describeStored(id shard.ID, host shard.HostID, s *replica.Stored) shard.Status {
	base, config := s.Snapshot.Meta.Index, s.Snapshot.Meta.Config
	for _, e := range s.Entries {
		if e.Config != nil {
			config = e.Config
		}
	}
	last := base + uint64(len(s.Entries))
	commit := min(max(s.State.Commit, base), last)
	return shard.Status{
		ID: id, Kind: s.Snapshot.Spec.Kind, Host: host, Term: s.State.Term, Last: last, Commit: commit, Membership: config.Membership(commit),
	}
}

// alone commits the whole log, since any of it may have been acknowledged. It
// replaces every configuration and not just the last, because a split that is yet
// to be applied gives its child the one before it.
func alone(id shard.ID, host shard.HostID, s *replica.Stored) codec.Record {
	self := raft.Member{Addr: raft.Addr{Replica: s.Replica, Host: host}, Before: raft.Voter, After: raft.Voter}
	only := func(c *raft.Config) *raft.Config {
		return &raft.Config{Index: c.Index, Members: []raft.Member{self}, Next: max(c.Next, s.Replica+1), Level: c.Level}
	}
	s.Snapshot.Meta.Config = only(s.Snapshot.Meta.Config)
	for i, e := range s.Entries {
		if e.Config != nil {
			s.Entries[i].Config = only(e.Config)
		}
	}
	state := raft.HardState{Term: s.State.Term + TermGap, Commit: s.Snapshot.Meta.Index + uint64(len(s.Entries))}
	return codec.Record{Shard: id, Replica: s.Replica, Kind: codec.RecordCheckpoint, State: state, Snapshot: &s.Snapshot, Entries: s.Entries}
}
