package raft

// onSnapshot replaces the log, unless it already holds the cut: then the entries
// after it may have been acknowledged, and are kept.
func (n *Node) onSnapshot(m *Message) {
	cut := *m.Cut
	if cut.Index > n.log.commit && !n.log.holds(cut.Position) {
		if n.commitSplits(cut.Position, m.Splits) {
			return // the leader sends another, and by then the split has been carried out
		}
		n.distrust(n.log.commit)
		n.log.learnSplits(m.Splits, cut.Index)
		n.log.reset(cut)
		n.RequireWrite(true)
		n.restoring = true
		n.removed = n.removed || cut.Config.dropped(n.self)
	}
	n.commitTo(cut.Index)
	n.verified, n.ackOwed = max(n.verified, n.log.commit), true
}

// Restored reports that the state machine has loaded the snapshot which replaced
// the log. Until then the node neither acknowledges nor campaigns, so it is not
// taken for caught up while it cannot serve.
func (n *Node) Restored() { n.restoring = false }

// Found gives a node that has no log yet the start of its shard. It keeps any
// vote that it has cast.
func (n *Node) Found(first *Config) {
	n.log.reset(Cut{Origin, first})
	if n.term < Origin.Term {
		n.term = Origin.Term
	}
	n.RequireWrite(true)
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
		f.probe(max(index, n.log.first.Index) + 1)
		f.probed = true // ask at the next tick, if it has not answered by then
	}
}
