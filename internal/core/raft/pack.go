package raft

import (
	"slices"

	"github.com/rafthost/raft-host/internal/base/packing"
	"github.com/rafthost/raft-host/shard"
)

// A node that is settled can be taken out of memory and put back unchanged. Its term, its
// vote and the end of its log are as a checkpoint holds them, and Pack codes the rest.

// Settled reports whether the node sleeps with nothing in progress: its whole log is
// committed, durable and compacted. Only a message, a call or Synced can make it so.
func (n *Node) Settled() bool {
	l, d := &n.log, &n.disk
	switch {
	case !n.asleep || n.campaign != nil || n.restoring || n.removed || n.fault != nil || n.ackOwed:
		return false
	case l.compacted.Index == 0 || l.compacted.Index != l.Last() || l.durable != l.Last() || len(l.configs) != 1:
		return false
	case d.synced != d.taken || !d.barrierSynced() || len(d.held) > 0:
		return false
	case l.Config().Phase != shard.Stable || n.leader != Addr{} && !l.Config().votes(n.leader):
		return false
	}
	return n.lead == nil || n.lead.transfer == transfer{} && !n.lead.reads.wanted
}

// Pack codes a settled node. To unpack, the node must be new, from the same hard state and
// a snapshot at the end of the same log.
func (n *Node) Pack(c *packing.Coder) {
	leader := 1 + slices.IndexFunc(n.log.Config().Members, func(m Member) bool { return m.Addr == n.leader })
	packing.Integers(c, &leader, &n.elapsed, &n.timeout, &n.leaderlessTimeouts)
	packing.Integers(c, &n.verified, &n.acked, &n.minMatch, &n.pinnedTerm, &n.earlyCampaignTerm)
	packing.Length(c, &n.log.splits)
	for i := range n.log.splits {
		packing.Integers(c, &n.log.splits[i].Index, &n.log.splits[i].Term)
	}
	if leader > 0 {
		n.leader = n.log.Config().Members[leader-1].Addr
	}
	if n.leader != n.self {
		return
	}
	if n.lead == nil {
		n.lead = new(leadership)
		n.trackMembers(probing)
	}
	n.lead.pack(c)
}

func (l *leadership) pack(c *packing.Coder) {
	packing.Integers(c, &l.start, &l.recent, &l.goal, &l.reads.sent, &l.reads.confirmed, &l.freeRound)
	packing.Integers(c, &l.goalTicks, &l.idle)
	for i := range l.followers {
		f := &l.followers[i]
		packing.Integers(c, &f.mode)
		packing.Flags(c, &f.probed, &f.appended, &f.asleep, &f.outpaced, &f.keepsSpareLog)
		packing.Integers(c, &f.silent, &f.stalled, &f.declined)
		packing.Integers(c, &f.addedAt, &f.match, &f.next, &f.window, &f.told, &f.awaits, &f.round)
		packing.Integers(c, &f.copied, &f.sent)
	}
}

// Shrink frees the buffers of a node that sleeps, which a busy spell may have left large.
func (n *Node) Shrink() {
	if len(n.log.entries) == 0 {
		n.log.entries = nil
	}
}
