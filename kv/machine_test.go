package kv

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

func randomCommand(rng *rand.Rand) []byte {
	switch n := rng.IntN(200); {
	case n == 0:
		return allSlots.appendTo([]byte{typeFlush})
	case n < 10:
		return []byte{typeSweep}
	}
	kinds := []ops.Kind{ops.Get, ops.Watch, ops.Put, ops.Put, ops.Delete, ops.Increment, ops.Append, ops.SetRange, ops.Expire}
	txn := ops.Txn{Partial: rng.IntN(2) == 0}
	tag := rng.IntN(3)
	for range 1 + rng.IntN(3) {
		o := ops.Op{
			Kind: kinds[rng.IntN(len(kinds))], Key: fmt.Appendf(nil, "{%d}%d", tag, rng.IntN(3)),
			Value: fmt.Append(nil, rng.IntN(10)), N: rng.Int64N(2) * largeValueBytes, Return: rng.IntN(4) == 0,
		}
		if o.Kind == ops.Put || o.Kind == ops.Expire {
			o.Expiry = ops.Expiry{Mode: ops.ExpiryMode(rng.IntN(3)), Millis: rng.Int64N(60)}
		}
		txn.Ops = append(txn.Ops, o)
	}
	return encodeTxn(&txn, view{})
}

// One replica commits after every command. The other commits seldom, sweeps on
// its own, restarts, and is restored over stale keys. Neither may be able to tell.
func TestReplicasAgreeWhateverTheirLocalHistory(t *testing.T) {
	for seed := range uint64(8) {
		rng := rand.New(rand.NewPCG(seed, 0))
		a, b := newReplica(t), newReplica(t)
		for step := range 1000 {
			a.now += rng.Int64N(5)
			b.now = a.now
			command := randomCommand(rng)
			if !bytes.Equal(a.command(command), b.command(command)) {
				t.Fatalf("seed %d: the replies differ at step %d", seed, step)
			}
			a.commit()
			switch rng.IntN(40) {
			case 0:
				b.commit()
				b = openReplica(t, b.db, 1, span{})
			case 1:
				b.do(putUntil("stale", "key", b.now+5))
				b.commit()
				must(t, b.Restore(bytes.NewReader(a.image())))
			case 2:
				must(t, b.reclaim(newExecution(b.machine)))
			case 3:
				if !bytes.Equal(a.image(), b.image()) {
					t.Fatalf("seed %d: the snapshots differ at step %d", seed, step)
				}
			}
		}
		for _, r := range []*replica{a, b} {
			r.now = a.clock + 100
			r.command([]byte{typeSweep})
			r.commit()
			d, err := replyOf(r.Query(appendBytes(allSlots.appendTo(view{}.appendTo([]byte{typeCount})), nil)))
			must(t, err)
			if live, kept, indexed := int(d.Uint()), stored(t, r.db, prefixData), stored(t, r.db, prefixExpiry); kept != live || indexed != 0 {
				t.Errorf("seed %d: %d keys live, but %d stored and %d indexed", seed, live, kept, indexed)
			}
		}
	}
}

func TestVersionsNeverRepeat(t *testing.T) {
	r := newReplica(t)
	var last uint64
	for _, between := range []func(){
		func() {},
		func() { r.do(on(ops.Delete, "k")) },
		func() { r.command(allSlots.appendTo([]byte{typeFlush})) },
		func() { r.do(on(ops.Delete, "k")); r.commit(); r = openReplica(t, r.db, 1, allSlots) },
		func() {
			r.do(on(ops.Delete, "k"))
			image := r.image()
			r = newReplica(t)
			must(t, r.Restore(bytes.NewReader(image)))
		},
	} {
		between()
		version := r.do(put("k", "v")).Version
		if version <= last {
			t.Fatalf("version %d follows %d", version, last)
		}
		last = version
	}
}

func TestExpiredKeyNeverComesBack(t *testing.T) {
	r := newReplica(t)
	r.do(putUntil("k", "v", 2000))
	if got, err := r.read(view{now: 1999}, on(ops.Get, "k")); err != nil || !got[0].Found {
		t.Errorf("before its time: %v, %v", got, err)
	}
	if _, err := r.read(view{now: 2000}, on(ops.Get, "k")); !errors.Is(err, errOverdue) {
		t.Errorf("a read decided the expiry by its own clock: %v", err)
	}
	if got, err := r.read(view{now: 2000, stale: true}, on(ops.Get, "k")); err != nil || got[0].Found {
		t.Errorf("a stale read: %v, %v", got, err)
	}
	r.now = 2000
	r.command([]byte{typeTick})
	if got, err := r.read(view{now: 1500}, on(ops.Get, "k")); err != nil || got[0].Found {
		t.Errorf("a reader with a slow clock: %v, %v", got, err)
	}
}

func TestSweepsAreBoundedAndOnlyForShardsWithExpiries(t *testing.T) {
	r := newReplica(t)
	r.do(put("plain", "v"))
	r.commit()
	if len(r.db.sweeps.times) != 0 {
		t.Fatal("a shard without expiries is scheduled")
	}
	for i := range sweepKeys + 10 {
		r.do(putUntil(fmt.Sprint(i), "v", 2000))
	}
	r.do(putUntil("late", "v", 4000))
	for _, step := range []struct {
		now             int64
		keys, scheduled int
	}{{2000, 12, 1}, {2000, 2, 1}, {3999, 2, 1}, {4000, 1, 0}} {
		r.now = step.now
		r.command([]byte{typeSweep})
		r.commit()
		if keys, scheduled := stored(t, r.db, prefixData), len(r.db.sweeps.times); keys != step.keys || scheduled != step.scheduled {
			t.Errorf("%d keys and %d shards scheduled, want %+v", keys, scheduled, step)
		}
	}
}

func TestSnapshotIsOfOneInstant(t *testing.T) {
	r := newReplica(t)
	r.do(put("k", "old"))
	want := r.image()
	s, err := r.Snapshot()
	must(t, err)
	r.do(put("k", "new"))
	r.commit()
	must(t, r.Destroy())
	var got bytes.Buffer
	_, err = s.WriteTo(&got)
	must(t, errors.Join(err, s.Close()))
	if !bytes.Equal(got.Bytes(), want) {
		t.Errorf("got %q, want %q", got.Bytes(), want)
	}
	for n := range want {
		if r.Restore(bytes.NewReader(want[:n])) == nil {
			t.Errorf("the first %d bytes of a snapshot were accepted", n)
		}
	}
}

func TestStoredBytesNeverChange(t *testing.T) {
	r := newReplica(t)
	r.do(putUntil("foo", "bar", 2000))
	const want = "\x05RHKV\x01\x08\x00\xff\x7f\x01\x01\x00\xe8\x07" + "\x06d\x2f\x96foo\x06\x01\xd0\x0fbar" + "\x04w\x2f\x96\x21\x01\x01" + "\x00\x00"
	if got := r.image(); string(got) != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestSyncedCommitsAndDestroySurviveAPowerCut(t *testing.T) {
	fs := vfs.NewCrashableMem()
	db := testDB(t, fs)
	low, high := span{0, 8191, 1}, span{8192, ops.Slots - 1, 1}
	kept, gone := openReplica(t, db, 1, high), openReplica(t, db, 2, low)
	gone.do(putUntil("bar", "v", 9000))
	gone.commit()
	kept.do(put("foo", "synced"))
	kept.commit()
	must(t, kept.Sync(1))
	check := func(wantKeys, wantMarks int) {
		t.Helper()
		after := testDB(t, fs.CrashClone(vfs.CrashCloneCfg{}))
		r := openReplica(t, after, 1, high)
		marks, err := r.Marks()
		must(t, err)
		goneMarks, err := openReplica(t, after, 2, low).Marks()
		must(t, err)
		value, keys := r.do(on(ops.Get, "foo")).Value, stored(t, after, prefixData)
		if string(value) != "synced" || len(marks) != 1 || marks[0][0] != 1 || keys != wantKeys || len(goneMarks) != wantMarks {
			t.Errorf("value %q, marks %v and %v, %d keys", value, marks, goneMarks, keys)
		}
	}
	check(2, 1)
	must(t, gone.Destroy())
	kept.do(put("foo", "not synced"))
	kept.commit()
	check(1, 0)
}

func TestSyncsShareAFlush(t *testing.T) {
	db := testDB(t, vfs.NewMem())
	var replicas []*replica
	for i := range 100 {
		r := openReplica(t, db, shard.ID(i+1), span{i, i, 1})
		r.command([]byte{typeTick})
		r.commit()
		replicas = append(replicas, r)
	}
	var wg sync.WaitGroup
	for _, r := range replicas {
		wg.Go(func() {
			if err := r.Sync(1); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	flushes := db.disk.Flushes()
	replicas[0].command([]byte{typeTick})
	replicas[0].commit()
	must(t, replicas[0].Sync(1))
	if after := db.disk.Flushes(); flushes < 1 || flushes > 2 || after != flushes {
		t.Errorf("100 syncs took %d flushes, and one of a flushed commit %d more", flushes, after-flushes)
	}
}

func TestDiskFaultStopsTheStoreNotTheProcess(t *testing.T) {
	for _, file := range []string{".sst", "MANIFEST"} {
		toggle := &errorfs.Toggle{Injector: errorfs.InjectorFunc(func(op errorfs.Op) error {
			if op.Kind.ReadOrWrite() == errorfs.OpIsWrite && strings.Contains(op.Path, file) {
				return errorfs.ErrInjected
			}
			return nil
		})}
		r := openReplica(t, testDB(t, errorfs.Wrap(vfs.NewMem(), toggle)), 1, allSlots)
		r.do(put("k", "v"))
		r.commit()
		toggle.On()
		if err := r.Sync(1); err == nil || !strings.Contains(err.Error(), "injected") {
			t.Errorf("%s: Sync returned %v", file, err)
		}
		<-r.db.Done()
		if r.Commit(shard.Mark{Index: 2}) == nil || r.db.Close() == nil {
			t.Errorf("%s: the store carried on", file)
		}
	}
}

func TestNewerFormatIsRefused(t *testing.T) {
	fs := vfs.NewMem()
	db := testDB(t, fs)
	must(t, errors.Join(db.pebble.Set([]byte{prefixFormat}, []byte("3"), pebble.NoSync), db.Close()))
	if _, err := openDB(fs, "store", Config{Logger: quiet}); err == nil || !strings.Contains(err.Error(), `format "3"`) {
		t.Errorf("got %v", err)
	}
	for _, magic := range []string{"RHKV\x02", "RHKS\x02"} {
		image := appendBytes(appendBytes(nil, []byte(magic)), nil)
		if err := newReplica(t).Restore(bytes.NewReader(image)); err == nil || !strings.Contains(err.Error(), "format 2") {
			t.Errorf("%q: got %v", magic, err)
		}
	}
}

func liveHeap() int64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

var restoreMiB = flag.Int("restore-mib", 128, "size of the shard that TestRestoreStreams restores")

func TestRestoreStreams(t *testing.T) {
	db, err := OpenDB(t.TempDir(), Config{Logger: quiet})
	must(t, err)
	defer db.Close()
	r := openReplica(t, db, 1, allSlots)
	base, peak := liveHeap(), int64(0)
	in, out := io.Pipe()
	go func() {
		random, value := rand.NewChaCha8([32]byte{}), make([]byte, 4<<10)
		b := appendBytes(appendBytes(nil, []byte(snapshotMagic)), r.appendTo(nil))
		for i := range *restoreMiB << 8 {
			_, _ = random.Read(value)
			value[0], value[1] = 1, 0
			_, _ = out.Write(b)
			b = appendBytes(appendBytes(b[:0], fmt.Appendf(appendSlot(nil, prefixData, 7), "%09d", i)), value)
			if i%1000 == 0 {
				// Built with cgo, Pebble keeps its memtables and cache outside the heap.
				m := db.pebble.Metrics()
				peak = max(peak, liveHeap()-base, int64(m.MemTable.Size+m.MemTable.ZombieSize)+m.BlockCache.Size)
			}
		}
		_, _ = out.Write(append(b, 0, 0))
	}()
	must(t, r.Restore(in))
	r.commit()
	t.Logf("%d MiB restored with %d MiB of heap", *restoreMiB, peak>>20)
	if keys := stored(t, db, prefixData); peak > 64<<20 || keys != *restoreMiB<<8 {
		t.Errorf("%d keys restored with %d MiB of heap", keys, peak>>20)
	}
}

func putCommands(n int) []shard.Command {
	commands := make([]shard.Command, n)
	random, value := rand.NewChaCha8([32]byte{}), make([]byte, 256)
	for i := range commands {
		_, _ = random.Read(value)
		commands[i] = shard.Command{Time: time.UnixMilli(1), Data: encodeTxn(&ops.Txn{Ops: []ops.Op{{Kind: ops.Put, Key: value[:16], Value: value}}}, view{})}
	}
	return commands
}

func TestBlindPutsReadNothing(t *testing.T) {
	r := newReplica(t)
	r.pebble, r.batch = nil, r.writer() // a read would now panic
	commands := putCommands(1000)
	if allocs := testing.AllocsPerRun(5, func() { must(t, r.Apply(commands)) }); allocs > 20 {
		t.Errorf("1,000 puts made %v allocations", allocs)
	}
}

func BenchmarkApplyPuts(b *testing.B) {
	db, err := OpenDB(b.TempDir(), Config{Logger: quiet})
	must(b, err)
	defer db.Close()
	r, commands := openReplica(b, db, 1, allSlots), putCommands(1<<19)
	b.ReportAllocs()
	b.ResetTimer()
	for i := 0; i < b.N; i += 64 {
		must(b, r.Apply(commands[i%len(commands):][:64]))
		r.commit()
	}
}
