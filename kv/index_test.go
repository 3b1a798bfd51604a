package kv

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

func indexedReplica(t testing.TB, fs vfs.FS) *replica {
	t.Helper()
	r := openReplica(t, testDB(t, fs), 1, allSlots)
	must(t, r.db.enableIndexes())
	r.commit()
	return r
}

func (r *replica) buildIndex() (steps int) {
	for ; r.keyIndex.phase != indexWhole; steps++ {
		r.command([]byte{typeSweep})
		r.commit()
	}
	return steps
}

func (r *replica) list(q listQuery, v view) (listing, error) {
	q.span = r.span
	d, err := replyOf(r.Query(q.encode(typeScanRange, v)))
	if err != nil {
		return listing{}, err
	}
	return d.listing(), d.finish()
}

// checkRange compares the replica's scans and count of a range with its records.
func (r *replica) checkRange(keys ops.Range, limit int) {
	r.t.Helper()
	r.commit()
	var want []string
	records := map[string]record{}
	must(r.t, iterate(r.pebble, r.bounds(prefixData), func(it *pebble.Iterator) error {
		for ok := it.First(); ok; ok = it.Next() {
			rec, err := recordAt(it)
			must(r.t, err)
			if key := string(it.Key()[slotKeyBytes:]); inRange(key, keys) && !rec.expiredBy(r.clock) {
				want, records[key] = append(want, key), rec
			}
		}
		return nil
	}))
	slices.Sort(want)
	for _, q := range []listQuery{{detail: detailVersions}, {detail: detailBare, reverse: true}} {
		q.keys, q.limit, q.share = keys, limit, pageBytes
		var got []string
		for more := true; more; {
			l, err := r.list(q, view{})
			must(r.t, err)
			for _, e := range l.entries {
				got = append(got, string(e.Key))
				if rec := records[string(e.Key)]; q.detail != detailBare && (e.Version != rec.version || e.Expires != rec.expires || e.size != len(rec.value)) {
					r.t.Fatalf("%q is listed as %+v, and has version %d and expiry %d", e.Key, e, rec.version, rec.expires)
				}
			}
			q, more = (&part{l, &q}).rest(limit, pageBytes), len(l.next) > 0
		}
		if q.reverse {
			slices.Reverse(got)
		}
		if !slices.Equal(got, want) {
			r.t.Fatalf("%q, reverse %v: listed %d keys %.20q, want %d %.20q", keys, q.reverse, len(got), got[:min(len(got), 9)], len(want), want[:min(len(want), 9)])
		}
	}
	if n := countOn(keys, r); n != len(want) {
		r.t.Fatalf("%q: counted %d of %d keys", keys, n, len(want))
	}
}

// countOn sends each query of a count to the next replica.
func countOn(keys ops.Range, replicas ...*replica) (n int) {
	q := countQuery{span: replicas[0].span, keys: keys}
	for i, more := 0, true; more; i++ {
		r := replicas[i%len(replicas)]
		d, err := replyOf(r.Query(q.encode(typeCountRange, view{})))
		must(r.t, err)
		t := d.countReply(typeCountRange)
		n, more = n+int(t.keys), q.advance(t)
	}
	return n
}

// fill puts the keys from first up to end, with values that do not compress.
func (r *replica) fill(first, end, valueBytes int, expiry ops.Expiry) {
	random, value := rand.NewChaCha8([32]byte{}), make([]byte, valueBytes)
	for i := first; i < end; i++ {
		_, _ = random.Read(value)
		r.do(ops.Op{Kind: ops.Put, Key: []byte(numbered(i)), Value: value, Expiry: expiry})
		if r.Staged() > 1<<20 {
			r.commit()
		}
	}
	r.commit()
}

func numbered(i int) string { return fmt.Sprintf("key:%09d", i) }

func TestAnIndexChangesNoAnswer(t *testing.T) {
	bound := func(rng *rand.Rand) []byte { return fmt.Appendf(nil, "{%d}%d", rng.IntN(3), rng.IntN(3))[:rng.IntN(5)] }
	for seed := range uint64(4) {
		rng := rand.New(rand.NewPCG(seed, 1))
		plain, indexed := newReplica(t), newReplica(t)
		for step := range 1000 {
			if step == 100 {
				must(t, indexed.db.enableIndexes())
			}
			plain.now += rng.Int64N(5)
			indexed.now = plain.now
			stat := ops.Txn{Ops: []ops.Op{on(ops.Stat, fmt.Sprintf("{%d}%d", rng.IntN(3), rng.IntN(3)))}}
			for _, command := range [][]byte{randomCommand(rng), encodeTxn(&stat, view{})} {
				if !bytes.Equal(plain.command(command), indexed.command(command)) {
					t.Fatalf("seed %d: the replies differ at step %d", seed, step)
				}
			}
			switch n := rng.IntN(60); {
			case n == 0:
				indexed.commit()
				indexed = openReplica(t, indexed.db, 1, span{})
			case n == 1:
				indexed.do(put("stale", "key"))
				must(t, indexed.Restore(bytes.NewReader(plain.image())))
			case n == 2 && !bytes.Equal(plain.image(), indexed.image()):
				t.Fatalf("seed %d: the snapshots differ at step %d", seed, step)
			case n < 15:
				keys, limit := ops.Range{Prefix: bound(rng), From: bound(rng), End: bound(rng)}, 1+rng.IntN(3)
				plain.checkRange(keys, limit)
				indexed.checkRange(keys, limit)
				indexed.checkRange(ops.Range{}, 5)
			}
		}
		if indexed.keyIndex.phase == indexBuilding || stored(t, plain.db, prefixIndex)+stored(t, plain.db, prefixBuild) != 0 {
			t.Fatal("the wrong replica has an index")
		}
		indexed.commit()
		if entries, keys := stored(t, indexed.db, prefixIndex), stored(t, indexed.db, prefixData); entries != keys {
			t.Errorf("seed %d: %d entries for %d keys", seed, entries, keys)
		}
		must(t, indexed.Destroy())
		if n := stored(t, indexed.db, prefixIndex) + stored(t, indexed.db, prefixBuild); n != 0 {
			t.Errorf("seed %d: a destroyed replica left %d pairs of its index", seed, n)
		}
	}
}

func TestTheIndexReportsOverdueKeys(t *testing.T) {
	for _, size := range []int{1, describedBytes} {
		r := indexedReplica(t, vfs.NewMem())
		r.do(putUntil("k", strings.Repeat("v", size), 1500))
		r.do(putUntil("k", strings.Repeat("v", size), 2000))
		for now, want := range map[int64]error{1999: nil, 2000: errOverdue} {
			_, statErr := r.read(view{now: now}, on(ops.Stat, "k"))
			_, listErr := r.list(listQuery{detail: detailBare}, view{now: now})
			_, countErr := replyOf(r.Query((&countQuery{span: r.span}).encode(typeCountRange, view{now: now})))
			if !errors.Is(statErr, want) || !errors.Is(listErr, want) || !errors.Is(countErr, want) {
				t.Errorf("%d bytes at %d: got %v, %v and %v", size, now, statErr, listErr, countErr)
			}
		}
		if l, err := r.list(listQuery{detail: detailBare}, view{now: 2000, stale: true}); err != nil || len(l.entries) != 0 {
			t.Errorf("%d bytes: a stale scan gave %v, %v", size, l, err)
		}
	}
}

func TestBuildingGoesOnBesideWritesAndThroughPowerCuts(t *testing.T) {
	const keys = 3 * buildKeys
	fs, rng := vfs.NewCrashableMem(), rand.New(rand.NewPCG(1, 1))
	r := openReplica(t, testDB(t, fs), 1, allSlots)
	r.fill(0, keys, 1, ops.Expiry{})
	must(t, errors.Join(r.db.enableIndexes(), r.db.disk.Flush()))
	write := func() {
		for range 100 {
			r.do(on(ops.Delete, numbered(rng.IntN(keys))))
			r.do(put(numbered(rng.IntN(2*keys)), strings.Repeat("v", rng.IntN(2)*describedBytes)))
		}
		r.command([]byte{typeSweep})
		r.commit()
	}
	steps := 0
	for ; r.keyIndex.phase != indexWhole; steps++ {
		if _, scheduled := r.db.indexing.builds.times[r.id]; !scheduled {
			t.Fatal("the next step is not scheduled")
		}
		write()
		must(t, r.db.disk.Flush())
		write() // lost
		fs = fs.CrashClone(vfs.CrashCloneCfg{})
		r = openReplica(t, testDB(t, fs), 1, allSlots)
		r.checkRange(ops.Range{}, ops.MaxPageEntries)
	}
	if steps < 3 || len(r.db.indexing.builds.times) != 0 {
		t.Errorf("it took %d steps, and %d shards are still scheduled", steps, len(r.db.indexing.builds.times))
	}
}

func TestBothHalvesOfASplitIndexOnlyTheirOwnKeys(t *testing.T) {
	parent := indexedReplica(t, vfs.NewMem())
	parent.fill(0, 300, 1, ops.Expiry{})
	inherited, err := parent.Split(upperChild())
	must(t, err)
	parent.commit()
	var image bytes.Buffer
	_, err = inherited.WriteTo(&image)
	must(t, err)
	child := openReplica(t, parent.db, upperChild().ID, span{})
	must(t, child.Restore(&image))
	for _, r := range []*replica{parent, child} {
		r.buildIndex()
		r.checkRange(ops.Range{}, 50)
	}
	if n := stored(t, parent.db, prefixIndex); n != 300 {
		t.Errorf("the indexes have %d entries", n)
	}
}

func TestACountMayChangeBetweenReplicasWithAndWithoutAnIndex(t *testing.T) {
	const keys = 2*countKeys + 100
	indexed := indexedReplica(t, vfs.NewMem())
	indexed.fill(0, keys, 0, ops.Expiry{})
	plain := openReplica(t, indexed.db, 1, span{})
	plain.keyIndex.phase = indexAbsent
	for _, replicas := range [][]*replica{{indexed}, {indexed, plain}, {plain, indexed}} {
		if n := countOn(ops.Range{From: []byte(numbered(10))}, replicas...); n != keys-10 {
			t.Errorf("counted %d", n)
		}
	}
}

func TestOverwritesLeaveTheIndexAlone(t *testing.T) {
	r := indexedReplica(t, vfs.NewMem())
	plain := newReplica(t)
	for _, pair := range [][2]ops.Op{
		{put("a", "1"), put("a", "2")},
		{putUntil("b", "1", 5000), putUntil("b", "2", 6000)},
		{put("c", "1"), on(ops.Increment, "c")},
	} {
		for _, r := range []*replica{r, plain} {
			r.do(pair[0])
			r.commit()
			r.do(pair[1])
		}
		if r.batch.Count() != plain.batch.Count() {
			t.Errorf("%q: %d writes with an index, and %d without", pair[1].Key, r.batch.Count(), plain.batch.Count())
		}
	}
}

// A countingFS counts the bytes that are read from its files.
type countingFS struct {
	vfs.FS
	read *atomic.Int64
}

type countingFile struct {
	vfs.File
	read *atomic.Int64
}

func (c countingFS) Open(name string, opts ...vfs.OpenOption) (vfs.File, error) {
	f, err := c.FS.Open(name, opts...)
	if err != nil {
		return nil, err
	}
	return countingFile{f, c.read}, nil
}

func (f countingFile) ReadAt(p []byte, offset int64) (int, error) {
	f.read.Add(int64(len(p)))
	return f.File.ReadAt(p, offset)
}

// coldReads fills a replica, and returns what tells the bytes that some work on it reads
// after a restart.
func coldReads(t testing.TB, keys, valueBytes int) func(work func(*replica)) int64 {
	fs := countingFS{vfs.NewMem(), new(atomic.Int64)}
	r := indexedReplica(t, fs)
	r.fill(0, keys, valueBytes, ops.Expiry{})
	must(t, errors.Join(r.db.disk.Flush(), r.pebble.Compact(t.Context(), []byte{0}, []byte{0xff}, false), r.db.Close()))
	return func(work func(*replica)) int64 {
		r := openReplica(t, testDB(t, fs), 1, allSlots)
		<-r.db.disk.Counted()
		before := fs.read.Load()
		work(r)
		read := fs.read.Load() - before
		must(t, r.db.Close())
		return read
	}
}

func TestAPageReadsNoMoreFromALargerStore(t *testing.T) {
	small, large := coldReads(t, 2000, 1<<10), coldReads(t, 20_000, 1<<10)
	for _, q := range []listQuery{{limit: 100}, {limit: 100, reverse: true}, {limit: 100, detail: detailBare}, {keys: ops.Range{Prefix: []byte("key:x")}}} {
		q.share = pageBytes
		page := func(r *replica) {
			l, err := r.list(q, view{})
			if err != nil || len(l.entries) != q.limit {
				t.Fatalf("listed %d keys, %v", len(l.entries), err)
			}
		}
		few, many := small(page), large(page)
		if many > 2*few+describedBytes {
			t.Errorf("%+v read %d bytes, and %d with ten times the keys", q, few, many)
		}
	}
}

func TestOnlyAReadOfALargeValueReadsIt(t *testing.T) {
	const size = 1 << 20
	read := coldReads(t, 4, size)(func(r *replica) {
		for key, want := range map[string]int64{numbered(2): size, "absent": 0} {
			if got, err := r.read(view{}, on(ops.Stat, key)); err != nil || got[0].N != want {
				t.Errorf("%s: got %+v, %v", key, got, err)
			}
		}
		if l, err := r.list(listQuery{limit: 9, share: pageBytes, detail: detailVersions}, view{}); err != nil || len(l.entries) != 4 || countOn(ops.Range{}, r) != 4 {
			t.Errorf("got %+v, %v", l, err)
		}
	})
	if read > size/8 {
		t.Errorf("%d bytes were read", read)
	}
}

func TestLevelOneStoresAndSendsNothingNew(t *testing.T) {
	dir := t.TempDir()
	ctx, nodes := startNodesUpTo(t, dir, "abc", 2, 1)
	s, data := nodes[0], map[string]string{}
	var txns []ops.Txn
	for i := range 3 * buildKeys {
		data[numbered(i)] = "v"
		txns = append(txns, only(put(numbered(i), "v")))
	}
	pipeline(ctx, t, s.Store, append(txns, only(put("other", "v"))))
	_, reverseErr := s.Scan(ctx, ops.Scan{Reverse: true})
	_, endErr := s.Scan(ctx, ops.Scan{End: []byte("k")})
	_, countErr := s.CountRange(ctx, ops.Range{Prefix: []byte("k")})
	_, deleteErr := s.DeleteRange(ctx, ops.Range{End: []byte("z")})
	for i, err := range []error{reverseErr, endErr, countErr, deleteErr} {
		if !errors.Is(err, shard.ErrNeedsUpgrade) || errors.Is(err, shard.ErrOutcomeUnknown) {
			t.Errorf("request %d got %v", i, err)
		}
	}
	if n, err := s.DeleteRange(ctx, ops.Range{Prefix: []byte("o")}); n != 1 || err != nil {
		t.Errorf("deleted %d keys, %v", n, err)
	}
	if n, err := s.Count(ctx); int(n) != len(data) || err != nil {
		t.Errorf("counted %d keys, %v", n, err)
	}
	checkScan(ctx, t, s.Store, ops.Scan{Bare: true, Limit: ops.MaxPageEntries}, data)
	for _, n := range nodes {
		if n.db.indexing.enabled() || stored(t, n.db, prefixIndex)+stored(t, n.db, prefixBuild) != 0 {
			t.Error("a host has an index")
		}
		must(t, n.close())
	}

	// Once the level is raised, idle shards build their indexes.
	ctx, nodes = startNodes(t, dir, "abc", 2)
	for nodes[0].host.FinishUpgrade(ctx) != nil {
		must(t, ctx.Err())
		time.Sleep(20 * time.Millisecond)
	}
	for _, n := range nodes {
		for stored(t, n.db, prefixIndex) != len(data) {
			must(t, ctx.Err())
			time.Sleep(20 * time.Millisecond)
		}
	}
	checkScan(ctx, t, nodes[1].Store, ops.Scan{Reverse: true, Limit: ops.MaxPageEntries}, data)
}

// BenchmarkIndexedPuts compares puts of 256 bytes with and without an index.
func BenchmarkIndexedPuts(b *testing.B) {
	const keys = 1 << 18
	for _, name := range []string{"overwrite/plain", "overwrite/indexed", "insert/plain", "insert/indexed"} {
		b.Run(name, func(b *testing.B) {
			db, err := OpenDB(b.TempDir(), Config{Logger: quiet})
			must(b, err)
			defer db.Close()
			if strings.HasSuffix(name, "indexed") {
				must(b, db.enableIndexes())
			}
			r := openReplica(b, db, 1, allSlots)
			apply := func(commands []shard.Command, n int) {
				for i := 0; i < n; i += 64 {
					r.commit()
					must(b, r.Apply(commands[i%len(commands):][:64]))
				}
			}
			var commands []shard.Command
			if strings.HasPrefix(name, "insert") {
				commands = putCommands(b.N + 64)
			} else {
				commands = putCommands(keys)
				apply(commands, keys)
			}
			must(b, db.disk.Flush())
			before := db.pebble.Metrics().Total().TableBytesCompacted
			b.ResetTimer()
			apply(commands, b.N)
			b.ReportMetric(float64(db.pebble.Metrics().Total().TableBytesCompacted-before)/float64(b.N), "compacted-B/op")
		})
	}
}
