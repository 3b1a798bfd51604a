package raft

// onSnapshot replaces the log, unless it already holds the snapshot's last entry (§7): then the entries
// after it may have been acknowledged, and are kept.
func (n *Node) onSnapshot(m *Message) {
	meta := *m.SnapshotMeta
	if meta.Index > n.log.commit && !n.log.holds(meta.Position) {
		if n.commitSplits(meta.Position, m.Splits) {
			return // the leader sends another, and by then the split has been carried out
		}
		n.rollBackDurable(n.log.commit)
		n.log.learnSplits(m.Splits, meta.Index)
		n.log.reset(meta)
		n.requireReset()
		n.restoring = true
		n.removed = n.removed || meta.Config.dropped(n.self)
	}
	n.commitTo(meta.Index)
	n.verified, n.ackOwed = max(n.verified, n.log.commit), true
}

// Restored reports that the state machine has loaded the snapshot which replaced
// the log. Until then the node neither acknowledges nor campaigns, so it is not
// taken for caught up while it cannot serve.
func (n *Node) Restored() { n.restoring = false }

// Bootstrap gives a node that has no log yet the start of its shard: the Origin, or the
// split that made the shard. The node may have voted already, in a later term, and
// keeps that vote.
func (n *Node) Bootstrap(start SnapshotMeta) {
	n.log.reset(start)
	if n.term < start.Term {
		n.term, n.vote = start.Term, 0
	}
	n.requireReset()
}

// SnapshotSent ends the transfer that SendSnapshot began. The index is the
// snapshot's, or zero if the transfer failed.
func (n *Node) SnapshotSent(to Addr, index uint64, bytes int64) {
	if n.lead == nil {
		return
	}
	f := n.lead.follower(to)
	if f == nil {
		return
	}
	f.copied += bytes
	if f.mode == copying {
		f.probe(max(index, n.log.compacted.Index) + 1)
		f.probed = true // ask at the next tick, if it has not answered by then
	}
}
