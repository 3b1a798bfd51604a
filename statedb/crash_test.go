package statedb

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/shard"
)

// A step is something that a host does to its replicas, and does again if a crash loses it.
type step struct {
	name string
	// durable means that once the step has returned, no crash may lose it.
	durable bool
	shard   shard.Info
	do      func(driver) error
}

func (s step) run(db *DB) error {
	d, err := openDriver(db, s.shard)
	if err != nil {
		return err
	}
	return s.do(d)
}

// A flushingReader makes each batch of a restore reach the disk by itself.
type flushingReader struct {
	io.Reader
	db *DB
}

func (r flushingReader) Read(p []byte) (int, error) {
	if err := r.db.disk.Flush(); err != nil {
		return 0, err
	}
	return r.Reader.Read(p)
}

// lifeOf returns the steps of a shard from its first commit to its end.
func lifeOf(t *testing.T, info, restored shard.Info, between ...step) []step {
	image := imageOf(t, restored, strings.Repeat("r", 100<<10), "b", "c")
	return slices.Concat([]step{
		{"commit", false, info, func(d driver) error { return d.put(1, "1", append(numbered("a", 70), "z")...) }},
		{"commit and sync", true, info, func(d driver) error { return errors.Join(d.put(2, "2", "g", "n"), d.Sync(2)) }},
	}, between, []step{
		{"restore", true, info, func(d driver) error {
			if err := d.Restore(flushingReader{bytes.NewReader(image), d.db}); err != nil {
				return err
			}
			return errors.Join(d.commit(9), d.Sync(9))
		}},
		{"destroy", true, info, driver.Destroy},
	})
}

func TestAPowerCutAtAnyWriteLeavesAShardAtOneOfItsSteps(t *testing.T) {
	info := shard.Info{ID: 1}
	cutEverywhere(t, lifeOf(t, info, info))
}

func TestAPowerCutAtAnyWriteLeavesAParentAndItsChildAtOneOfTheirSteps(t *testing.T) {
	child := rangeInfo(2, "m", "", 2)
	// The parent's snapshot is from after a second split, which this host has missed.
	steps := lifeOf(t, wholeSpace, rangeInfo(1, "", "f", 3),
		step{"split", true, wholeSpace, func(d driver) error {
			if _, err := d.Split(child); err != nil {
				return err
			}
			return d.commit(3)
		}},
		step{"start the child", false, wholeSpace, func(d driver) error {
			image, err := bytesOf(d.Split(child))
			if err == nil {
				d, err = openDriver(d.db, child)
			}
			if err != nil {
				return err
			}
			return d.install(3, image)
		}},
		step{"commit in the child", false, child, func(d driver) error { return d.put(4, "4", "p") }})
	cutEverywhere(t, append(steps, step{"destroy the child", true, child, func(d driver) error {
		if got, err := d.Query(func(v *View) (string, error) { return list(v, red), nil }); got != "n=2 p=4 z=1" {
			return errors.Join(errors.New("the child has "+got), err)
		}
		return d.Destroy()
	}}))
}

// cutEverywhere cuts the power before each change that the steps make to the disk. The
// database must then be as it was after some step, from which the rest go on as before.
func cutEverywhere(t *testing.T, steps []step) {
	db, states := testDB(t, memfs.New()), []string{""}
	for _, s := range steps {
		must(t, s.run(db))
		states = append(states, contents(t, db))
	}
	if left := states[len(steps)]; left != "" {
		t.Fatalf("after the last step the database has\n%s", left)
	}
	partial := 0
	for n := int64(1); ; n++ {
		disk := memfs.New()
		durable, begun := runUntilCut(t, disk, n, steps)
		if durable == len(steps) {
			break
		}
		disk.Crash(rand.New(rand.NewPCG(uint64(n), 0)))
		db := testDB(t, disk)
		at := slices.Index(states[durable:begun+1], contents(t, db))
		if stored, _, _ := readRecord(db.disk.Pebble, 1); stored.phase == phaseRestoring && steps[begun-1].name == "restore" {
			partial++
			checkPartial(t, db, stored)
			at = begun - 1 - durable
		} else if at < 0 {
			t.Fatalf("a cut at write %d, in %q, left\n%s", n, steps[begun-1].name, contents(t, db))
		}
		for i := durable + at; i < len(steps); i++ {
			must(t, steps[i].run(db))
			if got := contents(t, db); got != states[i+1] {
				t.Fatalf("after a cut at write %d, %q leaves\n%swant\n%s", n, steps[i].name, got, states[i+1])
			}
		}
		must(t, db.Close())
	}
	if partial == 0 {
		t.Error("no cut fell within the restore")
	}
}

// runUntilCut returns how many steps are sure to survive a cut at the nth write, and how many were begun.
func runUntilCut(t *testing.T, disk *memfs.FS, n int64, steps []step) (durable, begun int) {
	db := testDB(t, disk)
	var writes atomic.Int64
	disk.SetHook(func(op memfs.Op) error {
		if slices.Contains([]memfs.OpKind{memfs.OpCreate, memfs.OpWrite, memfs.OpSync, memfs.OpSyncDir}, op.Kind) && writes.Add(1) == n {
			return memfs.ErrPowerCut
		}
		return nil
	})
	for _, s := range steps {
		begun++
		if err := s.run(db); err != nil {
			if writes.Load() < n {
				t.Fatalf("with a cut at write %d, %q: %v", n, s.name, err)
			}
			break
		} else if s.durable {
			durable = begun
		}
	}
	_ = db.disk.Abandon() // it reports the cut
	disk.SetHook(nil)
	return durable, begun
}

// checkPartial checks that a replica with a part of a snapshot has the host restore it again.
func checkPartial(t *testing.T, db *DB, stored record) {
	info := shard.Info{ID: 1}
	if stored.inSpace() {
		info = wholeSpace
	}
	d := drive(t, db, info)
	marks, err := d.Marks()
	must(t, err)
	_, queryErr := d.Query(func(*View) (string, error) { return "", nil })
	_, snapshotErr := d.Snapshot()
	if len(marks) > 0 || !errors.Is(queryErr, errPartial) || !errors.Is(snapshotErr, errPartial) || !errors.Is(d.commit(1), errPartial) {
		t.Fatalf("a partial replica has the marks %q, and gives %v and %v", marks, queryErr, snapshotErr)
	}
}
