package raft

import (
	"slices"

	"github.com/rafthost/raft-host/internal/core/quorum"
	"github.com/rafthost/raft-host/shard"
)

// A campaign is a node's bid to lead. It begins with a PreVote, which changes no state
// anywhere, so that a node which cannot win does not raise the term (thesis §9.6).
type campaign struct {
	pre     bool
	ballots []ballot
}

type ballot struct {
	from    Addr
	granted bool
}

const (
	// earlyRetryTicks is when a campaign that did not wait for its timer is
	// repeated, in case the voters had not yet noticed the leader's death.
	earlyRetryTicks = 3
	// leaderStickinessTicks is how long after the leader's host was heard a node ignores
	// candidates. It is a little short of the timeout, since hosts tick out of step.
	leaderStickinessTicks = ElectionTicks - 2
	// askLeaderTicks is when a follower asks after a silent leader on a live host. The
	// leader may be asleep, and its message that says so lost.
	askLeaderTicks = ElectionTicks - 3
	// removalCheckTimeouts is how many election timeouts a replica goes without a leader
	// before it asks every host whether it still belongs to the shard.
	removalCheckTimeouts = 3
	// lastResortTimeouts is how many election timeouts a learner goes without a leader
	// before it may campaign.
	lastResortTimeouts = 3
)

// resetTimer draws a random timeout, which makes split votes rare (§5.2).
func (n *Node) resetTimer() {
	n.elapsed, n.timeout = 0, ElectionTicks+n.env.Random(ElectionTicks)
}

func (n *Node) tickElection() {
	if n.elapsed++; n.elapsed == askLeaderTicks && n.leader != (Addr{}) && n.live(n.leader.Host) {
		n.send(n.leader, Message{Kind: MsgWake, Last: n.log.lastPosition()})
	}
	if n.elapsed < n.timeout {
		return
	}
	n.stepDown()
	n.resetTimer()
	n.leaderlessTimeouts++
	noQuorum := !n.liveQuorum()
	if noQuorum || n.leaderlessTimeouts%removalCheckTimeouts == 0 || n.log.Config() == noConfig {
		n.send(Addr{}, Message{Kind: MsgWake})
	}
	switch {
	case noQuorum && n.leaderlessTimeouts >= removalCheckTimeouts:
		// Only a host's return can help, and PeerUp reports that.
		n.asleep = true
	case noQuorum:
	case n.electable():
		n.startPreVote()
	default:
		n.sendToVoters(n.send, Message{Kind: MsgWake})
	}
}

// electable reports whether the node may campaign. One that the newest
// configuration drops may, until that commits: it could be the only holder of
// that entry, and then nobody else can win (thesis §4.2.2).
func (n *Node) electable() bool {
	return !n.restoring && !n.removed &&
		(n.log.Config().votes(n.self) || n.log.configAt(n.log.commit).votes(n.self))
}

// A Candidacy is how far a node's campaign has come.
type Candidacy uint8

// The steps of a campaign.
const (
	NotCampaigning Candidacy = iota
	PreVoting
	Voting
)

func (n *Node) candidacy() Candidacy {
	switch {
	case n.campaign == nil:
		return NotCampaigning
	case n.campaign.pre:
		return PreVoting
	}
	return Voting
}

// startPreVote starts a PreVote now, if the node may lead and does not.
func (n *Node) startPreVote() {
	if n.lead == nil && n.electable() {
		n.preVote()
	}
}

// lastResort reports whether a node that is no voter should campaign all the same, having
// just refused a candidate whose log is behind its own.
//
// That candidate counts it as a voter, through a joint entry that this node lacks. If the
// leader that gave this node its longer log is lost, no voter may be able to win. This
// node can, with the votes that its own configuration asks for, none of which is its own.
// It then replaces the joint entry, and hands over. No rule of safety needs a leader to be a
// voter (thesis §4.2.2), and the wait leaves the voters every chance to do without it.
func (n *Node) lastResort() bool {
	return !n.restoring && !n.removed && n.leaderlessTimeouts >= lastResortTimeouts
}

func (n *Node) preVote() {
	n.stepDown()
	n.resetTimer()
	n.campaign = &campaign{pre: true}
	n.sendToVoters(n.send, Message{Kind: MsgPreVote, Term: n.term + 1, Last: n.log.lastPosition()})
	n.countVotes()
}

// standForElection enters the next term and votes for itself (§5.2). The requests wait for the sync:
// otherwise the node could win a term, forget it in a crash, and win it again.
func (n *Node) standForElection(transfer bool) {
	n.enterTerm(n.term + 1)
	n.resetTimer()
	n.vote = n.self.Replica
	n.campaign = &campaign{}
	n.sendToVoters(n.sendAfterSync, Message{Kind: MsgVote, Last: n.log.lastPosition(), Transfer: transfer})
}

func (n *Node) sendToVoters(send func(Addr, Message), msg Message) {
	c := n.log.Config()
	for _, m := range c.Members {
		if m.Addr != n.self && c.sides(m) != 0 {
			send(m.Addr, msg)
		}
	}
}

// hasLiveLeader reports whether a leader other than the candidate is believed alive.
// Ignoring candidates then keeps a removed or half-connected replica from
// unseating it (§6, thesis §4.2.3).
func (n *Node) hasLiveLeader(candidate Addr) bool {
	switch {
	case n.lead != nil:
		return true
	case n.leader == Addr{} || n.leader == candidate:
		return false
	}
	return n.elapsed < ElectionTicks && n.env.Silence(n.leader.Host) < leaderStickinessTicks
}

// onVoteRequest grants at most one vote in a term (§5.2), and only to a candidate whose
// log is at least as up to date as this one (§5.4.1). The reply waits until the vote is
// durable, so that a restart cannot lead to a second one.
//
// It does not look at the configuration (thesis §4.1): a learner may have been promoted
// without knowing it, and this replica may not have heard of the candidate yet.
func (n *Node) onVoteRequest(m *Message) {
	// Only a PreVote can have a later term here: checkTerm has entered that of a real vote.
	free := m.Term > n.term || n.vote == m.From.Replica || n.vote == 0 && n.leader == Addr{}
	upToDate := m.Last.covers(n.log.lastPosition())
	grant := free && upToDate
	switch {
	case m.Kind == MsgVote:
		if grant {
			n.vote = m.From.Replica
			n.disk.requireWrite()
			n.resetTimer()
		}
		n.sendAfterSync(m.From, Message{Kind: MsgVoteReply, Granted: grant})
		return
	case grant:
		if n.candidacy() == PreVoting && m.Term > n.term && m.From == n.preferredLeader() && m.Last == n.log.lastPosition() {
			n.campaign = nil // two equal candidates that both went on would split the vote
		}
		n.send(m.From, Message{Kind: MsgPreVoteReply, Term: m.Term, Granted: true})
	default:
		n.send(m.From, Message{Kind: MsgPreVoteReply})
	}
	switch {
	case m.Term == n.term:
		n.alertLeader()
	case !upToDate && n.campaign == nil:
		// There is no leader to defend, and this log is the better one.
		if n.wake(); n.lead == nil && (n.electable() || n.lastResort()) {
			n.preVote()
		}
	default:
		n.wake()
	}
}

func (n *Node) onVoteReply(m *Message) {
	c := n.campaign
	if c == nil || c.pre != (m.Kind == MsgPreVoteReply) || c.pre && m.Granted && m.Term != n.term+1 {
		return
	}
	if !slices.ContainsFunc(c.ballots, func(b ballot) bool { return b.from == m.From }) {
		c.ballots = append(c.ballots, ballot{m.From, m.Granted})
		n.countVotes()
	}
}

// countVotes needs a majority of each side of a joint configuration (§6). The node's own
// vote counts only once it is durable.
func (n *Node) countVotes() {
	c, config := n.campaign, n.log.Config()
	var tally quorum.Tally
	for _, m := range config.Members {
		v := quorum.Pending
		if m.Addr == n.self && (c.pre || n.disk.barrierSynced()) {
			v = quorum.Won
		}
		for _, b := range c.ballots {
			if b.from == m.Addr {
				v = verdict(b.granted)
			}
		}
		tally.Add(config.sides(m), v)
	}
	switch v := tally.Verdict(); {
	case v == quorum.Lost:
		n.campaign = nil
	case v == quorum.Won && c.pre:
		n.standForElection(false)
	case v == quorum.Won:
		n.becomeLeader()
	}
}

// preferredLeader returns the voter that should lead, for leaders to be even over
// hosts. Replicas that see the same hosts alive agree on it, so that after a
// death one of them campaigns at once and no vote is split.
func (n *Node) preferredLeader() Addr {
	var buffer [2 * quorum.MaxVoters]Addr
	fit, voters := buffer[:0], uint64(0)
	for _, m := range n.log.Config().Members {
		if m.Before == Voter {
			if voters++; n.fitToLead(m.Host) {
				fit = append(fit, m.Addr)
			}
		}
	}
	if len(fit) == 0 {
		return Addr{}
	}
	if first := n.firstChoice(); slices.Contains(fit, first) {
		return first
	}
	return fit[n.leaderOffset/voters%uint64(len(fit))]
}

// firstChoice returns the voter that should lead while all are fit to.
func (n *Node) firstChoice() Addr {
	var buffer [2 * quorum.MaxVoters]Addr
	voters := buffer[:0]
	for _, m := range n.log.Config().Members {
		if m.Before == Voter {
			voters = append(voters, m.Addr)
		}
	}
	if len(voters) == 0 {
		return Addr{}
	}
	return voters[n.leaderOffset%uint64(len(voters))]
}

func (n *Node) fitToLead(h shard.HostID) bool {
	return n.env.Silence(h) < leaderStickinessTicks && !n.env.Leaving(h)
}
