package engine

import (
	"maps"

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
	w        *worker
	byID     map[writeID]*writeInFlight
	byCaller map[codec.Caller]*writeInFlight
}

// A writeID includes since, on which the verdict of the table of results depends.
type writeID struct {
	replica            *managedReplica
	client, seq, since uint64
}

type writeInFlight struct {
	id         writeID
	duplicates []codec.Caller
}

// join reports whether a write is a duplicate, which the replica must not be given.
func (f *writesInFlight) join(m *managedReplica, q *codec.Request) bool {
	if len(q.Data) < trackedBytes || !m.Leading() || m.Blocked() {
		return false
	}
	id := writeID{m, q.ID.Client, q.ID.Seq, q.ID.Since}
	switch first := f.byID[id]; {
	case first == nil:
		if f.byID == nil {
			f.byID, f.byCaller = make(map[writeID]*writeInFlight), make(map[codec.Caller]*writeInFlight)
		}
		if f.byCaller[q.Caller] == nil {
			first = &writeInFlight{id: id}
			f.byID[id], f.byCaller[q.Caller] = first, first
		}
		return false
	case len(first.duplicates) < maxDuplicates:
		first.duplicates = append(first.duplicates, q.Caller)
	default:
		f.w.reply(&codec.Reply{Shard: q.Shard, Caller: q.Caller, Code: codec.CodeBusy})
	}
	return true
}

// onReply gives a write's reply to its duplicates.
func (f *writesInFlight) onReply(r *codec.Reply) {
	first := f.byCaller[r.Caller]
	if first == nil || first.id.replica.id != r.Shard {
		return
	}
	delete(f.byCaller, r.Caller)
	delete(f.byID, first.id)
	for _, caller := range first.duplicates {
		same := *r
		same.Caller = caller
		f.w.reply(&same)
	}
}

// tick forgets the writes of replicas that have stopped, which may never be answered.
// Their duplicates fare as they do.
func (f *writesInFlight) tick() {
	maps.DeleteFunc(f.byCaller, func(_ codec.Caller, write *writeInFlight) bool {
		stopped := !write.id.replica.Running()
		if stopped {
			delete(f.byID, write.id)
		}
		return stopped
	})
	if len(f.byCaller) == 0 {
		f.byID, f.byCaller = nil, nil
	}
}
