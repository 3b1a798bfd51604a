package raft

import "github.com/rafthost/raft-host/shard"

// A FinalState is what one host held of a shard at the moment when it gave the whole
// shard up for good. The zero value is that of a host which never had a replica.
type FinalState struct {
	// Deleted is the highest replica ID whose log the host may have deleted earlier.
	// Nothing is known of what such a replica acknowledged.
	Deleted ReplicaID
	// Last is the end of the log, and Config the newest configuration in it, or nil.
	Last   Position
	Config *Config
}

// FinalState describes the node's log as it is now.
func (n *Node) FinalState() FinalState {
	s := FinalState{Deleted: n.self.Replica - 1, Last: n.log.lastPosition()}
	if c := n.log.Config(); c != noConfig {
		s.Config = c
	}
	return s
}

// NeverCommitsAgain reports whether the hosts that have given a shard up leave it
// without a quorum for good.
//
// It takes the configuration of the most up-to-date log, and requires every quorum of each
// of its sides to include a host whose log is known. By the argument for elections (§5.4.1)
// that log then holds every committed configuration. A configuration is appended only once
// the one before it has committed, so any other that a leader may be using is the one just
// before or after, and that needs a majority of one of the same sides.
func NeverCommitsAgain(gone map[shard.HostID]FinalState) bool {
	var newest FinalState
	for _, s := range gone {
		if s.Config != nil && s.Last.covers(newest.Last) {
			newest = s
		}
	}
	c := newest.Config
	if c == nil {
		return false
	}
	var before, after shard.Side
	for _, m := range c.Members {
		s, reported := gone[m.Host]
		remains := !reported || s.Deleted >= m.Replica
		if countSide(&before, m.Before, remains); c.Phase == shard.Joint {
			countSide(&after, m.After, remains)
		}
	}
	return !before.HasMajority() && !after.HasMajority()
}
