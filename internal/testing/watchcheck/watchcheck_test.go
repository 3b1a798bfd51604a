package watchcheck

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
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

func increment(n int64) Write { return Write{Op: ops.Op{Kind: ops.Increment, N: n}} }

func incremented(value int64, version uint64) ops.Event {
	return ops.Event{Type: ops.EventPut, Op: ops.Increment, Entry: ops.Entry{Key: []byte("k"), Value: strconv.AppendInt(nil, value, 10), Version: version}}
}

var synced = ops.Event{Type: ops.EventSynced}

// checkKey takes the last event's word for what the store has.
func checkKey(writes []Write, events ...ops.Event) error {
	var final []ops.Entry
	if last := events[len(events)-1]; last.Type == ops.EventPut {
		final = append(final, last.Entry)
	}
	return (&Stream{events: events}).Check(map[string][]Write{"k": writes}, final)
}

func TestWritesWithUnknownOutcomesRunInAnyOrder(t *testing.T) {
	// Two increments of a new key time out, and both commit: the second one first.
	writes, events := []Write{increment(1), increment(20)}, []ops.Event{incremented(20, 597), incremented(21, 598)}
	for i := range events {
		if err := checkKey(writes, slices.Insert(slices.Clone(events), i, synced)...); err != nil {
			t.Errorf("synced after %d events: %v", i, err)
		}
	}
}

func TestKeyIsAbsentIfTheWatchSyncedWithoutIt(t *testing.T) {
	writes, listed := []Write{increment(1), increment(20)}, incremented(21, 2)
	listed.Op = 0
	for name, e := range map[string]ops.Event{"the second of two events": incremented(21, 2), "a listing": listed} {
		if err := checkKey(writes, e); err != nil {
			t.Errorf("%s, before the watch has synced: %v", name, err)
		}
		if checkKey(writes, synced, e) == nil {
			t.Errorf("%s passes as the first event after the watch has synced", name)
		}
	}
}

func TestErrorShowsTheEventsAndTheWrites(t *testing.T) {
	err := checkKey([]Write{increment(7), increment(9)}, synced, incremented(7, 3), incremented(14, 4))
	for _, want := range []string{
		"no write that is left", `put at version 3, value "7"`, `put at version 4, value "14"`,
		"increment by 7, which need not have an event, paired with an event", "increment by 9",
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q is not in: %v", want, err)
		}
	}
}

func TestPairingAgreesWithTryingEveryWay(t *testing.T) {
	random, verdicts := rand.New(rand.NewPCG(1, 2)), map[bool]int{}
	for range 5000 {
		writes, fits := make([]Write, 1+random.IntN(6)), make([]uint, random.IntN(6))
		var required uint
		for i := range writes {
			if writes[i] = (Write{Version: uint64(i), Required: random.IntN(3) == 0}); writes[i].Required {
				required |= 1 << i
			}
		}
		p, got := newPairing(writes), true
		for e := range fits {
			fits[e] = random.UintN(1 << len(writes))
			got = got && p.add(func(w Write) bool { return fits[e]>>w.Version&1 == 1 })
		}
		_, missing := p.missing()
		got = got && !missing

		var possible func(e int, used uint) bool
		possible = func(e int, used uint) bool {
			if e == len(fits) {
				return required&^used == 0
			}
			for i := range writes {
				if (fits[e]&^used)>>i&1 == 1 && possible(e+1, used|1<<i) {
					return true
				}
			}
			return false
		}
		if verdicts[got]++; got != possible(0, 0) {
			t.Fatalf("the events fit %b, %b are required, and the verdict is %v", fits, required, got)
		}
	}
	if min(verdicts[true], verdicts[false]) < 1000 {
		t.Errorf("the verdicts are lopsided: %v", verdicts)
	}
}
