package codec

import (
	"fmt"
	"math"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// A RecordKind says how a record bears on a replica's earlier ones.
type RecordKind uint8

// The kinds of record.
const (
	// RecordUpdate adds to the earlier records.
	RecordUpdate RecordKind = iota
	// RecordCheckpoint replaces them, so that they can be dropped.
	RecordCheckpoint
	// RecordRemoval says that the replicas up to this one are gone, and that
	// the data of the state machine in Snapshot is yet to be destroyed.
	RecordRemoval
	// RecordTombstone says that they are gone, data and all.
	RecordTombstone
)

// A Record is a change to one replica's stored state.
type Record struct {
	Shard   shard.ID
	Replica raft.ReplicaID
	Kind    RecordKind
	State   raft.HardState
	// Snapshot is set in a checkpoint and in a removal.
	Snapshot *Snapshot
	// Splits are the committed splits up to a checkpoint's base, from SplitsLevel on.
	Splits  []raft.Position
	Entries []raft.Entry
}

// FirstReplaced returns the index from which the record replaces the replica's entries,
// or zero if it leaves them as they are.
func (r *Record) FirstReplaced() uint64 {
	switch {
	case r.Kind == RecordCheckpoint:
		return r.Snapshot.Meta.Index + 1
	case len(r.Entries) > 0:
		return r.Entries[0].Index
	}
	return 0
}

// AppendRecord adds a record to a batch.
func AppendRecord(b []byte, r *Record) []byte {
	b, start := open(b, 1)
	b = appendUint(b, 1, uint64(r.Shard))
	b = appendUint(b, 2, uint64(r.Replica))
	b = appendUint(b, 3, uint64(r.Kind))
	b = appendUint(b, 4, r.State.Term)
	b = appendUint(b, 5, uint64(r.State.Vote))
	b = appendUint(b, 6, r.State.Commit)
	if r.Snapshot != nil {
		b = appendMessage(b, 7, snapshotToWire(r.Snapshot))
	}
	if len(r.Entries) > 0 {
		b = appendEntries(appendUint(b, 8, r.Entries[0].Index), 9, r.Entries)
	}
	return finish(appendPositions(b, 10, r.Splits), start)
}

// DecodeBatch calls fn for each record of a batch. Nothing in a record aliases
// the batch, but its slice of entries is reused.
func DecodeBatch(batch []byte, fn func(*Record) error) error {
	return DecodeBatchAt(batch, func(r *Record, _, _ int) error { return fn(r) })
}

// DecodeBatchAt also gives where each record begins and ends. Those bytes are a batch too.
func DecodeBatchAt(batch []byte, fn func(r *Record, from, to int) error) error {
	var r Record
	c := NewCursor(batch)
	for c.More() {
		from := len(batch) - len(c.Unread())
		if num, _, b := c.field(); num == 1 {
			if err := r.decode(b); err != nil {
				return err
			}
			c.Fail(fn(&r, from, len(batch)-len(c.Unread())))
		}
	}
	return c.Err()
}

func (r *Record) decode(b []byte) error {
	*r = Record{Entries: r.Entries[:0]}
	var first, kind uint64
	c := NewCursor(b)
	for c.More() {
		switch num, v, b := c.field(); num {
		case 1:
			r.Shard = shard.ID(v)
		case 2:
			r.Replica = raft.ReplicaID(v)
		case 3:
			kind = v
		case 4:
			r.State.Term = v
		case 5:
			r.State.Vote = raft.ReplicaID(v)
		case 6:
			r.State.Commit = v
		case 7:
			var err error
			r.Snapshot, err = decodeSnapshot(b)
			c.Fail(err)
		case 8:
			first = v
		case 9:
			e, err := decodeEntry(b, first+uint64(len(r.Entries)))
			r.Entries = append(r.Entries, e)
			c.Fail(err)
		case 10:
			var err error
			r.Splits, err = decodePositions(b)
			c.Fail(err)
		}
	}
	r.Kind = RecordKind(kind)
	if kind > uint64(RecordTombstone) || (r.Kind == RecordCheckpoint || r.Kind == RecordRemoval) != (r.Snapshot != nil) {
		c.Fail(fmt.Errorf("%w: shard %d has a record of kind %d, perhaps of a newer release", ErrMalformed, r.Shard, kind))
	}
	return c.Err()
}

// A RecordOutline is what can be read of a record without decoding it.
type RecordOutline struct {
	Shard shard.ID
	Kind  RecordKind
	// NamesFile is set if the record's image is in a file.
	NamesFile bool
}

// OutlineBatch calls fn for each record of a batch, with where it begins and ends.
func OutlineBatch(batch []byte, fn func(r RecordOutline, from, to int) error) error {
	c := NewCursor(batch)
	for c.More() {
		from := len(batch) - len(c.Unread())
		if num, _, b := c.field(); num == 1 {
			c.Fail(fn(outline(b), from, len(batch)-len(c.Unread())))
		}
	}
	return c.Err()
}

// outline leaves it to decode to find what is malformed.
func outline(record []byte) (r RecordOutline) {
	for c := NewCursor(record); c.More(); {
		switch num, v, b := c.field(); num {
		case 1:
			r.Shard = shard.ID(v)
		case 3:
			r.Kind = RecordKind(min(v, math.MaxUint8))
		case 4:
			if r.Kind == RecordUpdate {
				return r // Fields are written in order, and an update has no snapshot.
			}
		case 7:
			const imageField, fileField = 5, 2
			r.NamesFile = len(nested(nested(b, imageField), fileField)) > 0
		}
	}
	return r
}

// nested returns the bytes of a message's field, or nil.
func nested(message []byte, field protowire.Number) []byte {
	for c := NewCursor(message); c.More(); {
		if num, _, b := c.field(); num == field {
			return b
		}
	}
	return nil
}
