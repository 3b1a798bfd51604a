package raft

import (
	"errors"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/shard"
)

func TestPlansToForce(t *testing.T) {
	first, _ := FirstConfig([]shard.HostID{1, 2, 3})
	joint := first.begin(shard.Change{Voters: []shard.HostID{4, 5, 6}}).join()
	holds := func(r ReplicaID, c *Config, index, term uint64) Survey {
		return Survey{FinalState: FinalState{Deleted: r - 1, Last: Position{index, term}, Config: c}, Replica: r, Term: term}
	}
	gone := func(r ReplicaID) Survey { return Survey{FinalState: FinalState{Deleted: r}} }
	type hosts = []shard.HostID
	for name, c := range map[string]struct {
		surveys         map[shard.HostID]Survey
		voters, deleted hosts
		err             error
	}{
		"a voter that never got its replica can still vote": {
			surveys: map[shard.HostID]Survey{1: holds(1, first, 5, 2), 2: {}}, err: ErrHasQuorum},
		"one that has deleted its replica cannot": {
			surveys: map[shard.HostID]Survey{1: holds(1, first, 5, 2), 2: gone(40)}, voters: hosts{1}},
		"two that lack the joint entry can overwrite it": {
			surveys: map[shard.HostID]Survey{1: holds(1, joint, 6, 2), 2: holds(2, first, 4, 2), 3: holds(3, first, 4, 2)}, err: ErrHasQuorum},
		"one that lacks it cannot": {
			surveys: map[shard.HostID]Survey{1: holds(1, first, 4, 2), 2: holds(2, joint, 6, 2)}, voters: hosts{2, 1}},
		"a later term beats a longer log": {
			surveys: map[shard.HostID]Survey{1: holds(1, joint, 9, 2), 4: holds(4, joint, 7, 3)}, voters: hosts{4, 1}},
		"a member is preferred to an equal that is leaving": {
			surveys: map[shard.HostID]Survey{1: holds(1, joint.finish(), 9, 2), 4: holds(4, joint.finish(), 9, 2)}, voters: hosts{4}, deleted: hosts{1}},
		"a survivor that is leaving goes on alone": {
			surveys: map[shard.HostID]Survey{1: holds(1, joint.finish(), 9, 2), 4: holds(4, joint, 8, 2)}, voters: hosts{1}, deleted: hosts{4}},
		"no log": {surveys: map[shard.HostID]Survey{1: {Replica: 1}}, err: ErrNoSurvivor},
	} {
		p, err := PlanForce(c.surveys, 100)
		if err != nil || c.err != nil {
			if !errors.Is(err, c.err) {
				t.Errorf("%s: got %v, want %v", name, err, c.err)
			}
			continue
		}
		if voters := p.Config.Membership(0).Voters; p.Survivor != c.voters[0] || !slices.Equal(voters, c.voters) || !slices.Equal(p.Deleted, c.deleted) {
			t.Errorf("%s: the voters are %v, and %v are deleted", name, voters, p.Deleted)
		}
		for _, s := range c.surveys {
			if p.Config.Next <= max(s.Replica, s.Deleted) || p.Term < s.Term+100 {
				t.Errorf("%s: replica ID %d or term %d may have been used", name, p.Config.Next, p.Term)
			}
		}
	}
}
