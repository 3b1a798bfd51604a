package raft

import (
	"slices"

	"github.com/rafthost/raft-host/shard"
)

// With many shards on a host most are idle, and their heartbeats would be most of its
// work. So an idle node sleeps, which means that it is not ticked. Three kinds do:
//
//   - a leader whose live followers hold its whole log;
//   - a follower that such a leader told to sleep, and which now takes the one heartbeat
//     between their two hosts for the leader's;
//   - a node with no leader, which waits for its turn to look for one.
//
// A write, a linearizable read and most messages wake a node. Sleep only puts timers off,
// and no safety rule depends on a timer, so a mistake here costs time and never data.

// sleepTicks is how long a leader is idle before it sleeps.
const sleepTicks = 3

func (n *Node) sleepIfCaughtUp() bool {
	l, last := n.lead, n.log.Last()
	if n.log.Appliable() < last || n.log.Config().Phase != shard.Stable || l.reads.confirmed < l.reads.sent {
		return false
	}
	for i := range l.followers {
		if f := &l.followers[i]; !n.caughtUp(f) && n.live(f.Host) {
			if f.match == last && l.freeRound == 0 {
				l.reads.wanted, l.freeRound = true, l.reads.sent+1
			}
			return false
		}
	}
	n.asleep = true
	for i := range l.followers {
		if f := &l.followers[i]; n.live(f.Host) {
			n.tellToSleep(f)
		}
	}
	return true
}

// caughtUp reports whether a follower may be told to sleep, which needs it to hold the
// whole log.
//
// A follower also retains entries for a member that lags. Once that member has caught up,
// the follower must answer a new round of heartbeats before the leader sleeps again. Otherwise
// the one message that lets it free those entries could be lost, and it would keep them for
// good. Just any answer will not do, since that may be a late one to an old heartbeat.
func (n *Node) caughtUp(f *follower) bool {
	last := n.log.Last()
	return f.match == last && (!f.keepsSpareLog || n.MinMatch() < last)
}

func (n *Node) tellToSleep(f *follower) {
	if f.keepsSpareLog = n.MinMatch() < n.log.Last(); f.keepsSpareLog {
		n.lead.freeRound = 0
	}
	if !f.asleep {
		f.asleep = true
		n.env.ToggleSleep(f.Host, n.term, true)
	}
	n.send(f.Addr, Message{Kind: MsgSleep, Commit: n.commitFor(f), MinMatch: n.MinMatch()})
}

// SleepsInStep reports whether the node sleeps at its leader's word, or leads and has told
// every follower to sleep with nothing left to do.
func (n *Node) SleepsInStep() bool {
	if n.lead == nil {
		return n.asleep && n.leader != Addr{}
	}
	return n.asleep && !slices.ContainsFunc(n.lead.followers, func(f follower) bool { return !f.asleep || f.keepsSpareLog })
}

func (n *Node) onSleep(m *Message) {
	if n.takeCommit(m) && m.Commit == n.log.Last() {
		n.asleep = true
		n.env.ToggleSleep(n.leader.Host, n.term, false)
	}
}

func (n *Node) wake() {
	if !n.asleep {
		return
	}
	n.asleep, n.elapsed = false, 0
	switch {
	case n.lead != nil:
		n.lead.idle = 0
		for i := range n.lead.followers {
			f := &n.lead.followers[i]
			if f.asleep {
				n.env.ToggleSleep(f.Host, n.term, true)
			}
			f.asleep, f.silent = false, 0
		}
	case n.leader != Addr{}:
		n.env.ToggleSleep(n.leader.Host, n.term, false)
	}
}

// CheckLeader wakes the node and has it make sure that the shard has a leader.
func (n *Node) CheckLeader() {
	n.wake()
	switch {
	case n.lead != nil || n.campaign != nil:
	case n.leader != Addr{}:
		n.alertLeader()
	case n.log.Config() == noConfig || !n.liveQuorum():
	case n.preferredLeader() == n.self:
		n.campaignEarly()
	case n.preferredLeader() != Addr{}:
		n.send(n.preferredLeader(), Message{Kind: MsgWake, Last: n.log.lastPosition()})
	}
}

// campaignEarly skips the election timer, once for each loss of a leader. It
// holds back while a candidate that this node voted for may be winning.
func (n *Node) campaignEarly() {
	if n.earlyCampaignTerm == n.term {
		return
	}
	n.earlyCampaignTerm = n.term
	n.startPreVote()
	if n.campaign != nil && n.campaign.pre {
		n.timeout = earlyRetryTicks
	}
}

// alertLeader passes on a doubt about the leader, which may be asleep, or may
// have resigned unheard.
func (n *Node) alertLeader() {
	if n.lead != nil {
		n.wake()
	} else if n.leader != (Addr{}) {
		n.send(n.leader, Message{Kind: MsgWake})
	}
}

// onWake answers a replica that is in doubt about its shard. A leader wakes, and so shows
// that it leads. Any other replica says that it does not lead, and may look for a leader.
// A sender that a committed configuration has dropped gets MsgRemoved instead (see checkTerm).
func (n *Node) onWake(m *Message) {
	if n.lead != nil {
		// One that is back, and missed nothing, needs only to hear who leads.
		if f := n.lead.follower(m.From); n.asleep && f != nil && m.Last == n.log.lastPosition() && f.match == m.Last.Index {
			n.tellToSleep(f)
		} else {
			n.wake()
		}
		return
	}
	if m.To.Replica == 0 {
		return // a stranger asked only whether it was removed
	}
	n.send(m.From, Message{Kind: MsgResign})
	if n.leader != (Addr{}) && !n.hasLiveLeader(m.From) {
		n.stepDown()
	}
	if n.leader == (Addr{}) && n.preferredLeader() == n.self {
		n.CheckLeader()
	}
}

func (n *Node) onResign(m *Message) {
	if m.From == n.leader && m.Term >= n.term && n.lead == nil {
		n.stepDown()
	}
}

// PeerDown reports that a host has fallen silent or restarted. It returns true
// if the node should be roused.
func (n *Node) PeerDown(h shard.HostID) bool {
	if n.lead != nil {
		if n.asleep && !n.liveQuorum() {
			n.stepDown()
		}
		return false
	}
	if n.leader.Host != h {
		return false
	}
	asleep := n.asleep
	n.stepDown()
	n.asleep = asleep
	return true
}

// PeerUp reports that a host is heard again. It returns true if the node should
// be roused. A shard in which that host missed nothing sleeps on.
func (n *Node) PeerUp(h shard.HostID) bool {
	if n.lead == nil {
		if n.asleep {
			n.leaderlessTimeouts, n.earlyCampaignTerm = 0, 0
		} else if n.leader == (Addr{}) {
			// The host may lead still. A campaign before it can say so would wake the shard.
			n.elapsed = min(n.elapsed, n.timeout-earlyRetryTicks)
		}
		return n.leader == Addr{}
	}
	m, ok := n.log.Config().On(h)
	if !ok || !n.asleep {
		return false
	}
	if f := n.lead.follower(m.Addr); n.caughtUp(f) {
		n.tellToSleep(f)
		return false
	}
	return true
}

// Halt ends the node's part in the shard for good.
func (n *Node) Halt() { n.stepDown() }
