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
// An error ends with the key's last events, and the writes that bear on them.
func (s *Stream) Check(writes map[string][]Write, final []ops.Entry) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	keys := map[string]*keyCheck{}
	for key, list := range writes {
		keys[key] = &keyCheck{pairs: newPairing(list)}
	}
	for i, e := range s.events {
		switch e.Type {
		case ops.EventSynced:
			for _, k := range keys {
				k.synced = true
			}
		case ops.EventFlush:
			for key, k := range keys {
				if slot := ops.Slot([]byte(key)); int(e.FirstSlot) <= slot && slot <= int(e.LastSlot) {
					k.entry, k.known, k.events = ops.Entry{}, true, append(k.events, e)
				}
			}
		default:
			k := keys[string(e.Key)]
			if k == nil {
				return fmt.Errorf("event %d, %v of %q at version %d: nobody wrote that key", i, e.Type, e.Key, e.Version)
			} else if err := k.step(e); err != nil {
				return fmt.Errorf("event %d, %v of %q at version %d: %w%s", i, e.Type, e.Key, e.Version, err, k.describe())
			}
		}
	}
	stored := map[string]ops.Entry{}
	for _, e := range final {
		stored[string(e.Key)] = e
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		k, want := keys[key], stored[key]
		if w, ok := k.pairs.missing(); ok {
			return fmt.Errorf("%q has no event for %v%s", key, w, k.describe())
		} else if k.entry.Version != want.Version || k.entry.Expires != want.Expires || !bytes.Equal(k.entry.Value, want.Value) {
			return fmt.Errorf("the events leave %q at version %d, and the store has %d%s", key, k.entry.Version, want.Version, k.describe())
		}
	}
	return nil
}

// A keyCheck replays one key's events.
type keyCheck struct {
	// entry is the key as its events leave it, once known is set.
	entry ops.Entry
	known bool
	// synced reports that the watch has given every key, so one without an event is absent.
	// It may still get an event for an expiry that had not been swept.
	synced  bool
	highest uint64
	events  []ops.Event
	pairs   *pairing
}

func (k *keyCheck) step(e ops.Event) error {
	switch k.events = append(k.events, e); {
	case e.Type == ops.EventExpire:
		if k.known && (k.entry.Version != e.Version || k.entry.Expires != e.Expires) || e.Expires == 0 {
			return errors.New("the key did not have that version and expiry")
		}
	case e.Version <= k.highest:
		return errors.New("it is repeated, or out of order")
	case e.Type == ops.EventPut && e.Op == 0:
		if k.known || k.synced {
			return errors.New("it is listed after another event")
		}
	case !k.pairs.add(func(w Write) bool { return (w.Version == 0 || w.Version == e.Version) && k.leadsTo(w.Op, e) }):
		return errors.New("it follows from no write that is left")
	}
	if k.entry, k.known, k.highest = (ops.Entry{}), true, max(k.highest, e.Version); e.Type == ops.EventPut {
		k.entry = e.Entry
	}
	return nil
}

func (k *keyCheck) leadsTo(op ops.Op, e ops.Event) bool {
	before, existed := k.entry.Value, k.entry.Version != 0
	switch {
	case op.Kind != e.Op || (op.Kind == ops.Delete) != (e.Type == ops.EventDelete):
		return false
	case op.Kind == ops.Put:
		return bytes.Equal(e.Value, op.Value)
	case !k.known && !k.synced:
		return bytes.HasSuffix(e.Value, op.Value)
	case op.Kind == ops.Append:
		return bytes.Equal(e.Value, slices.Concat(before, op.Value))
	case op.Kind == ops.Increment:
		n, _ := strconv.ParseInt(string(before), 10, 64) // an absent key counts as zero
		return string(e.Value) == strconv.FormatInt(n+op.N, 10)
	}
	return existed && (op.Kind == ops.Delete || bytes.Equal(e.Value, before))
}
