package raft

import (
	"testing"

	"github.com/rafthost/raft-host/shard"
)

func TestNeverCommitsAgain(t *testing.T) {
	logOf := func(last uint64, voters ...shard.HostID) FinalState {
		c, err := FirstConfig(voters)
		if err != nil {
			t.Fatal(err)
		}
		return FinalState{Last: Position{Index: last, Term: 2}, Config: c}
	}
	old, moved := logOf(5, 1, 2, 3), logOf(9, 2, 4, 5)
	for name, test := range map[string]struct {
		gone map[shard.HostID]FinalState
		want bool
	}{
		"a majority":                            {map[shard.HostID]FinalState{1: old, 2: old}, true},
		"a minority":                            {map[shard.HostID]FinalState{1: old, 4: {}}, false},
		"no log":                                {map[shard.HostID]FinalState{1: {}, 2: {}}, false},
		"a voter that never had a replica":      {map[shard.HostID]FinalState{1: old, 2: {}}, true},
		"a voter whose log was deleted earlier": {map[shard.HostID]FinalState{1: old, 2: {Deleted: 2}}, false},
		"a majority of the earlier voters":      {map[shard.HostID]FinalState{1: old, 2: moved}, false},
		"a majority of the later voters":        {map[shard.HostID]FinalState{1: old, 2: moved, 4: moved}, true},
	} {
		if got := NeverCommitsAgain(test.gone); got != test.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
