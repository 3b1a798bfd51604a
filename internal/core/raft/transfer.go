package raft

import (
	"cmp"
	"fmt"

	"github.com/rafthost/raft-host/shard"
)

// A transfer hands leadership to another voter. The leader takes no proposals
// meanwhile, so that the other can draw level.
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
	m, _ := n.log.config().On(to)
	switch {
	case !n.log.config().votes(m.Addr):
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

// Abdicate starts a transfer to the best successor, and reports whether there is one.
func (n *Node) Abdicate() bool {
	if n.lead == nil {
		return false
	}
	f := n.successor()
	return f != nil && n.Transfer(f.Host, false) == nil
}

// Misplaced returns the host that should lead in this leader's stead, or zero.
// It names only the first choice, which no view of who is alive can alter, so
// leadership cannot be passed in a circle. It is cheap, and wakes nothing.
func (n *Node) Misplaced() shard.HostID {
	if n.lead == nil || n.pinnedTerm == n.term || n.log.config().Phase != shard.Stable || n.Accepting() != nil {
		return 0
	}
	first, _ := n.preferred()
	f := n.lead.follower(first)
	// A sleeping follower answers through its host's heartbeat.
	if f == nil || !n.fitToLead(f.Host) || f.match < n.lead.recent || !f.asleep && f.silent > stallTicks {
		return 0
	}
	return f.Host
}

// successor returns the reachable voter with the longest log. Among equals it
// is the favourite. Those that have let more transfers fail come last.
func (n *Node) successor() *follower {
	var best *follower
	favourite := n.Favourite()
	for i := range n.lead.followers {
		f := &n.lead.followers[i]
		if f.sides == 0 || !n.fitToLead(f.Host) || !n.answers(f.Addr) {
			continue
		}
		if best == nil {
			best = f
		} else if order := cmp.Or(cmp.Compare(best.declined, f.declined), cmp.Compare(f.match, best.match)); order > 0 || order == 0 && f.Addr == favourite {
			best = f
		}
	}
	return best
}

func (n *Node) continueTransfer(f *follower) {
	if t := n.lead.transfer; f.Addr == t.to && f.match == n.log.lastIndex() {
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

// onTimeoutNow skips the PreVote, which loyal voters would ignore. A message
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
