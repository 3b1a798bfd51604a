package raft

import (
	"slices"

	"github.com/rafthost/raft-host/internal/core/quorum"
	"github.com/rafthost/raft-host/shard"
)

// A campaign is a node's bid to lead: first a PreVote, which changes no state
// anywhere, and then the vote itself.
type campaign struct {
	pre     bool
	ballots []ballot
}

type ballot struct {
	from    Addr
	granted bool
}

const (
	// hastyRetryTicks is when a campaign that did not wait for its timer is
	// repeated, in case the voters had not yet noticed the leader's death.
	hastyRetryTicks = 3
	// loyalTicks is how long after its host was heard a leader is defended. It
	// is a little short of the timeout, since hosts tick out of step.
	loyalTicks = ElectionTicks - 2
	// askTicks is when a follower asks after a silent leader on a live host. The
	// leader may be asleep, and its word of that lost.
	askTicks = ElectionTicks - 3
	// lonelyTimeouts is how long a replica goes without a leader before it asks
	// every host whether it still belongs to the shard.
	lonelyTimeouts = 3
)

func (n *Node) resetTimer() {
	n.elapsed, n.timeout = 0, ElectionTicks+n.env.Random(ElectionTicks)
}

func (n *Node) tickElection() {
	if n.elapsed++; n.elapsed == askTicks && n.leader != (Addr{}) && n.live(n.leader.Host) {
		n.send(n.leader, Message{Kind: MsgWake, Last: n.log.last()})
	}
	if n.elapsed < n.timeout {
		return
	}
	n.standDown()
	n.resetTimer()
	n.lonely++
	hopeless := !n.liveQuorum()
	if hopeless || n.lonely%lonelyTimeouts == 0 || n.log.config() == noConfig {
		n.send(Addr{}, Message{Kind: MsgWake})
	}
	switch {
	case hopeless && n.lonely >= lonelyTimeouts:
		// Only a host's return can help, and PeerUp reports that.
		n.asleep = true
	case hopeless:
	case n.electable():
		n.Campaign()
	default:
		n.sendToVoters(n.send, Message{Kind: MsgWake})
	}
}

// electable reports whether the node may campaign. One that the newest
// configuration drops may, until that commits: it could be the only holder of
// that entry, and then nobody else can win.
func (n *Node) electable() bool {
	return !n.restoring && !n.removed &&
		(n.log.config().votes(n.self) || n.log.configAt(n.log.commit).votes(n.self))
}

// A Candidacy is how far a node's campaign has come.
type Candidacy uint8

// The steps of a campaign.
const (
	NotCampaigning Candidacy = iota
	PreVoting
	Voting
)

// Campaigning returns the step of the campaign under way.
func (n *Node) Campaigning() Candidacy {
	switch {
	case n.campaign == nil:
		return NotCampaigning
	case n.campaign.pre:
		return PreVoting
	}
	return Voting
}

// Campaign starts a PreVote now, if the node may lead and does not.
func (n *Node) Campaign() {
	if n.lead != nil || !n.electable() {
		return
	}
	n.standDown()
	n.resetTimer()
	n.campaign = &campaign{pre: true}
	n.sendToVoters(n.send, Message{Kind: MsgPreVote, Term: n.term + 1, Last: n.log.last()})
	n.countVotes()
}

// standForElection enters the next term. The requests wait for the sync too:
// otherwise the node could win a term, forget it in a crash, and win it again.
func (n *Node) standForElection(transfer bool) {
	n.enterTerm(n.term + 1)
	n.resetTimer()
	n.vote = n.self.Replica
	n.campaign = &campaign{}
	n.sendToVoters(n.promise, Message{Kind: MsgVote, Last: n.log.last(), Transfer: transfer})
}

func (n *Node) sendToVoters(send func(Addr, Message), msg Message) {
	c := n.log.config()
	for _, m := range c.Members {
		if m.Addr != n.self && c.sides(m) != 0 {
			send(m.Addr, msg)
		}
	}
}

// loyal reports whether a leader other than the candidate is believed alive.
// Ignoring candidates then keeps a removed or half-connected replica from
// unseating it.
func (n *Node) loyal(candidate Addr) bool {
	switch {
	case n.lead != nil:
		return true
	case n.leader == Addr{} || n.leader == candidate:
		return false
	}
	return n.elapsed < ElectionTicks && n.env.Silence(n.leader.Host) < loyalTicks
}

// onVoteRequest does not look at the configuration: a learner may have been
// promoted without knowing it, and the candidate may be news to this replica.
func (n *Node) onVoteRequest(m *Message) {
	free := m.Term > n.term || n.vote == m.From.Replica || n.vote == 0 && n.leader == Addr{}
	upToDate := m.Last.covers(n.log.last())
	grant := free && upToDate
	switch {
	case m.Kind == MsgVote:
		if grant {
			n.vote = m.From.Replica
			n.disk.touch()
			n.resetTimer()
		}
		n.promise(m.From, Message{Kind: MsgVoteReply, Granted: grant})
		return
	case grant:
		if n.Campaigning() == PreVoting && m.Term > n.term && m.From == n.Favourite() && m.Last == n.log.last() {
			n.campaign = nil // equals that both went on would split the vote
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
		n.wake()
		n.Campaign()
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

func (n *Node) countVotes() {
	c, config := n.campaign, n.log.config()
	var tally quorum.Tally
	for _, m := range config.Members {
		v := quorum.Pending
		if m.Addr == n.self && (c.pre || n.disk.settled()) {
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

// Favourite returns the voter that should lead, for leaders to be even over
// hosts. Replicas that see the same hosts alive agree on it, so that after a
// death one of them campaigns at once and no vote is split.
func (n *Node) Favourite() Addr {
	_, favourite := n.preferred()
	return favourite
}

// preferred returns the first choice of leader, and the best that is fit.
func (n *Node) preferred() (first, best Addr) {
	var allBuf, fitBuf [2 * quorum.MaxVoters]Addr
	all, fit := allBuf[:0], fitBuf[:0]
	for _, m := range n.log.config().Members {
		if m.Before == Voter {
			all = append(all, m.Addr)
			if n.fitToLead(m.Host) {
				fit = append(fit, m.Addr)
			}
		}
	}
	if len(fit) == 0 {
		return Addr{}, Addr{}
	}
	if first = all[n.spread%uint64(len(all))]; slices.Contains(fit, first) {
		return first, first
	}
	return first, fit[n.spread/uint64(len(all))%uint64(len(fit))]
}

func (n *Node) fitToLead(h shard.HostID) bool {
	return n.env.Silence(h) < loyalTicks && !n.env.Leaving(h)
}
