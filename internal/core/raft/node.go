package raft

import (
	"errors"
	"slices"

	"github.com/rafthost/raft-host/shard"
)

// ElectionTicks is the election timeout. A tick is the heartbeat interval.
const ElectionTicks = 10

// Env is a node's way out. No method may call back into the node.
type Env interface {
	// Send queues a message. It must not keep the slice of entries. A zero
	// To.Host means every live host.
	Send(m Message)
	// SendSnapshot starts a transfer, whose end is told to SnapshotSent.
	SendSnapshot(to Addr)
	// ReadEntries starts reading the entries after an index back from the disk, whose
	// end is told to EntriesRead. If it cannot now, it reports false, and the owner
	// calls Flush again when it can.
	ReadEntries(to Addr, after uint64) bool
	// HasRoom reports whether entries of so many bytes may be queued for a host.
	// After a no, the owner calls Flush again when there is room.
	HasRoom(h shard.HostID, bytes int64) bool
	// Silence returns the ticks since a host was heard from: zero for this one.
	Silence(h shard.HostID) int
	// Leaving reports whether the member on a host wants no leadership, because
	// the host is shutting down or the member cannot run its state machine.
	Leaving(h shard.HostID) bool
	// ToggleSleep adds this shard and term to the digest of the shards that sleep
	// between this host and a peer, or takes it out again. The two hosts compare
	// their digests, and so notice a lost message about sleep.
	ToggleSleep(peer shard.HostID, term uint64, leading bool)
	// Random returns a number in [0, n).
	Random(n int) int
}

// Errors that send a request elsewhere, or have it wait.
var (
	// ErrNotLeader refuses what only a leader can do.
	ErrNotLeader = errors.New("not the leader")
	// ErrNotYet means that the leader will be able to do it shortly.
	ErrNotYet = errors.New("the leader is not ready")
)

// HardState is what a replica must remember besides its log (Figure 2).
type HardState struct {
	Term uint64
	Vote ReplicaID
	// Commit is a hint, which saves waiting for a leader after a restart.
	Commit uint64
}

// Stored is what a node starts from.
type Stored struct {
	State    HardState
	Snapshot SnapshotMeta
	// Splits are the committed splits up to Snapshot, as Node.Splits gave them.
	Splits []Position
	// Evicted stands for committed entries after Snapshot that stay on disk. It holds their
	// configurations and splits, and the last of each term.
	Evicted []Entry
	Entries []Entry
}

// A Node is one replica's side of the protocol. It starts asleep.
type Node struct {
	env  Env
	self Addr
	// leaderOffset differs between shards, so that they prefer different leaders.
	leaderOffset uint64

	term   uint64
	vote   ReplicaID
	leader Addr // zero when none is known
	log    Log
	disk   disk

	// At most one of these is set. With neither, the node is a follower.
	campaign *campaign
	lead     *leadership

	// verified is how far the log is known to match the current leader's, and
	// acked how far that leader has been told so.
	verified, acked uint64
	ackOwed         bool
	// minMatch is how far every member holds the log, by the leader's word.
	minMatch uint64
	// pinnedTerm is the term that this node was told to lead by an operator.
	pinnedTerm uint64
	// earlyCampaignTerm is the last term in which a campaign without waiting would be
	// wasted: one was tried, or an election is under way.
	earlyCampaignTerm uint64

	elapsed, timeout   int // ticks of the election timer
	leaderlessTimeouts int // election timeouts in a row with no leader

	asleep    bool
	restoring bool
	removed   bool
	fault     error
}

// NewEmptyNode returns a node that has only just heard of its shard. Its first write
// records that it exists.
func NewEmptyNode(env Env, self Addr, leaderOffset uint64) *Node {
	n := NewNode(env, self, leaderOffset, Stored{})
	n.requireReset()
	return n
}

// NewNode returns a node whose stored state is already durable.
func NewNode(env Env, self Addr, leaderOffset uint64, s Stored) *Node {
	n := &Node{env: env, self: self, leaderOffset: leaderOffset, term: s.State.Term, vote: s.State.Vote, asleep: true}
	if s.Snapshot.Config == nil {
		s.Snapshot.Config = noConfig
	}
	n.log.reset(s.Snapshot)
	n.log.splits = slices.Clone(s.Splits)
	for i, e := range s.Evicted {
		n.log.evictTo(Position{e.Index, e.Term})
		n.log.noteKind(&s.Evicted[i])
	}
	for _, e := range s.Entries {
		n.log.append(e)
	}
	n.log.written, n.log.durable = n.log.Last(), n.log.Last()
	n.commitTo(min(s.State.Commit, n.log.Last()))
	n.resetTimer()
	return n
}

// Status is where a node stands.
type Status struct {
	Self Addr
	Term uint64
	Vote ReplicaID
	// Leader is the leader's host, or zero when none is known.
	Leader    shard.HostID
	Leading   bool
	Candidacy Candidacy
	// Asleep is set while the node needs no ticks. See sleep.go.
	Asleep bool
	// Removed is set once a committed configuration has dropped this replica, so
	// that its data may be deleted.
	Removed bool
}

// Status returns where the node stands now.
func (n *Node) Status() Status {
	return Status{n.self, n.term, n.vote, n.leader.Host, n.lead != nil, n.candidacy(), n.asleep, n.removed}
}

// Leading is Status().Leading. It and the next three spare the frequent paths a whole Status.
func (n *Node) Leading() bool { return n.lead != nil }

// Leader is Status().Leader.
func (n *Node) Leader() shard.HostID { return n.leader.Host }

// Term is Status().Term.
func (n *Node) Term() uint64 { return n.term }

// Asleep is Status().Asleep.
func (n *Node) Asleep() bool { return n.asleep }

// Log returns the node's log, to read.
func (n *Node) Log() *Log { return &n.log }

// Fault returns the reason, if any, for which the replica must stop.
func (n *Node) Fault() error { return n.fault }

// Tick advances the node's timers by one heartbeat interval.
func (n *Node) Tick() {
	switch {
	case n.asleep:
	case n.lead != nil:
		n.tickLeader()
	default:
		n.tickElection()
	}
}

// Step handles a message.
func (n *Node) Step(m *Message) {
	if n.impossible(m) || !n.checkTerm(m) {
		return
	}
	if m.Kind.fromLeader() {
		n.follow(m.From)
	}
	switch m.Kind {
	case MsgPreVote, MsgVote:
		n.onVoteRequest(m)
	case MsgPreVoteReply, MsgVoteReply:
		n.onVoteReply(m)
	case MsgAppend:
		n.onAppend(m)
	case MsgAccept, MsgReject, MsgHeartbeatReply:
		n.onFollowerReply(m)
	case MsgHeartbeat:
		n.onHeartbeat(m)
	case MsgSnapshot:
		n.onSnapshot(m)
	case MsgTimeoutNow:
		n.onTimeoutNow(m)
	case MsgSleep:
		n.onSleep(m)
	case MsgWake:
		n.onWake(m)
	case MsgResign:
		n.onResign(m)
	case MsgRemoved:
		n.onRemoved(m)
	}
}

// impossible reports a message that no sound replica sends, and that would break
// this node's invariants: from a second leader of its term, or before the Origin.
func (n *Node) impossible(m *Message) bool {
	return m.Kind.fromLeader() && n.lead != nil && m.Term == n.term || len(m.Entries) > 0 && m.Prev.Index < Origin.Index
}

// checkTerm applies the rules on terms (§5.1), and reports whether the message is still
// to be handled.
func (n *Node) checkTerm(m *Message) bool {
	seeksVote := m.Kind == MsgPreVote || m.Kind == MsgVote
	if (seeksVote || m.Kind == MsgWake) && n.log.configAt(n.log.commit).dropped(m.From) {
		n.tellRemoved(m.From)
		return false
	}
	switch {
	case m.Kind == MsgWake || m.Kind == MsgResign || m.Kind == MsgRemoved:
		// These move no term: a replica that was removed may send them.
		return true
	case seeksVote && m.Term > n.term && n.hasLiveLeader(m.From) && (!m.Transfer || n.log.Config().dropped(m.From)):
		// An order to stand may have reached its replica after a removal.
		n.alertLeader()
		return false
	case m.Term > n.term && !m.Kind.fromLeader() && n.log.configAt(n.log.commit).dropped(m.From):
		// A removed replica's late answer must not unseat the leader either.
		return false
	case m.Term > n.term:
		// A PreVote, and a grant of one, carry a term that nobody has entered.
		if m.Kind != MsgPreVote && (m.Kind != MsgPreVoteReply || !m.Granted) {
			n.enterTerm(m.Term)
		}
	case m.Term < n.term:
		// With PreVote no election would ever tell the sender of the newer term.
		if m.Kind == MsgPreVote {
			n.send(m.From, Message{Kind: MsgPreVoteReply})
		} else if m.Kind.fromLeader() {
			n.send(m.From, Message{Kind: MsgHeartbeatReply})
		}
		return false
	}
	return true
}

// enterTerm moves to a later term, as a follower of nobody yet.
func (n *Node) enterTerm(term uint64) {
	n.stepDown()
	n.term, n.vote, n.earlyCampaignTerm = term, 0, term
	n.verified, n.acked, n.ackOwed = 0, 0, false
	n.disk.requireWrite()
}

// stepDown makes the node an awake follower of nobody.
func (n *Node) stepDown() {
	n.wake()
	if n.lead != nil {
		// Followers may be asleep, trusting this host's heartbeat.
		for i := range n.lead.followers {
			// A newcomer's replica ID is not yet its own until the entry that names it commits.
			if f := &n.lead.followers[i]; f.addedAt <= n.log.commit {
				n.send(f.Addr, Message{Kind: MsgResign})
			}
		}
		n.resetTimer()
	}
	n.leader, n.lead, n.campaign = Addr{}, nil, nil
}

// follow notes a sign of life from the current term's leader.
func (n *Node) follow(leader Addr) {
	n.wake()
	if n.leader != leader {
		n.resetTimer()
	}
	n.leader, n.campaign = leader, nil
	n.elapsed, n.leaderlessTimeouts, n.earlyCampaignTerm = 0, 0, 0
}

// send fills in a message's envelope and sends it at once.
func (n *Node) send(to Addr, m Message) {
	m.From, m.To = n.self, to
	if m.Term == 0 {
		m.Term = n.term
	}
	n.env.Send(m)
}

func (n *Node) live(h shard.HostID) bool { return n.env.Silence(h) < ElectionTicks }

func (n *Node) liveQuorum() bool {
	return n.log.Config().HasQuorum(func(m Member) bool { return n.live(m.Host) })
}
