package kv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/memory"
)

type node struct {
	*Store
	db *DB
}

func (n node) close() error { return errors.Join(n.Close(), n.cluster.Close(), n.db.Close()) }

// startNodes opens the hosts whose names are the letters given, under dir. The
// founders are a, b and c.
func startNodes(t testing.TB, dir, names string, shards int) (context.Context, []node) {
	t.Helper()
	return startNodesUpTo(t, dir, names, shards, 0)
}

func startNodesUpTo(t testing.TB, dir, names string, shards int, maxLevel uint32) (context.Context, []node) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	network := memory.NewNetwork()
	var nodes []node
	for _, name := range strings.Split(names, "") {
		cfg := host.Config{Name: name, Dir: filepath.Join(dir, name), Logger: quiet, Founders: map[string]string{"a": "a", "b": "b", "c": "c"}}
		cfg.MaxLevel = maxLevel
		if cfg.Founders[name] == "" {
			cfg.Founders, cfg.Join = nil, []string{"a"}
		}
		db, err := OpenDB(filepath.Join(cfg.Dir, "store"), Config{Logger: quiet})
		must(t, err)
		space, err := db.Space(shards)
		must(t, err)
		cfg.Transport, err = network.Listen(name)
		must(t, err)
		c, err := cluster.Open(cluster.Config{Host: cfg, Spaces: []cluster.Space{space}})
		must(t, err)
		n := node{NewStore(c, db), db}
		t.Cleanup(func() { _ = n.close() })
		nodes = append(nodes, n)
	}
	for _, n := range nodes {
		must(t, n.cluster.Ready(ctx))
	}
	return ctx, nodes
}

func pipeline(ctx context.Context, t testing.TB, s *Store, txns []ops.Txn) (results []ops.Result) {
	t.Helper()
	for chunk := range slices.Chunk(txns, 500) {
		var pending []*Pending
		for _, txn := range chunk {
			pending = append(pending, s.Submit(ctx, txn))
		}
		for _, p := range pending {
			outcome, err := p.Wait()
			must(t, err)
			results = append(results, outcome.Results[0])
		}
	}
	return results
}

func only(o ops.Op) ops.Txn { return ops.Txn{Ops: []ops.Op{o}} }

func inRange(key string, r ops.Range) bool {
	return strings.HasPrefix(key, string(r.Prefix)) && key >= string(r.From) && (len(r.End) == 0 || key < string(r.End))
}

func checkScan(ctx context.Context, t *testing.T, s *Store, scan ops.Scan, data map[string]string) {
	t.Helper()
	want := slices.DeleteFunc(slices.Sorted(maps.Keys(data)), func(key string) bool {
		slot := ops.Slot([]byte(key)) - scan.FirstSlot
		return !inRange(key, ops.Range{Prefix: scan.Prefix, From: scan.From, End: scan.End}) || scan.SlotCount != 0 && (slot < 0 || slot >= scan.SlotCount)
	})
	if scan.Reverse {
		slices.Reverse(want)
	}
	var got []string
	for more := true; more; {
		page, err := s.Scan(ctx, scan)
		must(t, err)
		for _, e := range page.Entries {
			got = append(got, string(e.Key))
			if (e.Version == 0) != scan.Bare {
				t.Fatalf("%q has version %d", e.Key, e.Version)
			}
			if keysOnly := scan.KeysOnly || scan.Bare; keysOnly && len(e.Value) > 0 || !keysOnly && string(e.Value) != data[string(e.Key)] {
				t.Fatalf("%q has the wrong value, of %d bytes", e.Key, len(e.Value))
			}
		}
		size := proto.Size(&pb.PipelineResponse{Replies: []*pb.Reply{{Response: &pb.Reply_Scan{Scan: apiconv.PageToProto(page)}}}})
		if n := len(page.Entries); n > 1 && size > ops.MaxPageBytes || scan.Limit > 0 && n > scan.Limit {
			t.Fatalf("a page has %d entries of %d bytes", n, size)
		}
		more = scan.Advance(page)
	}
	if !slices.Equal(got, want) {
		t.Fatalf("%+v: got %d keys, want %d in order", scan, len(got), len(want))
	}
}

func TestStore(t *testing.T) {
	ctx, nodes := startNodes(t, t.TempDir(), "abcd", 7)
	a, d := nodes[0].Store, nodes[3].Store // d holds no replica

	t.Run("limits", func(t *testing.T) {
		key, value := bytes.Repeat([]byte("k"), ops.MaxKeyBytes), bytes.Repeat([]byte("v"), ops.MaxValueBytes)
		version, err := d.Put(ctx, key, value)
		must(t, err)
		if e, err := a.Get(ctx, key); err != nil || !bytes.Equal(e.Value, value) || e.Version != version {
			t.Errorf("got %d bytes at version %d, %v", len(e.Value), e.Version, err)
		}
		big := ops.Op{Kind: ops.Put, Value: value}
		if _, err := a.Do(ctx, ops.Txn{Ops: []ops.Op{big, big}}); !errors.Is(err, ops.ErrTxnTooLarge) {
			t.Errorf("got %v", err)
		}
		found, err := a.Delete(ctx, key)
		if _, after := d.Get(ctx, key); err != nil || !found || !errors.Is(after, ops.ErrNotFound) {
			t.Errorf("got %v, %v, then %v", found, err, after)
		}
	})

	t.Run("uncollected reads hold little, and large ones still succeed", func(t *testing.T) {
		const size, reads = 1 << 20, 64
		pipeline(ctx, t, a, []ops.Txn{only(put("wide", strings.Repeat("x", size)))})
		pipeline(ctx, t, d, []ops.Txn{only(on(ops.Get, "wide"))}) // d learns that it is large
		var pending []*Pending
		held := 0
		for range reads {
			p := d.Submit(ctx, only(on(ops.Get, "wide")))
			reply, err := p.first.Wait()
			must(t, err)
			pending, held = append(pending, p), held+len(reply)
		}
		for _, p := range pending {
			if outcome, err := p.Wait(); err != nil || len(outcome.Results[0].Value) != size {
				t.Fatalf("a read failed or was cut short: %v", err)
			}
		}
		if held < size || held > sharedRoomBytes || d.room.reads.Load() != 0 {
			t.Errorf("the replies held %d bytes, and %d reads are still counted", held, d.room.reads.Load())
		}
		_, err := a.Delete(ctx, []byte("wide"))
		must(t, err)
	})

	t.Run("a pipeline keeps its order", func(t *testing.T) {
		read := ops.Txn{Ops: []ops.Op{on(ops.Stat, "log")}, Consistency: ops.Ordered}
		txns := slices.Repeat([]ops.Txn{only(ops.Op{Kind: ops.Append, Key: []byte("log"), Value: []byte("x")}), read}, 500)
		for i, r := range pipeline(ctx, t, d, txns) {
			if r.N != int64(i/2+1) {
				t.Fatalf("step %d saw %d bytes", i, r.N)
			}
		}
	})

	t.Run("a retry on any host gets the first outcome", func(t *testing.T) {
		txn := only(ops.Op{Kind: ops.Increment, Key: []byte("n"), N: 1})
		txn.Guards = []ops.Guard{{Key: []byte("n")}}
		for seq, want := range []error{nil, ops.ErrGuard} {
			txn.ID = shard.RequestID{Client: 7, Seq: uint64(seq + 1), Floor: 1}
			for _, n := range nodes {
				if outcome, err := n.Do(ctx, txn); !errors.Is(err, want) || outcome.Index == 0 {
					t.Errorf("got %+v, %v, want %v", outcome, err, want)
				}
				if want != nil {
					_, err := a.Delete(ctx, []byte("n"))
					must(t, err)
				}
			}
		}
	})

	// Apart from the many keys below: under the race detector, Pebble copies a
	// value at every seek that lands on it.
	t.Run("pages are bounded in bytes", func(t *testing.T) {
		data := map[string]string{}
		for i, size := range []int{1 << 20, 5 << 20, 0, 3 << 20, 2<<20 - 5, 2<<20 - 5} {
			key := fmt.Sprint("big/", i)
			data[key] = strings.Repeat("x", size)
			pipeline(ctx, t, a, []ops.Txn{only(put(key, data[key]))})
		}
		checkScan(ctx, t, d, ops.Scan{Prefix: []byte("big/")}, data)
		checkScan(ctx, t, d, ops.Scan{Prefix: []byte("big/"), Reverse: true}, data)
	})

	t.Run("scans merge slots and shards", func(t *testing.T) {
		must(t, d.Flush(ctx))
		rng := rand.New(rand.NewPCG(1, 2))
		data := map[string]string{"": "empty", "\xff\xff": ""}
		for i := range 1500 {
			data[fmt.Sprint("k", rng.IntN(1e6))] = fmt.Sprint(i)
			data[fmt.Sprintf("{%d}%d", i%3, i)] = strings.Repeat("y", rng.IntN(2)*rng.IntN(20_000))
		}
		var txns []ops.Txn
		for key, value := range data {
			txns = append(txns, only(put(key, value)))
		}
		pipeline(ctx, t, a, txns)
		for _, scan := range []ops.Scan{
			{}, {Limit: 97, KeysOnly: true}, {Prefix: []byte("k99"), Limit: 1}, {Prefix: []byte("{1}"), Limit: 300},
			{Prefix: []byte("{"), Limit: 1 << 30}, {Prefix: []byte("none")}, {Prefix: []byte("\xff")}, {FirstSlot: 2000, SlotCount: 3000},
			{Reverse: true}, {Reverse: true, Limit: 97, Bare: true}, {End: []byte("k101"), Limit: 1, Reverse: true},
			{Prefix: []byte("{1}"), Limit: 70, Reverse: true}, {From: []byte("k2"), End: []byte("k4"), Limit: 50},
			{Reverse: true, FirstSlot: 2000, SlotCount: 3000, Limit: 40}, {From: []byte("z"), End: []byte("a")},
		} {
			checkScan(ctx, t, d, scan, data)
		}
		if n, err := d.Count(ctx); err != nil || n != int64(len(data)) {
			t.Errorf("counted %d of %d keys, %v", n, len(data), err)
		}
		for _, keys := range []ops.Range{{Prefix: []byte("k1")}, {Prefix: []byte("{2}"), From: []byte("{2}5")}, {End: []byte("k3")}, {Prefix: []byte("none")}} {
			before := len(data)
			maps.DeleteFunc(data, func(key, _ string) bool { return inRange(key, keys) })
			counted, err := d.CountRange(ctx, keys)
			must(t, err)
			if deleted, err := d.DeleteRange(ctx, keys); err != nil || counted != deleted || int(deleted) != before-len(data) {
				t.Errorf("%q: counted %d and deleted %d of %d keys, %v", keys, counted, deleted, before-len(data), err)
			}
		}
		checkScan(ctx, t, a, ops.Scan{Bare: true}, data)
	})

	t.Run("expired keys vanish and are reclaimed", func(t *testing.T) {
		must(t, a.Flush(ctx))
		var txns []ops.Txn
		for i := range 100 {
			txns = append(txns, only(ops.Op{Kind: ops.Put, Key: fmt.Append(nil, i), Expiry: ops.After(200 * time.Millisecond)}))
		}
		last := slices.MaxFunc(pipeline(ctx, t, a, txns), func(a, b ops.Result) int { return int(a.Expires - b.Expires) })
		<-time.After(time.Until(time.UnixMilli(last.Expires + 1)))
		if _, err := d.Get(ctx, []byte("0")); !errors.Is(err, ops.ErrNotFound) {
			t.Errorf("got %v", err)
		}
		checkScan(ctx, t, d, ops.Scan{Prefix: []byte("99")}, nil)
		for _, n := range nodes {
			for stored(t, n.db, prefixData)+stored(t, n.db, prefixExpiry) > 0 {
				must(t, ctx.Err())
				time.Sleep(20 * time.Millisecond)
			}
		}
	})
}

func TestMoveUnderLoadThenRestartWithoutTheDirectory(t *testing.T) {
	dir := t.TempDir()
	ctx, nodes := startNodes(t, dir, "abcde", 4)
	data := map[string]string{}
	var txns []ops.Txn
	for i := range 2000 {
		key := fmt.Sprint("k", i)
		data[key] = strings.Repeat(key, 100)
		txns = append(txns, only(put(key, data[key])))
	}
	pipeline(ctx, t, nodes[0].Store, txns)

	var moved atomic.Bool
	var writers sync.WaitGroup
	counts := make([]int64, 10)
	for i := range counts {
		writers.Go(func() {
			for counts[i] == 0 || !moved.Load() {
				counts[i]++
				if n, err := nodes[i%5].Increment(ctx, fmt.Append(nil, "n", i), 1); err != nil || n != counts[i] {
					t.Errorf("increment %d gave %d, %v", counts[i], n, err)
					return
				}
			}
		})
	}
	to := shard.Change{Voters: []shard.HostID{nodes[2].host.ID(), nodes[3].host.ID(), nodes[4].host.ID()}}
	events := nodes[3].host.Events(ctx)
	err := nodes[0].cluster.Move(ctx, to, 1, 2, 3, 4)
	moved.Store(true)
	writers.Wait()
	must(t, err)
	copied := map[shard.ID]bool{}
	for e := range events {
		if e.Kind == host.SnapshotInstalled {
			copied[e.Shard] = true
		}
		if len(copied) == 4 {
			break
		}
	}
	if len(copied) != 4 {
		t.Fatalf("only the shards %v moved by snapshot", copied)
	}
	for stored(t, nodes[0].db, prefixData) > 0 {
		must(t, ctx.Err())
		time.Sleep(20 * time.Millisecond)
	}
	for _, n := range nodes {
		// Without the last flush, as after a crash, the log must supply the rest.
		must(t, errors.Join(n.Close(), n.cluster.Close()))
		must(t, n.db.disk.Abandon())
	}

	ctx, nodes = startNodes(t, dir, "cde", 4)
	for i, n := range counts {
		data[fmt.Sprint("n", i)] = fmt.Sprint(n)
	}
	checkScan(ctx, t, nodes[1].Store, ops.Scan{}, data)
	verdicts, err := nodes[2].cluster.Verify(ctx)
	must(t, err)
	for _, v := range verdicts {
		if !v.OK() || len(v.Checksums) != 3 {
			t.Errorf("got %+v", v)
		}
	}
	checkScan(ctx, t, nodes[2].Store, ops.Scan{Stale: true}, data)
}

// BenchmarkPuts keeps 4,096 puts of 256 bytes in flight to three hosts.
func BenchmarkPuts(b *testing.B) {
	ctx, nodes := startNodes(b, b.TempDir(), "abc", 16)
	random, value := rand.NewChaCha8([32]byte{}), make([]byte, 256)
	txn := only(ops.Op{Kind: ops.Put, Key: value[:16], Value: value})
	window := make([]*Pending, 4096)
	b.ReportAllocs()
	b.ResetTimer()
	for i := range b.N + len(window) {
		p := &window[i%len(window)]
		if *p != nil {
			_, err := (*p).Wait()
			must(b, err)
		}
		if *p = nil; i < b.N {
			_, _ = random.Read(value)
			*p = nodes[i%3].Submit(ctx, txn)
		}
	}
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "puts/s")
}

// BenchmarkTenThousandShards founds three hosts, and lists and scans every shard.
func BenchmarkTenThousandShards(b *testing.B) {
	for b.Loop() {
		began := time.Now()
		lap := func(name string) {
			b.ReportMetric(time.Since(began).Seconds(), name+"-s")
			began = time.Now()
		}
		ctx, nodes := startNodes(b, b.TempDir(), "abc", 10_000)
		lap("ready")
		_, err := nodes[0].Scan(ctx, ops.Scan{})
		must(b, err)
		lap("scan")
		_, err = nodes[0].cluster.Shards(ctx)
		must(b, err)
		lap("list")
		b.ReportMetric(float64(liveHeap()>>20), "heap-MiB")
		b.ReportMetric(float64(runtime.NumGoroutine()), "goroutines")
	}
}
