package engine

import (
	"cmp"
	"maps"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
)

const (
	// trackedBytes is the least write whose duplicates are looked for. Looking would
	// cost smaller writes more than their rare duplicates do.
	trackedBytes = 512
	// maxDuplicates bounds the attempts that wait for the reply to one write.
	maxDuplicates = 64
)

// writesInFlight keeps a leader from logging a write again while an earlier attempt at
// it awaits its reply, as when a client has lost patience and come through another
// host. The later attempts get the same reply. This only saves bytes: it is the table
// of results that makes a write take effect once.
type writesInFlight struct {
	w *worker
	// byID has the duplicates that wait for each write, and byCaller each write's first attempt.
	byID     map[writeID][]codec.Caller
	byCaller map[codec.Caller]writeID
}

// A writeID includes since, on which the verdict of the table of results depends.
type writeID struct {
	replica            *managedReplica
	client, seq, since uint64
}

// join reports whether a write is a duplicate, which the replica must not be given.
func (f *writesInFlight) join(m *managedReplica, q *codec.Request) bool {
	if len(q.Data) < trackedBytes || !m.Leading() || m.Blocked() {
		return false
	}
	id := writeID{m, q.ID.Client, q.ID.Seq, q.ID.Since}
	switch duplicates, inFlight := f.byID[id]; {
	case !inFlight:
		if f.byID == nil {
			f.byID, f.byCaller = make(map[writeID][]codec.Caller), make(map[codec.Caller]writeID)
		}
		if _, taken := f.byCaller[q.Caller]; !taken {
			f.byID[id], f.byCaller[q.Caller] = nil, id
		}
		return false
	case len(duplicates) < maxDuplicates:
		f.byID[id] = append(duplicates, q.Caller)
	default:
		f.w.reply(&codec.Reply{Shard: q.Shard, Caller: q.Caller, Code: codec.CodeBusy})
	}
	return true
}

// onReply gives a write's reply to its duplicates.
func (f *writesInFlight) onReply(r *codec.Reply) {
	id, inFlight := f.byCaller[r.Caller]
	if !inFlight || id.replica.id != r.Shard {
		return
	}
	duplicates := f.byID[id]
	delete(f.byCaller, r.Caller)
	delete(f.byID, id)
	for _, caller := range duplicates {
		same := *r
		same.Caller = caller
		f.w.reply(&same)
	}
}

// tick forgets the writes of replicas that have stopped, which may be answered late or never.
// It tells their duplicates so, since a host waits for good for its own replica's answer.
func (f *writesInFlight) tick() {
	var unanswered []codec.Reply
	maps.DeleteFunc(f.byCaller, func(_ codec.Caller, id writeID) bool {
		if id.replica.Running() {
			return false
		}
		for _, caller := range f.byID[id] {
			unanswered = append(unanswered, codec.Reply{Shard: id.replica.id, Caller: caller, Code: codec.CodeUnknown})
		}
		delete(f.byID, id)
		return true
	})
	// The simulator needs an order that does not depend on a map.
	slices.SortFunc(unanswered, func(a, b codec.Reply) int {
		return cmp.Or(cmp.Compare(a.Caller.Host, b.Caller.Host), cmp.Compare(a.Caller.Token, b.Caller.Token))
	})
	for i := range unanswered {
		f.w.reply(&unanswered[i])
	}
	if len(f.byCaller) == 0 {
		f.byID, f.byCaller = nil, nil
	}
}
