package watchcheck

import (
	"slices"
	"testing"

	"github.com/rafthost/raft-host/kv/ops"
)

func TestEveryLostRepeatedOrSwappedEventIsCaught(t *testing.T) {
	event := func(kind ops.EventType, op ops.Kind, value string, version uint64, expires int64) ops.Event {
		return ops.Event{Type: kind, Op: op, Entry: ops.Entry{Key: []byte("k"), Value: []byte(value), Version: version, Expires: expires}}
	}
	writes := map[string][]Write{"k": {
		{ops.Op{Kind: ops.Put, Value: []byte("1")}, 1, true},
		{ops.Op{Kind: ops.Increment, N: 2}, 0, false},
		{ops.Op{Kind: ops.Expire}, 3, true},
		{ops.Op{Kind: ops.Append, Value: []byte("a")}, 4, true},
		{ops.Op{Kind: ops.Delete}, 0, true},
		{ops.Op{Kind: ops.Put, Value: []byte("never")}, 0, false},
	}}
	sound := []ops.Event{
		event(ops.EventPut, ops.Put, "1", 1, 0), event(ops.EventPut, ops.Increment, "3", 2, 0), event(ops.EventPut, ops.Expire, "3", 3, 9),
		event(ops.EventExpire, 0, "", 3, 9), event(ops.EventPut, ops.Append, "a", 4, 0), event(ops.EventDelete, ops.Delete, "", 5, 0),
	}
	check := func(events []ops.Event) error { return (&Stream{events: events}).Check(writes, nil) }
	if err := check(sound); err != nil {
		t.Fatal(err)
	}
	for i := range sound {
		swapped, next := slices.Clone(sound), (i+1)%len(sound)
		swapped[i], swapped[next] = swapped[next], swapped[i]
		for fault, events := range map[string][]ops.Event{
			"lost": slices.Delete(slices.Clone(sound), i, i+1), "repeated": slices.Insert(slices.Clone(sound), i, sound[i]), "swapped": swapped,
		} {
			if check(events) == nil {
				t.Errorf("event %d is %s, and the check passes", i, fault)
			}
		}
	}
}
