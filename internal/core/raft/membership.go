package raft

import (
	"fmt"

	"github.com/rafthost/raft-host/shard"
)

// A change of members is joint consensus (§6), with a phase before it in which newcomers
// catch up (thesis §4.2.1). It is three entries, each appended only once the one before
// it has committed:
//
//	catch-up   records the target, and adds the newcomers as learners
//	joint      once the new side has caught up
//	stable     the new side alone
//
// All that a leader needs to go on is in the log, so any leader finishes what
// another began.

// BeginChange starts a change. It returns the index of the configuration that
// must commit for the change to be certain. Asking for the change under way, or
// for the members that the shard has, adds nothing, so a retry is harmless.
func (n *Node) BeginChange(ch shard.Change) (uint64, error) {
	if err := checkChange(ch); err != nil {
		return 0, err
	}
	if err := n.mayReconfigure(); err != nil {
		return 0, err
	}
	c := n.log.Config()
	stable := c.Phase == shard.Stable
	switch {
	case !stable && c.leadsTo(ch) && c.Hold == ch.Hold:
		return c.Index, nil
	case !stable:
		return 0, fmt.Errorf("%w: %s", shard.ErrChangeUnderWay, describeChange(c))
	case c.leadsTo(ch):
		return c.Index, nil
	case ch.IfIndex != 0 && ch.IfIndex != c.Index:
		return 0, fmt.Errorf("%w: it is at index %d, not %d", shard.ErrMembershipChanged, c.Index, ch.IfIndex)
	case c.Index > n.log.commit:
		return 0, fmt.Errorf("%w: %s", shard.ErrChangeUnderWay, describeChange(c))
	}
	return n.appendConfig(c.begin(ch)), nil
}

// FinishChange leaves a joint configuration that is held. It returns the index
// of the final configuration.
func (n *Node) FinishChange() (uint64, error) {
	if err := n.mayReconfigure(); err != nil {
		return 0, err
	}
	switch c := n.log.Config(); {
	case c.Phase != shard.Joint:
		return 0, fmt.Errorf("%w: only a joint shard can finish a change, and this one is %v", shard.ErrWrongPhase, c.Phase)
	case c.Index > n.log.commit:
		return 0, ErrNotYet
	default:
		return n.appendConfig(c.finish()), nil
	}
}

// CancelChange gives up a change that is in catch-up. It returns the index of
// the configuration that restores the old members.
func (n *Node) CancelChange() (uint64, error) {
	if err := n.mayReconfigure(); err != nil {
		return 0, err
	}
	switch c := n.log.Config(); {
	case c.Phase != shard.CatchUp:
		return 0, fmt.Errorf("%w: a change can be cancelled only in catch-up, and this shard is %v", shard.ErrWrongPhase, c.Phase)
	case c.Index > n.log.commit:
		return 0, ErrNotYet
	default:
		return n.appendConfig(c.cancel()), nil
	}
}

func describeChange(c *Config) string {
	m := c.Membership(0)
	if c.Phase == shard.Stable {
		return fmt.Sprintf("the one to voters %v is committing at index %d", m.Voters, c.Index)
	}
	return fmt.Sprintf("the one to voters %v is in phase %v since index %d", m.Target.Voters, c.Phase, c.Index)
}

// mayReconfigure requires an entry of this term to have committed. Until then
// a rival configuration from an earlier term could still win.
func (n *Node) mayReconfigure() error {
	if err := n.Accepting(); err != nil {
		return err
	}
	if !n.committedInTerm() {
		return ErrNotYet
	}
	return nil
}

// advanceChange takes the next step of a change, but never before the present
// configuration has committed. So the old and the new voters can never decide apart (§6).
func (n *Node) advanceChange() {
	c := n.log.Config()
	if c.Index > n.log.commit {
		return
	}
	switch {
	case n.lead.sides == 0 && n.committedInTerm():
		n.stepDownAsNonVoter()
	case c.Phase == shard.Stable || n.mayReconfigure() != nil:
	case c.Phase == shard.CatchUp && n.newSideReady(c):
		n.appendConfig(c.join())
	case c.Phase == shard.Joint && !c.Hold:
		n.appendConfig(c.finish())
	}
}

// newSideReady reports whether going joint would cost no availability: every
// new voter has caught up, and so has a majority of the new side. Holding the
// catch-up entry shows that a member was alive after the change was asked for.
func (n *Node) newSideReady(c *Config) bool {
	var side shard.Side
	for _, m := range c.Members {
		f := n.lead.follower(m.Addr)
		ready := f == nil || f.match >= max(c.Index, n.lead.goal) && f.silent <= stallTicks
		if m.After == Voter && m.Before != Voter && !ready {
			return false
		}
		countSide(&side, m.After, ready)
	}
	return side.HasMajority()
}

func (n *Node) appendConfig(c *Config) uint64 {
	c.Index = n.log.Last() + 1
	n.appendOwn(Entry{Kind: EntryConfig, Config: c})
	n.trackMembers(probing)
	n.confirmReads() // a round may have been waiting for a voter that is now gone
	return c.Index
}

// trackMembers brings the leader's records in line with the configuration in
// effect. A member without one starts in the given mode.
func (n *Node) trackMembers(start mode) {
	c, l := n.log.Config(), n.lead
	followers := make([]follower, 0, len(c.Members)-1)
	l.sides = 0
	for _, m := range c.Members {
		if m.Addr == n.self {
			l.sides = c.sides(m)
			continue
		}
		f := follower{Addr: m.Addr, mode: start, next: n.log.Last() + 1, window: n.log.Last()}
		if known := l.follower(m.Addr); known != nil {
			f = *known
		} else if c.Phase == shard.CatchUp && m.Before == Absent {
			f.addedAt = c.Index
		}
		f.sides, f.newcomer = c.sides(m), m.Before == Absent
		followers = append(followers, f)
	}
	l.followers = followers
}

// commitTo raises the commit index, and acts on a configuration that commits.
func (n *Node) commitTo(index uint64) {
	if index <= n.log.commit || len(n.log.configs) == 1 {
		n.log.commit = max(n.log.commit, index)
		return
	}
	before := n.log.configAt(n.log.commit)
	n.log.commit = index
	after := n.log.configAt(n.log.commit)
	if after == before {
		return
	}
	n.removed = n.removed || after.dropped(n.self)
	if n.lead == nil {
		return
	}
	for _, m := range before.Members {
		if m.Addr != n.self && after.dropped(m.Addr) {
			n.tellRemoved(m.Addr)
		}
	}
}

// tellRemoved lets a replica delete its data. It is called only for one that a
// committed configuration has dropped, which no later leader can undo.
func (n *Node) tellRemoved(to Addr) {
	n.send(to, Message{Kind: MsgRemoved, Last: n.log.position(n.log.commit), Splits: n.log.Splits(n.log.commit)})
}

func (n *Node) onRemoved(m *Message) {
	n.removed = true
	n.commitSplits(m.Last, m.Splits)
}

// stepDownAsNonVoter ends the term of a leader that is no longer a voter, now that this has
// committed. It names a successor, to spare the shard an election timeout (§6).
func (n *Node) stepDownAsNonVoter() {
	if f := n.successor(); f != nil {
		n.sendHeartbeat(f)
		n.send(f.Addr, Message{Kind: MsgTimeoutNow})
	}
	n.stepDown()
}
