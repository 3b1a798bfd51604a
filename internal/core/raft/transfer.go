package raft

import (
	"cmp"
	"fmt"

	"github.com/rafthost/raft-host/shard"
)

// A transfer hands leadership to another voter (thesis §3.10). The leader takes no proposals
// meanwhile, so that the other can catch up.
type transfer struct {
	to     Addr // zero when there is none
	pinned bool
	ticks  int
}

// Transfer starts handing leadership to the voter on a host. It is given up
// after an election timeout. With pinned, the new leader is exempt from
// balancing for its term.
func (n *Node) Transfer(to shard.HostID, pinned bool) error {
	if n.lead == nil {
		return ErrNotLeader
	}
	m, _ := n.log.Config().On(to)
	switch {
	case !n.log.Config().votes(m.Addr):
		return fmt.Errorf("%w: host %v is not a voter", shard.ErrInvalidChange, to)
	case m.Addr == n.lead.transfer.to:
		return nil
	case n.lead.transfer.to != Addr{} || !n.live(to):
		return ErrNotYet
	case m.Addr == n.self:
		if pinned {
			n.pinnedTerm = n.term
		}
		return nil
	}
	n.wake()
	n.lead.transfer = transfer{to: m.Addr, pinned: pinned}
	n.continueTransfer(n.lead.follower(m.Addr))
	return nil
}

// HandOver starts a transfer that no operator asked for, unless one is under way, and
// reports whether it has. With a zero host it goes to the best successor.
func (n *Node) HandOver(to shard.HostID) bool {
	if n.Accepting() != nil {
		return false
	}
	if f := n.successor(); to == 0 && f != nil {
		to = f.Host
	}
	return n.Transfer(to, false) == nil
}

// BetterLeader returns the host that should lead in this leader's stead, or zero.
// It names only the first choice, which no view of who is alive can alter, so
// leadership cannot be passed in a circle. It is cheap, and wakes nothing.
func (n *Node) BetterLeader() shard.HostID {
	if n.lead == nil || n.pinnedTerm == n.term || n.log.Config().Phase != shard.Stable || n.Accepting() != nil {
		return 0
	}
	f := n.lead.follower(n.firstChoice())
	// A sleeping follower answers through its host's heartbeat.
	if f == nil || !n.fitToLead(f.Host) || f.match < n.lead.recent || !f.asleep && f.silent > stallTicks {
		return 0
	}
	return f.Host
}

// LeadsOutOfTurn reports whether the node leads a shard that would choose another voter
// first, and no operator has said otherwise. Unlike BetterLeader, it ignores who is live.
func (n *Node) LeadsOutOfTurn() bool {
	return n.lead != nil && n.pinnedTerm != n.term && n.firstChoice() != n.self
}

// successor returns the reachable voter with the longest log. Among equals it
// is the preferred leader. Those that have let more transfers fail come last.
func (n *Node) successor() *follower {
	var best *follower
	preferred := n.preferredLeader()
	for i := range n.lead.followers {
		f := &n.lead.followers[i]
		if f.sides == 0 || !n.fitToLead(f.Host) || !n.answers(f.Addr) {
			continue
		}
		if best == nil {
			best = f
		} else if order := cmp.Or(cmp.Compare(best.declined, f.declined), cmp.Compare(f.match, best.match)); order > 0 || order == 0 && f.Addr == preferred {
			best = f
		}
	}
	return best
}

func (n *Node) continueTransfer(f *follower) {
	if t := n.lead.transfer; f.Addr == t.to && f.match == n.log.Last() {
		n.send(f.Addr, Message{Kind: MsgTimeoutNow, Pinned: t.pinned})
	}
}

func (n *Node) tickTransfer() {
	t := &n.lead.transfer
	if t.to == (Addr{}) {
		return
	}
	n.lead.idle = 0
	if t.ticks++; t.ticks >= ElectionTicks {
		n.lead.follower(t.to).declined++
		*t = transfer{}
		return
	}
	n.continueTransfer(n.lead.follower(t.to))
}

// onTimeoutNow skips the PreVote, which voters with a live leader would ignore. A message
// that comes after its transfer was given up costs an election and nothing
// else, since reads rest on no lease.
func (n *Node) onTimeoutNow(m *Message) {
	if !n.electable() {
		return
	}
	n.standForElection(true)
	if m.Pinned {
		n.pinnedTerm = n.term
	}
}

// HasSuccessor reports whether the node leads, and could hand over.
func (n *Node) HasSuccessor() bool { return n.lead != nil && n.successor() != nil }
