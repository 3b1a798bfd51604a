package hashiraft

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/hashicorp/raft"

	"github.com/rafthost/raft-host/host"
)

var (
	// ErrNoSnapshot refuses to import from a store that has no snapshot.
	ErrNoSnapshot = errors.New("the store has no snapshot: call Raft.Snapshot first")
	// ErrStaleSnapshot refuses to import a snapshot that lacks some of the log's commands.
	ErrStaleSnapshot = errors.New("the snapshot is older than the log: stop the writers, and call Raft.Barrier and Raft.Snapshot on the leader")
)

// Import creates a shard from the latest snapshot in a store of hashicorp/raft. The spec
// names a kind from [NewKind]. The shard's commands all get an Index above the snapshot's.
//
// The log must be that of the same server, which should be the old cluster's last leader.
// Import refuses the snapshot if that log has a later command, which would be lost. With a
// nil log, as for a snapshot from a backup, it does not check. It changes neither store.
//
// The rest is as for [host.Host.ImportSnapshot]. So it is safe to repeat with the same snapshot.
func Import(ctx context.Context, h *host.Host, spec host.Spec, snapshots raft.SnapshotStore, log raft.LogStore) error {
	if snapshots == nil {
		return ErrNoSnapshot
	}
	all, err := snapshots.List()
	if err != nil {
		return fmt.Errorf("listing the snapshots: %w", err)
	}
	if len(all) == 0 {
		return ErrNoSnapshot
	}
	// An older snapshot is no substitute for a damaged one, since no log is replayed after it.
	meta, data, err := snapshots.Open(all[0].ID)
	if err != nil {
		return fmt.Errorf("opening snapshot %s: %w", all[0].ID, err)
	}
	defer data.Close()
	if log != nil {
		if err := checkNoCommandAfter(meta.Index, log); err != nil {
			return err
		}
	}
	return h.ImportSnapshot(ctx, spec, meta.Index, &sizedReader{r: data, want: meta.Size})
}

func checkNoCommandAfter(index uint64, log raft.LogStore) error {
	last, err := log.LastIndex()
	if err != nil {
		return fmt.Errorf("reading the log: %w", err)
	}
	for i := last; i > index; i-- {
		var entry raft.Log
		if err := log.GetLog(i, &entry); err != nil {
			return fmt.Errorf("reading entry %d, which follows the snapshot of index %d: %w", i, index, err)
		}
		if entry.Type == raft.LogCommand {
			return fmt.Errorf("the snapshot has index %d, and entry %d is a command: %w", index, i, ErrStaleSnapshot)
		}
	}
	return nil
}

// A sizedReader fails at its end unless it has given the expected number of bytes.
type sizedReader struct {
	r         io.Reader
	got, want int64
}

func (s *sizedReader) Read(p []byte) (int, error) {
	n, err := s.r.Read(p)
	if s.got += int64(n); errors.Is(err, io.EOF) && s.got != s.want {
		err = fmt.Errorf("the snapshot has %d bytes, and should have %d", s.got, s.want)
	}
	return n, err
}
