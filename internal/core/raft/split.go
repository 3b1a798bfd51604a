package raft

import (
	"fmt"

	"github.com/rafthost/raft-host/shard"
)

// ProposeSplit appends a split. Its child takes the configuration as of that
// entry, which therefore must not be part of a change.
func (n *Node) ProposeSplit(data []byte) (uint64, error) {
	if err := n.mayReconfigure(); err != nil {
		return 0, err
	}
	switch c := n.log.config(); {
	case c.Phase != shard.Stable:
		return 0, fmt.Errorf("%w: %s", shard.ErrChangeUnderWay, describeChange(c))
	case c.Index > n.log.commit:
		return 0, ErrNotYet
	}
	index := n.appendOwn(Entry{Kind: EntrySplit, Data: data})
	// The child has no quorum until the followers know that the entry has committed.
	for i := range n.lead.followers {
		n.Expedite(n.lead.followers[i].Host, index)
	}
	return index, nil
}

// Inherit gives a node that has no log yet the start of a split's child. It may
// have voted already, in a term past the cut's, and keeps that vote.
func (n *Node) Inherit(cut Cut) {
	n.log.reset(cut)
	if n.term < cut.Term {
		n.term, n.vote = cut.Term, 0
	}
	n.RequireWrite(true)
}
