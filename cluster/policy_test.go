package cluster

import (
	"errors"
	"testing"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/shard"
)

func TestRepairWaitsForAMoveButNotForItsMark(t *testing.T) {
	for _, c := range []struct {
		name      string
		wanted    []uint64
		committed bool
		want      error
	}{
		{"the move has yet to begin", []uint64{1, 3}, true, shard.ErrChangeUnderWay},
		{"its last entry has yet to commit", []uint64{1, 2}, false, shard.ErrChangeUnderWay},
		{"only its mark is left", []uint64{1, 2}, true, nil},
	} {
		status := shard.Status{
			Membership: shard.Membership{Phase: shard.Stable, Voters: []shard.HostID{1, 2}, Committed: c.committed},
			Members:    []shard.Progress{{Host: 2, Reachable: true}},
		}
		var h HostStatus
		h.ID, h.Live = 1, true
		for mover, p := range map[string]*directorypb.Placement{
			"the controller": {Voters: c.wanted, Moving: true},
			"an operator":    {Voters: c.wanted, Pinned: true},
		} {
			if err := checkRepair(status, p, h); !errors.Is(err, c.want) {
				t.Errorf("when %s moves the shard and %s, got %v", mover, c.name, err)
			}
		}
	}
}
