package raft

import (
	"github.com/rafthost/raft-host/internal/core/quorum"
	"github.com/rafthost/raft-host/shard"
)

// leadership is the state that only a leader has.
type leadership struct {
	// followers has one record for each other member.
	followers []follower
	// sides are those on which the leader itself votes: none, once it is removed.
	sides quorum.Sides
	// start is the entry that opened this term.
	start uint64
	// recent is the commit index of one tick ago, which a follower must hold to
	// be handed leadership for balance.
	recent uint64
	// goal is what a member must hold to count as caught up. It stands still for
	// an election timeout, so that a distant member can reach it under load.
	goal      uint64
	goalTicks int
	// idle counts the ticks since the last entry, read or waking.
	idle int
	// freeRound is the first round of heartbeats to have said that every member holds the log,
	// since a follower was told to sleep while one did not. It is zero until then.
	freeRound uint64

	reads    reads
	transfer transfer
}

// becomeLeader appends an empty entry, so that the leader learns what is committed (§8).
func (n *Node) becomeLeader() {
	start := n.log.Last() + 1
	n.campaign, n.leader, n.leaderlessTimeouts = nil, n.self, 0
	n.lead = &leadership{start: start, recent: start, goal: start}
	n.trackMembers(streaming)
	n.appendOwn(Entry{Kind: EntryEmpty})
}

// committedInTerm reports whether the leader has committed an entry of its own
// term, and so knows everything that was committed before it.
func (n *Node) committedInTerm() bool { return n.log.commit >= n.lead.start }

// Accepting returns nil if Propose would succeed.
func (n *Node) Accepting() error {
	switch {
	case n.lead == nil:
		return ErrNotLeader
	case n.lead.transfer.to != Addr{}:
		return ErrNotYet
	}
	return nil
}

// Propose appends an entry, which keeps data, and returns its index.
func (n *Node) Propose(kind EntryKind, data []byte) (uint64, error) {
	if err := n.Accepting(); err != nil {
		return 0, err
	}
	return n.appendOwn(Entry{Kind: kind, Data: data}), nil
}

func (n *Node) appendOwn(e Entry) uint64 {
	n.wake()
	n.lead.idle = 0
	e.Index, e.Term = n.log.Last()+1, n.term
	n.log.append(e)
	return e.Index
}

// Flush sends what has piled up since the last call: a leader's entries and
// read round, or a follower's acknowledgement.
func (n *Node) Flush() {
	if n.lead == nil {
		n.acknowledge()
		return
	}
	newRound := n.lead.reads.open()
	for i := range n.lead.followers {
		f := &n.lead.followers[i]
		if !n.addressable(f) {
			continue
		}
		n.replicate(f)
		if newRound && f.sides != 0 || f.told < f.awaits && n.commitFor(f) >= f.awaits {
			n.sendHeartbeat(f)
		}
	}
	if newRound {
		n.confirmReads()
	}
}

// addressable reports whether to send to a follower at all. A newcomer is left
// alone until the entry that names it commits, so that a replica ID which is
// overwritten and given out again has never come to life.
func (n *Node) addressable(f *follower) bool {
	return f.addedAt <= n.log.commit && n.live(f.Host)
}

// tickLeader steps down if no quorum has answered for an election timeout (thesis §6.2).
func (n *Node) tickLeader() {
	l := n.lead
	for i := range l.followers {
		l.followers[i].silent++
	}
	if !n.log.Config().HasQuorum(func(m Member) bool { return n.answers(m.Addr) }) {
		n.stepDown()
		return
	}
	n.tickTransfer()
	n.advanceChange()
	l.recent = max(l.recent, n.log.commit)
	if l.goalTicks++; l.goalTicks == ElectionTicks {
		l.goal, l.goalTicks = l.recent, 0
	}
	if l.idle++; l.idle >= sleepTicks && n.sleepIfCaughtUp() {
		return
	}
	for i := range l.followers {
		if f := &l.followers[i]; n.addressable(f) {
			n.tickFollower(f)
			n.tickPace(f)
		} else {
			f.disk, f.pace, f.outpaced = nil, nil, false
		}
	}
}

// answers reports whether a member was heard within the election timeout.
func (n *Node) answers(a Addr) bool {
	f := n.lead.follower(a)
	return f == nil || f.silent < ElectionTicks && n.live(a.Host)
}

func (l *leadership) follower(a Addr) *follower {
	for i := range l.followers {
		if l.followers[i].Addr == a {
			return &l.followers[i]
		}
	}
	return nil
}

// MinMatch returns the index up to which every member holds the log.
func (n *Node) MinMatch() uint64 {
	if n.lead == nil {
		return n.minMatch
	}
	minMatch := n.log.commit
	for i := range n.lead.followers {
		minMatch = min(minMatch, n.lead.followers[i].match)
	}
	return minMatch
}

// Describe fills in the protocol's part of a status.
func (n *Node) Describe(s *shard.Status) {
	config := n.log.Config()
	s.Host, s.Leader, s.Term = n.self.Host, n.leader.Host, n.term
	s.Last, s.Commit, s.Asleep = n.log.Last(), n.log.commit, n.asleep
	s.Membership = config.Membership(n.log.commit)
	for _, m := range config.Members {
		p := shard.Progress{Host: m.Host, Reachable: n.live(m.Host)}
		if n.lead != nil && m.Addr != n.self {
			f := n.lead.follower(m.Addr)
			// A sleeping follower answers through its host's heartbeat.
			p.Reachable, p.Lag = n.answers(m.Addr) || f.asleep && p.Reachable, s.Last-f.match
			p.Copying, p.CopiedBytes, p.Outpaced = f.mode == copying, f.copied, f.outpaced
		}
		s.Members = append(s.Members, p)
		countSide(&s.OldSide, m.Before, p.Reachable)
		countSide(&s.NewSide, m.After, p.Reachable)
	}
}

func countSide(s *shard.Side, r Role, reachable bool) {
	if r == Voter {
		s.Voters++
		if reachable {
			s.Reachable++
		}
	}
}
