// Package watchcursor moves the cursor of a watch of the store, one event at a time. The store,
// its servers and its client all do that, and must arrive at the same cursors.
package watchcursor

import (
	"encoding/binary"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/kv/ops"
)

// A Tracker is a watch's place, which moves as [Tracker.Next] takes events.
//
// While keys are listed, the cursor's note is the length of a description of the listing, the
// description, and the key at which to go on. Only the store reads the description. From the end
// of the listing until [ops.EventSynced], both are empty.
type Tracker struct {
	// Cursor is after the last event that was taken.
	Cursor feed.Cursor
	// pending is what is left of the changes that were added last.
	pending ops.Changes
	moved   bool
}

// Add gives the tracker the next changes, once Next has taken all of the last.
func (t *Tracker) Add(changes ops.Changes) {
	t.pending, t.moved = changes, len(changes.Events) == 0 && changes.Step.End.Shard != 0
	t.settle()
}

// Skip moves the cursor past some changes.
func (t *Tracker) Skip(changes ops.Changes) {
	if n := len(changes.Events); n > 0 {
		changes.Events = changes.Events[n-1:]
	}
	for t.Add(changes); t.Next(new(ops.Event), false); {
	}
}

// Next takes the next event, if one is left. It makes an [ops.EventProgress] only if asked to.
func (t *Tracker) Next(e *ops.Event, progress bool) bool {
	switch p := &t.pending; {
	case len(p.Events) > 0:
		*e, p.Events = p.Events[0], p.Events[1:]
		if p.Step.End.Shard != 0 {
			t.endListing()
			t.Cursor.Set(feed.Place{Shard: p.Step.End.Shard, Position: e.Position})
		} else if description, _, ok := t.Listing(); ok {
			t.SetListing(description, append(e.Key[:len(e.Key):len(e.Key)], 0))
		}
		t.settle()
	case p.Synced:
		*e, p.Synced, t.moved, t.Cursor.Note = ops.Event{Type: ops.EventSynced}, false, false, nil
	case t.moved && progress:
		*e, t.moved = ops.Event{Type: ops.EventProgress}, false
	default:
		return false
	}
	return true
}

func (t *Tracker) settle() {
	if p := &t.pending; len(p.Events) == 0 && p.Step.End.Shard != 0 {
		t.endListing()
		t.Cursor.Advance(&p.Step)
		p.Events, p.Step = nil, feed.Batch{}
	}
}

func (t *Tracker) endListing() {
	if len(t.Cursor.Note) > 1 {
		t.SetListing(nil, nil)
	}
}

// Listing returns the parts of the note, if there is one.
func (t *Tracker) Listing() (description, from []byte, ok bool) {
	length, n := binary.Uvarint(t.Cursor.Note)
	if n <= 0 || length > uint64(len(t.Cursor.Note)-n) {
		return nil, nil, false
	}
	return t.Cursor.Note[n:][:length], t.Cursor.Note[n:][length:], true
}

// SetListing is the reverse of Listing.
func (t *Tracker) SetListing(description, from []byte) {
	t.Cursor.Note = append(append(binary.AppendUvarint(nil, uint64(len(description))), description...), from...)
}
