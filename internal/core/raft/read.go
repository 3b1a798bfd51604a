package raft

import "github.com/rafthost/raft-host/shard"

// reads numbers a leader's rounds of heartbeats. A quorum's answers to a round
// show that no later leader existed when the round was sent (§8, thesis §6.4).
type reads struct {
	sent, confirmed uint64
	wanted          bool
}

// open starts a new round, if a read waits for one.
func (r *reads) open() bool {
	if !r.wanted {
		return false
	}
	r.sent, r.wanted = r.sent+1, false
	return true
}

// A ReadTicket says when a read may be answered: once its Round is confirmed,
// within the same term, and its Index is applied.
type ReadTicket struct{ Round, Index uint64 }

// Read admits a read. Its round is the next one, which has yet to be sent.
func (n *Node) Read() (ReadTicket, error) {
	if n.lead == nil {
		return ReadTicket{}, ErrNotLeader
	}
	n.wake()
	l := n.lead
	l.idle, l.reads.wanted = 0, true
	// A new leader may not know how much is committed, but it all lies before
	// the entry that opened its term.
	return ReadTicket{Round: l.reads.sent + 1, Index: max(n.log.commit, l.start)}, nil
}

// ConfirmedRound returns the last round that a quorum answered in this term.
func (n *Node) ConfirmedRound() uint64 {
	if n.lead == nil {
		return 0
	}
	return n.lead.reads.confirmed
}

// SendCommitEarly has the leader tell a host that an index is committed as soon as it
// can, because a read there waits for it.
func (n *Node) SendCommitEarly(h shard.HostID, index uint64) {
	if m, ok := n.log.Config().On(h); ok && n.lead != nil && m.Addr != n.self {
		f := n.lead.follower(m.Addr)
		f.awaits = max(f.awaits, index)
	}
}

func (n *Node) confirmReads() {
	r := &n.lead.reads
	r.confirmed = max(r.confirmed, n.reached(r.sent, func(f *follower) uint64 { return f.round }))
}
