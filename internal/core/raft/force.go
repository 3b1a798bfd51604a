package raft

import (
	"cmp"
	"errors"
	"maps"
	"slices"

	"github.com/rafthost/raft-host/internal/core/quorum"
	"github.com/rafthost/raft-host/shard"
)

// Forcing is no part of Raft. When a quorum is gone for good, the most up-to-date survivor
// appends a configuration of the survivors alone, although it does not lead. An ordinary
// election under that configuration follows, and commits the survivor's whole log.
//
// Entries that only the lost replicas held are gone, even if they were committed. The rest
// is safe provided that no replica outside the new configuration ever runs again, and the
// caller sees to that first.

// A Survey is what one host holds of a shard.
type Survey struct {
	FinalState
	// Replica is zero if the host has none.
	Replica      ReplicaID
	Term, Commit uint64
	Failed       bool
}

// Survey describes the node as it is now.
func (n *Node) Survey() Survey {
	return Survey{FinalState: n.FinalState(), Replica: n.self.Replica, Term: n.term, Commit: n.log.commit}
}

func (s Survey) hasWorkingLog() bool { return s.Config != nil && !s.Failed }

// votesFor reports whether the host would vote, as a member, for a log that ends at last.
// A member that has yet to get its replica would.
func (s Survey) votesFor(as Member, last Position) bool {
	return s.Deleted < as.Replica && (s.Replica == 0 || s.Replica == as.Replica && !s.Failed) && last.covers(s.Last)
}

// A ForcePlan says how to bring a shard back.
type ForcePlan struct {
	// Survivor appends Config, in Term.
	Survivor shard.HostID
	Config   *Config
	Term     uint64
	// Deleted are the hosts whose replicas are not in Config, and must be deleted first.
	Deleted []shard.HostID
}

// Reasons for which a shard cannot be forced.
var (
	ErrHasQuorum  = errors.New("it still has a quorum")
	ErrNoSurvivor = errors.New("no host that answers has a working replica")
)

// PlanForce takes the surveys of all the hosts that are left. The new term is termGap past
// any that they have seen.
func PlanForce(surveys map[shard.HostID]Survey, termGap uint64) (ForcePlan, error) {
	hosts := slices.Sorted(maps.Keys(surveys))
	candidates := slices.DeleteFunc(slices.Clone(hosts), func(h shard.HostID) bool { return !surveys[h].hasWorkingLog() })
	if len(candidates) == 0 {
		return ForcePlan{}, ErrNoSurvivor
	}
	for _, h := range candidates {
		if surveys[h].Config.HasQuorum(func(m Member) bool {
			voter, answered := surveys[m.Host]
			return answered && voter.votesFor(m, surveys[h].Last)
		}) {
			return ForcePlan{}, ErrHasQuorum
		}
	}
	dropped := func(h shard.HostID, c *Config) bool { return c.dropped(Addr{surveys[h].Replica, h}) }
	best := candidates[0]
	for _, h := range candidates {
		if s, b := surveys[h], surveys[best]; !b.Last.covers(s.Last) || s.Last == b.Last && dropped(best, b.Config) {
			best = h
		}
	}
	old := surveys[best].Config
	p := ForcePlan{Survivor: best, Config: &Config{Next: old.Next, Level: old.Level}}
	p.Config.Members = []Member{{Addr{surveys[best].Replica, best}, Voter, Voter}}
	for _, h := range hosts {
		s := surveys[h]
		p.Term, p.Config.Next = max(p.Term, s.Term+termGap), max(p.Config.Next, s.Deleted+1, s.Replica+1)
		switch m, _ := old.On(h); {
		case h == best || s.Replica == 0:
		// A follower that saw an entry commit which drops the survivor would have it delete its data.
		case !s.hasWorkingLog() || m.Replica != s.Replica || dropped(best, old) || len(p.Config.Members) == quorum.MaxVoters:
			p.Deleted = append(p.Deleted, h)
		default:
			role := cmp.Or(m.Before, m.After)
			p.Config.Members = append(p.Config.Members, Member{m.Addr, role, role})
		}
	}
	// Two survivors that were forced by rival plans must not write different entries in one term.
	p.Term += uint64(surveys[best].Replica)
	return p, nil
}

// Force appends a configuration in a new term, and campaigns under it.
func (n *Node) Force(c *Config, term uint64) {
	n.enterTerm(term)
	n.vote, c.Index = n.self.Replica, n.log.Last()+1
	n.log.append(Entry{Index: c.Index, Term: term, Kind: EntryConfig, Config: c})
	n.startPreVote()
}
