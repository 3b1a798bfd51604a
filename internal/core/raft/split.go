package raft

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/shard"
)

// A split's child exists only on the replicas that carry out the entry: a snapshot
// of the parent does not hold it. So for the child to be on a majority, each replica
// that acknowledged the entry must carry it out before it lets go of its log, whether
// to a snapshot or to its own removal.
//
// Such a replica may never have heard that the entry committed, and whoever could
// tell it may have compacted its log or taken a snapshot since. Every replica therefore
// remembers where its shard's committed splits were, and passes that on with each
// snapshot and each notice of removal.

// ProposeSplit appends a split. Its child takes the configuration as of that
// entry, which therefore must not be part of a change.
func (n *Node) ProposeSplit(data []byte) (uint64, error) {
	if err := n.mayReconfigure(); err != nil {
		return 0, err
	}
	switch c := n.log.Config(); {
	case c.Phase != shard.Stable:
		return 0, fmt.Errorf("%w: %s", shard.ErrChangeUnderWay, describeChange(c))
	case c.Index > n.log.commit:
		return 0, ErrNotYet
	}
	index := n.appendOwn(Entry{Kind: EntrySplit, Data: data})
	// The child has no quorum until the followers know that the entry has committed.
	for i := range n.lead.followers {
		n.SendCommitEarly(n.lead.followers[i].Host, index)
	}
	return index, nil
}

// Splits returns the positions of the splits up to a committed index. It gives only
// the last of each term, which proves the others.
func (l *Log) Splits(through uint64) []Position {
	var last []Position
	all := l.splitsThrough(through)
	for i, p := range all {
		if i == len(all)-1 || all[i+1].Term != p.Term {
			last = append(last, p)
		}
	}
	return last
}

// HasSplit reports whether the log has or had a split after one index, through another.
func (l *Log) HasSplit(after, through uint64) bool {
	s := l.splitsThrough(through)
	return len(s) > 0 && s[len(s)-1].Index > after
}

// commitSplits is called before the log is given up, with positions that are known
// to be committed. It commits the splits that they prove, and reports whether there
// were any.
func (n *Node) commitSplits(committed Position, splits []Position) bool {
	l := &n.log
	if !l.HasSplit(l.commit, l.Last()) {
		return false
	}
	var proven uint64
	for _, p := range append([]Position{committed}, splits...) {
		// One leader wrote all the entries of a term, so a committed one shows that
		// the earlier ones are too, with all that precedes them (Log Matching, §5.3).
		if i := l.backOff(p); i > l.evicted.Index && l.position(i).Term == p.Term {
			proven = max(proven, i)
		}
	}
	if !l.HasSplit(l.commit, proven) {
		return false
	}
	if n.lead != nil {
		n.stepDown() // a later leader committed what this one could not
	}
	n.commitTo(proven)
	return true
}

func (l *Log) splitsThrough(index uint64) []Position {
	i := len(l.splits)
	for i > 0 && l.splits[i-1].Index > index {
		i--
	}
	return l.splits[:i]
}

// learnSplits prepares for a snapshot at an index. It keeps the committed splits, and
// adds those that the snapshot's sender knows of.
func (l *Log) learnSplits(splits []Position, index uint64) {
	l.splits = append(l.splitsThrough(l.commit), splits...)
	slices.SortFunc(l.splits, func(a, b Position) int { return cmp.Compare(a.Index, b.Index) })
	l.splits = slices.Compact(l.splitsThrough(index))
}
