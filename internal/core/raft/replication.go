package raft

import "github.com/rafthost/raft-host/internal/core/quorum"

const (
	// maxAppendBytes is where a message of entries is cut. One entry may be larger.
	maxAppendBytes = 1 << 20
	// windowBytes is how much may be on its way to one follower, unacknowledged.
	windowBytes = 4 << 20
	// stallTicks is how long entries may go unacknowledged before the leader
	// asks whether they arrived.
	stallTicks = 2
)

// A mode is how the leader brings a follower up to date.
type mode uint8

const (
	probing   mode = iota // looking for where the logs agree, one empty append at a time
	streaming             // sending entries without waiting
	copying               // sending a snapshot
)

// A follower is the leader's record of another member.
type follower struct {
	Addr
	sides quorum.Sides
	mode  mode

	newcomer      bool
	probed        bool // a probe is out
	appended      bool // entries were sent during this tick
	asleep        bool // it was told to sleep
	outpaced      bool // it catches up more slowly than the shard is written to
	keepsSpareLog bool // it was told to sleep while it retained entries for a slower member

	silent  int // ticks since it last answered
	stalled int // ticks since match last rose
	// declined counts the transfers of leadership to it that were given up.
	declined int

	addedAt uint64 // the entry that must commit before it is addressed
	match   uint64 // it durably holds the log up to here
	next    uint64 // the next entry to send
	// window is where the unacknowledged entries begin. It is ahead of match
	// when streaming began on a guess.
	window uint64

	told   uint64 // the last commit index sent
	awaits uint64 // a commit index for which one of its reads waits
	round  uint64 // the last read round that it answered
	copied int64  // as shard.Progress.CopiedBytes
	sent   int64  // all the bytes of entries and snapshots that it was sent

	// These are nil unless it lacks entries that are no longer in memory.
	disk *fromDisk
	pace *pace
}

func (f *follower) probe(next uint64) { f.mode, f.next, f.probed = probing, next, false }

func (f *follower) stream(next uint64) { f.mode, f.next, f.window = streaming, next, next-1 }

// replicate sends a follower whatever its mode and the flow limits allow.
func (n *Node) replicate(f *follower) {
	l := &n.log
	if f.mode != copying && f.next <= l.compacted.Index {
		f.probe(l.compacted.Index + 1)
	}
	if f.mode == probing && !f.probed {
		f.probed = true
		n.sendAppend(f, nil)
	}
	if f.mode == streaming && f.next <= l.evicted.Index {
		if n.requestFromDisk(f); f.next <= l.evicted.Index {
			return
		}
	}
	f.disk = nil
	for f.mode == streaming && f.next <= l.Last() && l.offset(f.next-1)-l.offset(f.window) < windowBytes {
		through, start := f.next, l.offset(f.next-1)
		for through < l.Last() && l.offset(through+1)-start <= maxAppendBytes {
			through++
		}
		if !n.env.HasRoom(f.Host, l.offset(through)-start) {
			return
		}
		n.sendEntries(f, l.Entries(f.next-1, through))
	}
}

// sendEntries sends entries that begin at f.next, and moves that past them.
func (n *Node) sendEntries(f *follower, entries []Entry) {
	n.sendAppend(f, entries)
	var bytes int64
	for i := range entries {
		bytes += entries[i].Size()
	}
	f.next, f.appended, f.sent = f.next+uint64(len(entries)), true, f.sent+bytes
	if f.newcomer {
		f.copied += bytes
	}
}

// sendAppend with no entries only asks whether the follower holds the one before f.next.
func (n *Node) sendAppend(f *follower, entries []Entry) {
	n.send(f.Addr, Message{
		Kind:     MsgAppend,
		Prev:     n.log.position(f.next - 1),
		Entries:  entries,
		Commit:   n.log.commit,
		MinMatch: n.MinMatch(),
	})
}

// commitFor is the commit index that a follower can take without a log check.
func (n *Node) commitFor(f *follower) uint64 { return min(n.log.commit, f.match) }

func (n *Node) sendHeartbeat(f *follower) {
	f.told = n.commitFor(f)
	n.send(f.Addr, Message{Kind: MsgHeartbeat, Commit: f.told, MinMatch: n.MinMatch(), Round: n.lead.reads.sent})
}

// tickFollower keeps a follower from timing out, and repairs lost messages.
// New commit indexes go with appends, or wait for this heartbeat.
func (n *Node) tickFollower(f *follower) {
	if !f.appended || f.silent > 1 || f.told < n.commitFor(f) || f.round < n.lead.reads.sent {
		n.sendHeartbeat(f)
	}
	f.appended, f.probed = false, false
	if f.mode != streaming || f.match+1 >= f.next {
		f.stalled = 0
	} else if f.stalled++; f.stalled >= stallTicks && f.next > n.log.compacted.Index {
		f.stalled = 0
		n.sendAppend(f, nil)
	}
}

func (n *Node) onFollowerReply(m *Message) {
	if n.lead == nil {
		return
	}
	f := n.lead.follower(m.From)
	if f == nil {
		return
	}
	f.silent = 0
	if free := n.lead.freeRound; free != 0 && m.Round >= free {
		f.keepsSpareLog = false
	}
	switch {
	case m.Kind == MsgAccept && m.Match <= n.log.Last():
		n.onAccept(f, m.Match)
	case m.Kind == MsgReject:
		n.onReject(f, m)
	case m.Round > f.round && m.Round <= n.lead.reads.sent:
		f.round = m.Round
		n.confirmReads()
	}
}

func (n *Node) onAccept(f *follower, match uint64) {
	if f.mode == probing && match+1 >= f.next || f.mode == copying && match >= n.log.compacted.Index {
		f.stream(max(match, f.match) + 1)
	}
	if match <= f.match {
		return
	}
	f.match, f.stalled = match, 0
	f.next, f.window = max(f.next, match+1), max(f.window, match)
	n.continueTransfer(f)
	n.advanceCommit()
}

// onReject looks further back for where the logs agree (§5.3). If that is before the
// log on disk, the follower needs a snapshot (§7).
func (n *Node) onReject(f *follower, m *Message) {
	if f.mode == copying || m.Prev.Index <= f.match || f.mode == probing && m.Prev.Index != f.next-1 {
		return // an answer to an earlier question
	}
	agreed := max(f.match, min(m.Prev.Index-1, n.log.backOff(m.Last)))
	if agreed >= n.log.compacted.Index {
		f.probe(agreed + 1)
		return
	}
	f.mode = copying
	n.env.SendSnapshot(f.Addr)
}

// advanceCommit commits what a quorum durably holds (§5.3). The leader counts only
// what it has synced itself (thesis §10.2.1), and only on the sides that it belongs to (§6).
func (n *Node) advanceCommit() {
	index := n.reached(n.log.durable, func(f *follower) uint64 { return f.match })
	// An older term's entry can be on a majority and still be overwritten, so
	// it commits only along with one of this term (§5.4.2, Figure 8).
	if index >= n.lead.start {
		n.commitTo(index)
	}
	n.advanceChange()
}

// reached returns the highest index, or read round, that a quorum has reached.
func (n *Node) reached(own uint64, indexOf func(*follower) uint64) uint64 {
	var indexes quorum.Indexes
	indexes.Add(n.lead.sides, own)
	for i := range n.lead.followers {
		f := &n.lead.followers[i]
		indexes.Add(f.sides, indexOf(f))
	}
	return indexes.Reached()
}
