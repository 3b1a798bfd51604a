package statedb

import (
	"bytes"
	"encoding/hex"
	"errors"
	"math/rand/v2"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/shard"
)

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // for the pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestManyShardsShareOneSyncAndAreSmallWhenIdle(t *testing.T) {
	db, drivers := testDB(t, memfs.New()), make([]driver, 10_000)
	for i := range drivers {
		drivers[i] = drive(t, db, shard.Info{ID: shard.ID(i + 1)})
		must(t, drivers[i].put(1, "v", "k"))
	}
	for _, d := range drivers {
		must(t, d.Sync(1))
	}
	if n := db.disk.Flushes(); n != 1 {
		t.Errorf("the syncs took %d flushes", n)
	}
	with := liveHeap()
	clear(drivers)
	if each := (with - liveHeap()) / int64(len(drivers)); each > 300 {
		t.Errorf("an idle replica has %d bytes", each)
	}
	runtime.KeepAlive(drivers)
}

func TestOnlyALargeShardIsDeletedWithARangeTombstone(t *testing.T) {
	db := testDB(t, memfs.New())
	for keys, want := range map[int]bool{10: false, 1000: true} {
		d := drive(t, db, shard.Info{ID: shard.ID(keys)})
		must(t, d.put(1, "v", numbered("k", keys)...))
		b := db.newBatch()
		must(t, d.eachRange(db.disk.Pebble, b.clear))
		if got := b.Count() == 1; got != want {
			t.Errorf("%d keys take %d tombstones", keys, b.Count())
		}
	}
}

func TestDeletedValuesLeaveTheDisk(t *testing.T) {
	keys, value, rng := numbered("k", 500), make([]byte, 8<<10), rand.NewChaCha8([32]byte{})
	deleteAll := func(d driver) error {
		return errors.Join(d.apply(2, func(tx *Tx) error {
			for _, key := range keys {
				red.Delete(tx, key)
			}
			return nil
		}), d.commit(2))
	}
	for _, info := range []shard.Info{{ID: 1}, wholeSpace} {
		for _, remove := range []func(driver) error{deleteAll, driver.Destroy} {
			synctest.Test(t, func(t *testing.T) {
				disk := memfs.New()
				d := drive(t, testDB(t, disk), info)
				must(t, d.apply(1, func(tx *Tx) error {
					for _, key := range keys {
						_, _ = rng.Read(value)
						red.Set(tx, key, string(value))
					}
					return nil
				}))
				must(t, errors.Join(d.commit(1), d.Sync(1)))
				full := disk.Used()
				must(t, remove(d))
				if time.Sleep(time.Minute); disk.Used() > full/20 {
					t.Errorf("%d of %d bytes are left", disk.Used(), full)
				}
			})
		}
	}
}

func TestAFullDiskStopsTheDatabaseAndNothingIsAcknowledged(t *testing.T) {
	disk := memfs.New()
	db := testDB(t, disk)
	d := drive(t, db, shard.Info{ID: 1})
	must(t, d.put(1, "v", "k"))
	disk.SetCapacity(disk.Used())
	syncErr := d.Sync(1)
	<-db.Done()
	_, queryErr := d.Query(func(*View) (string, error) { return "", nil })
	for i, err := range []error{syncErr, queryErr, d.put(2, "v", "k"), d.Destroy(), db.Err(), db.Close()} {
		if !errors.Is(err, syscall.ENOSPC) || errors.Is(err, shard.ErrRejected) {
			t.Errorf("call %d gives %v", i, err)
		}
	}
}

// These bytes are what docs/formats.md describes. They must never change.
func TestTheStoredFormat(t *testing.T) {
	db := testDB(t, memfs.New())
	var images []string
	for _, info := range []shard.Info{{ID: 1}, rangeInfo(2, "b", "x", 3)} {
		d := drive(t, db, info)
		must(t, errors.Join(d.apply(5, func(tx *Tx) error { red.Set(tx, "k", "v"); return nil }), d.commit(5)))
		image, err := bytesOf(d.Snapshot())
		must(t, err)
		images = append(images, hex.EncodeToString(image))
	}
	const id = `\x00\x00\x00\x00\x00\x00\x00`
	want := `"M` + id + `\x01\x00\x00\x00\x01"="5"
"M` + id + `\x02\x00\x00\x00\x01"="5"
"N` + id + `\x01ared\x00k"="\xa1v"
"R\x05spaceared\x00k"="\xa1v"
"S` + id + `\x01"="\x00\x05\x00"
"S` + id + `\x02"="\x00\x05\x05space\x01b\x01x\x03"
`
	if got := contents(t, db); !strings.HasPrefix(got, want) {
		t.Errorf("the database has\n%swant\n%s", got, want)
	}
	for i, want := range []string{"\x05RHDB\x01\x00\x06ared\x00k\x02\xa1v\x00\x00", "\x05RHDB\x01\x05\x01b\x01x\x03\x06ared\x00k\x02\xa1v\x00\x00"} {
		if images[i] != hex.EncodeToString([]byte(want)) {
			t.Errorf("snapshot %d is %s, want %x", i, images[i], want)
		}
	}
}

func TestWhatAnotherVersionOrKindStoredIsRefused(t *testing.T) {
	disk := memfs.New()
	db := testDB(t, disk)
	own, ranged := drive(t, db, shard.Info{ID: 2}), drive(t, db, rangeInfo(1, "", "m", 1))
	image := imageOf(t, rangeInfo(1, "", "m", 1), "v", "k")
	for want, err := range map[string]error{
		"format 2":         ranged.install(1, bytes.Replace(image, []byte("RHDB\x01"), []byte("RHDB\x02"), 1)),
		"malformed":        ranged.install(1, bytes.Replace(image, []byte("RHDB"), []byte("RHKV"), 1)),
		"outside":          ranged.install(1, bytes.Replace(image, []byte("\x00k"), []byte("\x00z"), 1)),
		"key space":        own.install(1, image),
		"left it are gone": ranged.install(1, bytes.Replace(image, []byte("RHDB"), []byte("RHDS"), 1)),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	for n := range image {
		if ranged.install(1, image[:n]) == nil {
			t.Errorf("a snapshot that is cut at byte %d is taken", n)
		}
	}
	if _, err := db.openReplica(shard.Info{ID: 1, Kind: "space"}, extent{}); err == nil {
		t.Error("a shard of a key space opens outside it")
	}
	must(t, errors.Join(db.disk.Pebble.Set([]byte{prefixFormat}, []byte("2"), pebble.NoSync), db.Close()))
	if _, err := openOn(disk); err == nil || !strings.Contains(err.Error(), `format "2"`) {
		t.Errorf("a newer database gives %v", err)
	}
}

// BenchmarkCommand adds to one of 10,000 counters, and commits after every 100 commands.
func BenchmarkCommand(b *testing.B) {
	db, err := Open(b.TempDir(), Config{})
	must(b, err)
	defer db.Close()
	d, counters, keys := drive(b, db, shard.Info{ID: 1}), NewTable[int]("counters"), numbered("k", 10_000)
	b.ReportAllocs()
	for i := uint64(0); b.Loop(); i++ {
		must(b, d.apply(i/100, func(tx *Tx) error {
			key := keys[i*7919%10_000]
			n, _ := counters.Get(tx, key)
			counters.Set(tx, key, n+1)
			return nil
		}))
		if i%100 == 99 {
			must(b, d.commit(i/100))
		}
	}
}
