package raft

import "fmt"

// onAppend is the receiver's side of AppendEntries (§5.3). It takes entries only if the
// log holds the one before them, which keeps the Log Matching Property, and it never
// overwrites a committed entry.
func (n *Node) onAppend(m *Message) {
	l := &n.log
	// Committed entries are the same in every later leader's log.
	if m.Prev.Index > l.commit && !l.holds(m.Prev) {
		n.sendAfterSync(m.From, Message{Kind: MsgReject, Prev: m.Prev, Last: l.position(max(l.commit, l.backOff(m.Prev)))})
		return
	}
	for _, e := range m.Entries {
		if e.Index <= l.commit || l.holds(Position{e.Index, e.Term}) {
			continue
		}
		if e.Index <= l.Last() {
			l.truncate(e.Index - 1)
			n.rollBackDurable(e.Index - 1)
			// Even a leader that contradicts itself cannot have a missing entry committed.
			n.verified = min(n.verified, e.Index-1)
		}
		l.append(e)
	}
	n.verified = max(n.verified, l.commit, m.Prev.Index+uint64(len(m.Entries)))
	n.ackOwed = n.ackOwed || len(m.Entries) == 0 // a probe wants an answer, new or not
	n.minMatch = m.MinMatch
	n.commitTo(min(m.Commit, n.verified))
}

// acknowledge tells the leader how much of its log is durable here.
func (n *Node) acknowledge() {
	match := min(n.verified, n.log.durable)
	if match <= n.acked && !n.ackOwed || !n.disk.barrierSynced() || n.restoring || n.leader == (Addr{}) {
		return
	}
	n.acked, n.ackOwed = match, false
	n.send(n.leader, Message{Kind: MsgAccept, Match: match})
}

// onHeartbeat answers from memory. The answer says only that this replica has
// entered no later term, which no crash can make untrue of the past.
func (n *Node) onHeartbeat(m *Message) {
	if n.takeCommit(m) {
		n.send(m.From, Message{Kind: MsgHeartbeatReply, Round: m.Round})
	}
}

// takeCommit adopts a commit index that rests on this replica's own
// acknowledgement, and reports whether the log bears that out.
func (n *Node) takeCommit(m *Message) bool {
	if m.Commit > n.log.Last() {
		n.fault = fmt.Errorf("the log ends at %d, but this replica acknowledged %d: its data was lost or rolled back",
			n.log.Last(), m.Commit)
		return false
	}
	n.minMatch = m.MinMatch
	n.commitTo(m.Commit)
	return true
}
