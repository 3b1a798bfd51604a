package raft

import (
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/core/quorum"
	"github.com/rafthost/raft-host/shard"
)

// MaxMembers is the most voters and learners that a change may name.
const MaxMembers = 32

// FeatureLevel is the highest level of entries that this release understands.
const FeatureLevel = 1

// A Role is a member's part in a shard.
type Role uint8

// The roles.
const (
	Absent Role = iota
	Learner
	Voter
)

// A Member has one role before the change under way and one after it. With no
// change under way the two are equal.
type Member struct {
	Addr
	Before, After Role
}

// A Config is a shard's members. It is never changed once it is in a log.
//
//	Stable    the voters decide
//	CatchUp   the voters from before decide; newcomers only learn
//	Joint     the voters from before and those from after both decide
type Config struct {
	// Index is the entry that holds the configuration.
	Index   uint64
	Phase   shard.Phase
	Hold    bool
	Members []Member
	// Next is the lowest replica ID not yet given out.
	Next ReplicaID
	// Level is the feature level that all members support.
	Level uint32
}

// Origin is where every shard's log begins. Starting past zero means that a
// replica with an empty log always needs a snapshot, which tells it what kind
// of shard it is.
var Origin = Position{Index: 1, Term: 1}

// FirstConfig returns the configuration of a new shard.
func FirstConfig(voters []shard.HostID) (*Config, error) {
	if err := checkChange(shard.Change{Voters: voters}); err != nil {
		return nil, err
	}
	c := &Config{Index: Origin.Index, Next: 1, Level: FeatureLevel, Members: make([]Member, 0, len(voters))}
	for _, h := range voters {
		c.add(h, Voter, Voter)
	}
	return c, nil
}

func checkChange(ch shard.Change) error {
	hosts := slices.Concat(ch.Voters, ch.Learners)
	switch {
	case len(ch.Voters) == 0:
		return shard.ErrNoVoters
	case len(ch.Voters) > quorum.MaxVoters || len(hosts) > MaxMembers:
		return fmt.Errorf("%w: a shard has at most %d voters and %d members", shard.ErrInvalidChange, quorum.MaxVoters, MaxMembers)
	}
	for i, h := range hosts {
		if slices.Contains(hosts[:i], h) {
			return fmt.Errorf("%w: host %v is named twice", shard.ErrInvalidChange, h)
		}
	}
	return nil
}

func (c *Config) add(h shard.HostID, before, after Role) {
	c.Members = append(c.Members, Member{Addr{c.Next, h}, before, after})
	c.Next++
}

// sides returns the sides on which m votes.
func (c *Config) sides(m Member) (s quorum.Sides) {
	if m.Before == Voter {
		s |= quorum.Old
	}
	if c.Phase == shard.Joint && m.After == Voter {
		s |= quorum.New
	}
	return s
}

// On returns the member on a host.
func (c *Config) On(h shard.HostID) (Member, bool) {
	for _, m := range c.Members {
		if m.Host == h {
			return m, true
		}
	}
	return Member{}, false
}

func (c *Config) votes(a Addr) bool {
	m, ok := c.On(a.Host)
	return ok && m.Addr == a && c.sides(m) != 0
}

// dropped reports whether a was a member once and is not now.
func (c *Config) dropped(a Addr) bool {
	m, _ := c.On(a.Host)
	return a.Replica < c.Next && m.Addr != a
}

// HasQuorum reports whether the members that pass the test are a quorum.
func (c *Config) HasQuorum(test func(Member) bool) bool {
	var t quorum.Tally
	for _, m := range c.Members {
		t.Add(c.sides(m), verdict(test(m)))
	}
	return t.Verdict() == quorum.Won
}

func verdict(yes bool) quorum.Verdict {
	if yes {
		return quorum.Won
	}
	return quorum.Lost
}

func roleIn(ch shard.Change, h shard.HostID) Role {
	switch {
	case slices.Contains(ch.Voters, h):
		return Voter
	case slices.Contains(ch.Learners, h):
		return Learner
	}
	return Absent
}

// leadsTo reports whether the members will be those of ch when any change under
// way has ended.
func (c *Config) leadsTo(ch shard.Change) bool {
	staying := 0
	for _, m := range c.Members {
		if m.After != roleIn(ch, m.Host) {
			return false
		}
		if m.After != Absent {
			staying++
		}
	}
	return staying == len(ch.Voters)+len(ch.Learners)
}

// begin returns the catch-up configuration that records ch as the target.
func (c *Config) begin(ch shard.Change) *Config {
	next := &Config{Phase: shard.CatchUp, Hold: ch.Hold, Next: c.Next, Level: c.Level}
	for _, m := range c.Members {
		next.Members = append(next.Members, Member{m.Addr, m.Before, roleIn(ch, m.Host)})
	}
	for _, h := range slices.Concat(ch.Voters, ch.Learners) {
		if _, ok := c.On(h); !ok {
			next.add(h, Absent, roleIn(ch, h))
		}
	}
	return next
}

// join returns the joint configuration that follows a catch-up.
func (c *Config) join() *Config {
	next := *c
	next.Phase = shard.Joint
	return &next
}

// finish returns the configuration of the new side alone.
func (c *Config) finish() *Config { return c.settle(func(m Member) Role { return m.After }) }

// cancel returns the configuration from before the change.
func (c *Config) cancel() *Config { return c.settle(func(m Member) Role { return m.Before }) }

func (c *Config) settle(role func(Member) Role) *Config {
	next := &Config{Next: c.Next, Level: c.Level}
	for _, m := range c.Members {
		if r := role(m); r != Absent {
			next.Members = append(next.Members, Member{m.Addr, r, r})
		}
	}
	return next
}

// Membership returns the configuration as applications see it.
func (c *Config) Membership(commit uint64) shard.Membership {
	out := shard.Membership{Index: c.Index, Committed: c.Index <= commit, Phase: c.Phase}
	out.Target.Hold = c.Hold
	for _, m := range c.Members {
		s := c.sides(m)
		if c.Phase == shard.Joint && s&quorum.Old != 0 {
			out.Outgoing = append(out.Outgoing, m.Host)
		}
		switch {
		case s == 0:
			out.Learners = append(out.Learners, m.Host)
		case c.Phase != shard.Joint || s&quorum.New != 0:
			out.Voters = append(out.Voters, m.Host)
		}
		switch {
		case c.Phase == shard.Stable:
		case m.After == Voter:
			out.Target.Voters = append(out.Target.Voters, m.Host)
		case m.After == Learner:
			out.Target.Learners = append(out.Target.Learners, m.Host)
		}
	}
	return out
}
