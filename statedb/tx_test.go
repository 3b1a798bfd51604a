package statedb

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

func TestTransactionsActAsCopiesOfAMapDo(t *testing.T) {
	db, rng, errFailed := testDB(t, memfs.New()), rand.New(rand.NewPCG(1, 2)), errors.New("failed")
	keys := []string{"", "\x00", "a", "a\x00", "a\xff", "b", "\xff", "\xff\xff"}
	key := func() string { return keys[rng.IntN(len(keys))] }
	// Their IDs and tables are next to each other in the database.
	drivers := []driver{drive(t, db, shard.Info{ID: 0xff}), drive(t, db, shard.Info{ID: 0x100}), drive(t, db, shard.Info{ID: 1<<64 - 1}), drive(t, db, wholeSpace)}
	tables := []Table[int]{NewTable[int]("t"), NewTable[int]("t\x01"), NewTable[int]("t\xff")}
	models := map[[2]int]map[string]int{}
	for index := range 6000 {
		which := [2]int{rng.IntN(len(drivers)), rng.IntN(len(tables))}
		d, table, model := drivers[which[0]], tables[which[1]], map[string]int{}
		maps.Copy(model, models[which])
		fails := rng.IntN(3) == 0
		err := d.apply(uint64(index), func(tx *Tx) error {
			for range rng.IntN(8) {
				randomOperation(t, rng, tx, table, model, key)
			}
			if fails {
				return errFailed
			}
			return nil
		})
		if !fails {
			must(t, err)
			models[which] = model
		} else if !errors.Is(err, shard.ErrRejected) || err.Error() != errFailed.Error() {
			t.Fatalf("a failed command gave %v", err)
		}
		if rng.IntN(10) == 0 {
			must(t, d.commit(uint64(index)))
		}
	}
}

func randomOperation(t *testing.T, rng *rand.Rand, tx *Tx, table Table[int], model map[string]int, key func() string) {
	k := key()
	want, present := model[k]
	switch rng.IntN(5) {
	case 0:
		if got, found := table.Get(tx, k); got != want || found != present {
			t.Errorf("Get(%q) is %d, %v, want %d, %v", k, got, found, want, present)
		}
	case 1:
		if delete(model, k); table.Delete(tx, k) != present {
			t.Errorf("Delete(%q) does not give %v", k, present)
		}
	case 2:
		keys, scan := Range{k, key()}, table.Scan
		var got, want []string
		for _, k := range slices.Sorted(maps.Keys(model)) {
			if k >= keys.Start && (keys.End == "" || k < keys.End) {
				want = append(want, fmt.Sprint(k, model[k]))
			}
		}
		if rng.IntN(2) == 0 {
			scan = table.ScanBackward
			slices.Reverse(want)
		}
		for k, v := range scan(tx, keys) {
			if got = append(got, fmt.Sprint(k, v)); rng.IntN(4) == 0 {
				randomOperation(t, rng, tx, table, model, key)
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("a scan of %q gives %q, want %q", keys, got, want)
		}
	default:
		model[k] = rng.Int()
		table.Set(tx, k, model[k])
	}
}

func TestAnOperationThatFailsRejectsItsCommandWhateverThatDoesNext(t *testing.T) {
	d := drive(t, testDB(t, memfs.New()), rangeInfo(1, "b", "m", 1))
	must(t, d.put(1, "old", "c"))
	large := strings.Repeat("x", 8<<20)
	for name, c := range map[string]struct {
		do   func(*Tx)
		want error
	}{
		"a key before":  {func(tx *Tx) { red.Set(tx, "a", "") }, router.ErrWrongRange},
		"a key after":   {func(tx *Tx) { red.Delete(tx, "m") }, router.ErrWrongRange},
		"a wider scan":  {func(tx *Tx) { _ = maps.Collect(red.Scan(tx, Range{Start: "c"})) }, router.ErrWrongRange},
		"and a panic":   {func(tx *Tx) { v, _ := red.Get(tx, "z"); _ = v[0] }, router.ErrWrongRange},
		"a long key":    {func(tx *Tx) { red.Get(tx, "c"+large[:MaxKeyBytes]) }, ErrTooLarge},
		"a large value": {func(tx *Tx) { red.Set(tx, "c", large+large) }, ErrTooLarge},
		"many values": {func(tx *Tx) {
			for range 1000 {
				red.Set(tx, "c", large)
			}
		}, ErrTooLarge},
		"a bad name":     {func(tx *Tx) { NewTable[int]("a\x00b").Get(tx, "c") }, shard.ErrRejected},
		"a bad type":     {func(tx *Tx) { NewTable[struct{ F any }]("t").Get(tx, "c") }, shard.ErrRejected},
		"the zero table": {func(tx *Tx) { Table[int]{}.Set(tx, "c", 1) }, shard.ErrRejected},
	} {
		err := d.apply(2, func(tx *Tx) error {
			blue.Set(tx, "d", "scanned")
			list(tx, blue)
			red.Set(tx, "c", "new")
			c.do(tx)
			return nil
		})
		if !errors.Is(err, c.want) || !errors.Is(err, shard.ErrRejected) {
			t.Errorf("%s: %v", name, err)
		}
		must(t, d.commit(2))
		d.has(t, "c=old")
	}
}

func TestAnEntryCannotStageMoreThanItsLimit(t *testing.T) {
	d := drive(t, testDB(t, memfs.New()), shard.Info{ID: 1})
	set := func(tx *Tx) error { red.Set(tx, "k", strings.Repeat("x", 1000)); return nil }
	must(t, d.apply(1, set))
	if d.staged.entryBytes < 1000 || d.Staged() < 1000 {
		t.Fatalf("%d bytes are counted, and %d staged", d.staged.entryBytes, d.Staged())
	}
	d.staged.entryBytes = maxEntryWriteBytes - 1500
	must(t, d.apply(1, set))
	if err := d.apply(1, set); !errors.Is(err, ErrEntryFull) {
		t.Errorf("past the limit: %v", err)
	}
	must(t, d.apply(2, set))
}

func TestAValueFromANewerBuildStopsACommandButNotAQuery(t *testing.T) {
	type (
		older struct{ A int }
		newer struct{ A, B int }
	)
	d := drive(t, testDB(t, memfs.New()), shard.Info{ID: 1})
	must(t, d.apply(1, func(tx *Tx) error { NewTable[newer]("t").Set(tx, "k", newer{1, 2}); return nil }))
	must(t, d.commit(1))
	table := NewTable[older]("t")
	if got, err := d.Query(func(v *View) (string, error) { return fmt.Sprint(table.Get(v, "k")), nil }); got != "{1} true" || err != nil {
		t.Errorf("the query gives %q, %v", got, err)
	}
	err := d.apply(2, func(tx *Tx) error { table.Get(tx, "k"); return shard.Rejection("no such key") })
	if err == nil || errors.Is(err, shard.ErrRejected) || !strings.Contains(err.Error(), `table "t"`) {
		t.Errorf("the command gives %v", err)
	}
}

func TestATxIsUselessAfterItsCommandAndOtherPanicsAreNotHidden(t *testing.T) {
	d := drive(t, testDB(t, memfs.New()), shard.Info{ID: 1})
	var kept *Tx
	must(t, errors.Join(d.apply(1, func(tx *Tx) error { kept = tx; return nil }), d.put(1, "v", "k")))
	red.Set(kept, "late", "v")
	if _, found := red.Get(kept, "k"); found || list(kept, red) != "" || kept.Err() == nil {
		t.Error("the Tx still works")
	}
	d.has(t, "k=v")
	defer func() {
		if recover() != "bug" {
			t.Error("the panic was hidden")
		}
	}()
	_ = d.apply(2, func(*Tx) error { panic("bug") })
}

func TestAScanOfAViewEndsWhenItsCallerLeaves(t *testing.T) {
	d := drive(t, testDB(t, memfs.New()), shard.Info{ID: 1})
	must(t, d.put(1, "v", "a", "b"))
	view, err := d.View()
	must(t, err)
	defer view.Close()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	seen := ""
	_, err = view.Query(ctx, func(v *View) (string, error) {
		for key := range red.Scan(v, Range{}) {
			seen += key
			cancel()
		}
		return seen, nil
	})
	if seen != "a" || !errors.Is(err, context.Canceled) {
		t.Errorf("the scan saw %q, and gave %v", seen, err)
	}
}

func TestKeysOfPartsSortByThemAndStayWithTheFirst(t *testing.T) {
	texts := []string{"", "\x00", "\x00\x01", "\x00\xff", "\x01", "a", "a\x00", "a\x00\x01b", "a\x01", "ab", "\xff"}
	var all [][]string
	for _, a := range texts {
		all = append(all, []string{a})
		for _, b := range texts {
			all = append(all, []string{a, b}, []string{a, b, a})
		}
	}
	for _, x := range all {
		key := Key(x...)
		if !slices.Equal(Parts(key), x) {
			t.Fatalf("%q comes back as %q", x, Parts(key))
		}
		for _, y := range all {
			if strings.Compare(key, Key(y...)) != slices.Compare(x, y) {
				t.Fatalf("%q and %q are out of order", x, y)
			}
		}
		for _, text := range texts {
			if Prefix(Key(text, "")).contains(key) != (x[0] == text && len(x) > 1) {
				t.Fatalf("the prefix of %q is wrong about %q", text, x)
			}
			if !hasZero(text) && (key < text) != (x[0] < text) {
				t.Fatalf("a split at %q takes %q from its first part", text, x)
			}
		}
	}
}
