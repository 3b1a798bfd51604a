package ops

import (
	"fmt"

	"github.com/rafthost/raft-host/feed"
)

// A WatchRequest says which changes to follow. The zero value is those of every key, from now on.
type WatchRequest struct {
	// Key is what the keys start with, unless Exact is set. If it holds a
	// whole {tag}, only that tag's shard is followed.
	Key []byte
	// Exact watches just Key, and not all the keys that start with it.
	Exact bool
	// Initial begins with the present keys, each as an [EventPut], and goes on with no gap and no
	// repeat. A key that changes before its turn is left to the event of that change.
	Initial bool
	// After, unless empty, is a cursor from a watch of the same keys, on any host. The watch
	// goes on from there, and Initial makes no difference.
	After string
	// KeysOnly leaves out the values.
	KeysOnly bool
	// Progress also yields an [EventProgress] whenever the cursor moves without a change. A cursor
	// that is stored only with rare changes can grow too old while other keys are written.
	Progress bool
}

// An EventType says what an [Event] reports. The numbers never change.
type EventType uint8

// The types of event.
const (
	// EventPut reports a key's new value or expiry.
	EventPut EventType = iota + 1
	// EventDelete reports that a key was deleted.
	EventDelete
	// EventExpire reports that a key has expired.
	EventExpire
	// EventFlush reports that all the keys of some slots were deleted. Each shard has its own.
	EventFlush
	// EventSynced comes once in a watch with Initial, when the events so far give every key as it
	// was at some time since the watch began.
	EventSynced
	// EventProgress only moves the cursor.
	EventProgress
)

// String returns the type's name in lower case, such as "put".
func (t EventType) String() string {
	names := [...]string{"", "put", "delete", "expire", "flush", "synced", "progress"}
	if t == 0 || int(t) >= len(names) {
		return fmt.Sprintf("event %d", uint8(t))
	}
	return names[t]
}

// An Event is one committed change. A transaction has one for each key that it changed. Its
// bytes may be shared with other watchers, so do not change them.
type Event struct {
	// Entry is the key as the change left it. The Version of an EventDelete or an EventFlush is
	// above all that its keys had before, and that of an EventExpire is the one that expired.
	Entry
	// Type is what happened.
	Type EventType
	// Op is the last operation of the transaction that changed the key. It is zero for a key that
	// Initial lists.
	Op Kind
	// More reports that the next event is of the same transaction.
	More bool
	// FirstSlot and LastSlot are those of an EventFlush.
	FirstSlot, LastSlot uint16
	// Position is in the history of the key's shard. It is zero for a key that Initial lists.
	Position feed.Position
}

// Changes are the next events of a watch, for a server to pass on. They are all of one shard, or
// all listed by Initial.
type Changes struct {
	// Events are in order.
	Events []Event
	// Step moves the cursor, and has no events of its own. It is zero for listed keys.
	Step feed.Batch
	// Synced reports that an [EventSynced] follows the events.
	Synced bool
}
