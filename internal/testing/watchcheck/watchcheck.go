// Package watchcheck checks what a watcher of the store saw against the writes that clients made.
// The simulator and the campaign share it.
package watchcheck

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"

	"github.com/rafthost/raft-host/kv/ops"
)

// A Write is one that changed a key, or may have.
type Write struct {
	// Op is a Put, Append, Increment, Expire or Delete.
	Op ops.Op
	// Version is the key's version after it. It is zero for a Delete, and if it is not known.
	Version uint64
	// Required reports that it certainly changed the key, and began after the watch did.
	Required bool
}

// A Stream is the events of one watch that began with Initial, through all its moves between
// hosts. It is safe for concurrent use.
type Stream struct {
	mu     sync.Mutex
	events []ops.Event
}

// Add records the next event.
func (s *Stream) Add(e ops.Event) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events = append(s.events, e)
}

// Len returns the number of events.
func (s *Stream) Len() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.events)
}

// Check requires that each event is that of one write, that each required write has an event, that
// a key's events follow from each other, and that they end in the keys that the store now has.
func (s *Stream) Check(writes map[string][]Write, final []ops.Entry) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	keys := map[string]*keyCheck{}
	for key, list := range writes {
		keys[key] = &keyCheck{unseen: slices.Clone(list)}
	}
	for i, e := range s.events {
		if e.Type == ops.EventFlush {
			for key, k := range keys {
				if slot := ops.Slot([]byte(key)); int(e.FirstSlot) <= slot && slot <= int(e.LastSlot) {
					k.entry, k.known = ops.Entry{}, true
				}
			}
		} else if e.Type != ops.EventSynced {
			if err := keys[string(e.Key)].step(e); err != nil {
				return fmt.Errorf("event %d, %v of %q at version %d: %w", i, e.Type, e.Key, e.Version, err)
			}
		}
	}
	stored := map[string]ops.Entry{}
	for _, e := range final {
		stored[string(e.Key)] = e
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		k, want := keys[key], stored[key]
		if i := slices.IndexFunc(k.unseen, func(w Write) bool { return w.Required }); i >= 0 {
			return fmt.Errorf("%q has no event for operation %d at version %d", key, k.unseen[i].Op.Kind, k.unseen[i].Version)
		} else if k.entry.Version != want.Version || k.entry.Expires != want.Expires || !bytes.Equal(k.entry.Value, want.Value) {
			return fmt.Errorf("the events leave %q at version %d, and the store has %d", key, k.entry.Version, want.Version)
		}
	}
	return nil
}

// A keyCheck replays one key's events.
type keyCheck struct {
	// entry is the key as its events leave it, once known is set.
	entry   ops.Entry
	known   bool
	highest uint64
	// unseen are the writes that have had no event yet.
	unseen []Write
}

func (k *keyCheck) step(e ops.Event) error {
	switch {
	case k == nil:
		return errors.New("nobody wrote that key")
	case e.Type == ops.EventExpire:
		if k.known && (k.entry.Version != e.Version || k.entry.Expires != e.Expires) || e.Expires == 0 {
			return errors.New("the key did not have that version and expiry")
		}
	case e.Version <= k.highest:
		return errors.New("it is repeated, or out of order")
	case e.Type == ops.EventPut && e.Op == 0:
		if k.known {
			return errors.New("it is listed after another event")
		}
	default:
		if !k.take(e) {
			return errors.New("it follows from no write that is left")
		}
	}
	if k.entry, k.known, k.highest = (ops.Entry{}), true, max(k.highest, e.Version); e.Type == ops.EventPut {
		k.entry = e.Entry
	}
	return nil
}

// take finds an event's write. Those whose versions are not known can stand in for each other.
func (k *keyCheck) take(e ops.Event) bool {
	for _, fits := range []func(Write) bool{
		func(w Write) bool { return w.Version == e.Version },
		func(w Write) bool { return w.Version == 0 && w.Required },
		func(w Write) bool { return w.Version == 0 },
	} {
		if i := slices.IndexFunc(k.unseen, func(w Write) bool { return fits(w) && k.leadsTo(w.Op, e) }); i >= 0 {
			k.unseen = slices.Delete(k.unseen, i, i+1)
			return true
		}
	}
	return false
}

func (k *keyCheck) leadsTo(op ops.Op, e ops.Event) bool {
	before, existed := k.entry.Value, k.entry.Version != 0
	switch {
	case op.Kind != e.Op || (op.Kind == ops.Delete) != (e.Type == ops.EventDelete):
		return false
	case op.Kind == ops.Put:
		return bytes.Equal(e.Value, op.Value)
	case !k.known:
		return bytes.HasSuffix(e.Value, op.Value)
	case op.Kind == ops.Append:
		return bytes.Equal(e.Value, slices.Concat(before, op.Value))
	case op.Kind == ops.Increment:
		n, _ := strconv.ParseInt(string(before), 10, 64) // an absent key counts as zero
		return string(e.Value) == strconv.FormatInt(n+op.N, 10)
	}
	return existed && (op.Kind == ops.Delete || bytes.Equal(e.Value, before))
}
