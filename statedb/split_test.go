package statedb

import (
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

var upperHalf = rangeInfo(2, "m", "", 2)

func parentOn(t *testing.T, db *DB) driver {
	parent := drive(t, db, wholeSpace)
	must(t, parent.put(1, "1", "a", "m", "z"))
	return parent
}

func TestAParentsRestoreOrDestroyLeavesItsChildAlone(t *testing.T) {
	image := imageOf(t, rangeInfo(1, "", "m", 2), "2", "b")
	for name, act := range map[string]func(driver) error{
		"restore": func(d driver) error { return d.install(9, image) },
		"destroy": driver.Destroy,
	} {
		// The parent that acts was opened before the split, or after it, or is the one that split.
		for which := range 3 {
			db := testDB(t, memfs.New())
			before, parent := drive(t, db, wholeSpace), parentOn(t, db)
			first, err := bytesOf(parent.Split(upperHalf))
			must(t, errors.Join(err, parent.commit(2)))
			acting, child := []driver{before, drive(t, db, wholeSpace), parent}[which], drive(t, db, upperHalf)
			var wg sync.WaitGroup
			wg.Go(func() { err = act(acting) })
			childErr := errors.Join(child.install(2, first), child.put(3, "3", "p"))
			wg.Wait()
			must(t, errors.Join(err, childErr))
			child.has(t, "m=1 p=3 z=1")
			if name == "restore" {
				acting.has(t, "b=2")
				must(t, acting.Destroy())
			}
			if must(t, child.Destroy()); contents(t, db) != "" {
				t.Errorf("%s leaves\n%s", name, contents(t, db))
			}
		}
	}
}

func TestAChildWaitsForAParentThatMissedTheSplit(t *testing.T) {
	for _, letGo := range []func(driver) error{
		driver.Destroy,
		func(d driver) error { return d.install(9, imageOf(t, rangeInfo(1, "", "m", 2), "2", "b")) },
	} {
		db := testDB(t, memfs.New())
		parent, child, image := parentOn(t, db), drive(t, db, upperHalf), imageOf(t, upperHalf, "3", "p")
		if child.Reserve(child.Claim()) || !errors.Is(child.install(5, image), errHeld) || !errors.Is(child.commit(5), errHeld) {
			t.Fatal("the child took its parent's keys")
		}
		must(t, child.Destroy())
		parent.has(t, "a=1 m=1 z=1")
		must(t, letGo(parent))
		if child = drive(t, db, upperHalf); !child.Reserve(child.Claim()) {
			t.Fatal("the parent has kept the keys")
		}
		child.has(t, "")
		must(t, child.install(5, image))
		child.has(t, "p=3")
	}
}

func TestAChildThatIsDestroyedDuringTheHandOverLeavesNothingAfterACrash(t *testing.T) {
	disk := memfs.New()
	db := testDB(t, disk)
	parent := parentOn(t, db)
	_, err := parent.Split(upperHalf)
	must(t, err)
	parent.staged.child = nil // as if the commit had yet to reach its last step
	must(t, errors.Join(parent.commit(2), drive(t, db, upperHalf).Destroy(), db.Close()))

	db = testDB(t, disk)
	parent = drive(t, db, wholeSpace)
	if again, err := parent.Split(upperHalf); again == nil || err != nil {
		t.Fatalf("the host does not hear of the child again: %v", err)
	}
	must(t, drive(t, db, upperHalf).Destroy())
	if again, err := parent.Split(upperHalf); again != nil || err != nil {
		t.Fatalf("the child comes back: %v", err)
	}
	if must(t, parent.Destroy()); contents(t, db) != "" {
		t.Errorf("the database has\n%s", contents(t, db))
	}
}

func TestBadSplitsAreRefusedAndChangeNothing(t *testing.T) {
	db := testDB(t, memfs.New())
	d := drive(t, db, rangeInfo(1, "c", "x", 1))
	must(t, errors.Join(d.put(1, "1", "c", "w"), drive(t, db, shard.Info{ID: 7}).commit(1)))
	for _, child := range []shard.Info{
		{ID: 2}, {ID: 2, Params: []byte("junk")}, rangeInfo(2, "a", "x", 2), rangeInfo(2, "c", "x", 2), rangeInfo(2, "x", "x", 2),
		rangeInfo(2, "y", "x", 2), rangeInfo(2, "m", "n", 2), rangeInfo(2, "m", "", 2), rangeInfo(2, Key("m", "1"), "x", 2),
	} {
		if _, err := d.Split(child); !errors.Is(err, shard.ErrRejected) {
			t.Errorf("a split into %q gives %v", child.Params, err)
		}
	}
	if _, err := d.Split(rangeInfo(7, "m", "x", 2)); err == nil || errors.Is(err, shard.ErrRejected) {
		t.Errorf("a split into another shard's ID gives %v", err)
	}
	must(t, d.commit(2))
	d.has(t, "c=1 w=1")
}

func TestKeySpacesDoNotShareKeys(t *testing.T) {
	db := testDB(t, memfs.New())
	first, second := parentOn(t, db), drive(t, db, shard.Info{ID: 2, Kind: "spacea", Params: wholeSpace.Params})
	must(t, errors.Join(second.put(1, "2", "a"), first.Destroy()))
	second.has(t, "a=2")
}

func TestOnlyLiveValuesMakeAShardOversized(t *testing.T) {
	noise := make([]byte, 1000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	keys := numbered("k", 100)
	oversized := func(then command, keys ...string) string {
		db := testDB(t, memfs.New())
		db.splitBytes = 50_000
		d := drive(t, db, wholeSpace)
		must(t, d.apply(1, func(tx *Tx) error {
			for _, key := range keys {
				rand.Shuffle(len(noise), func(i, j int) { noise[i], noise[j] = noise[j], noise[i] })
				red.Set(tx, key, string(noise))
			}
			return nil
		}))
		must(t, errors.Join(d.commit(1), d.Sync(1), d.apply(2, then), d.commit(2)))
		key, err := db.Oversized(t.Context(), host.Shard{}, router.Range{Shard: 1})
		must(t, err)
		return key
	}
	nothing := func(*Tx) error { return nil }
	if key := oversized(nothing, keys...); key < "k0045" || key > "k0055" {
		t.Errorf("a full shard is split at %q", key)
	}
	if key := oversized(nothing, keys[:40]...); key != "" {
		t.Errorf("a small shard is split at %q", key)
	}
	deleteMost := func(tx *Tx) error {
		for _, key := range keys[10:] {
			red.Delete(tx, key)
		}
		return nil
	}
	if key := oversized(deleteMost, keys...); key != "" {
		t.Errorf("deleted values split a shard at %q", key)
	}
	group := numbered(Key("one", ""), 100)
	if key := oversized(nothing, group...); key != "" {
		t.Errorf("the keys of one first part are split at %q", key)
	}
	if key := oversized(nothing, append(group, Key("two", "a"), Key("two", strings.Repeat("b", 9)))...); key != "two" {
		t.Errorf("the keys of two first parts are split at %q", key)
	}
}
