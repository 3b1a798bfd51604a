package kv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/base/feedfmt"
	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

func startWatch(ctx context.Context, t *testing.T, n node, request ops.WatchRequest) *Watch {
	t.Helper()
	w, err := n.Watch(ctx, request)
	must(t, err)
	t.Cleanup(w.Close)
	return w
}

func take(ctx context.Context, t *testing.T, w *Watch, n int) (events []ops.Event) {
	t.Helper()
	for e, err := range w.Events(ctx) {
		must(t, err)
		if events = append(events, e); len(events) == n {
			break
		}
	}
	return events
}

func expect(ctx context.Context, t *testing.T, w *Watch, want ...string) []ops.Event {
	t.Helper()
	events := take(ctx, t, w, len(want))
	for i, e := range events {
		if got := fmt.Sprintf("%v %s=%s", e.Type, e.Key, e.Value); got != want[i] {
			t.Fatalf("event %d is %q, not %q", i, got, want[i])
		}
	}
	return events
}

func TestWatchReportsEachKindOfChange(t *testing.T) {
	t.Parallel()
	ctx, nodes := startNodes(t, t.TempDir(), "abcd", 1)
	do := func(list ...ops.Op) []ops.Result {
		outcome, err := nodes[0].Do(ctx, ops.Txn{Ops: list})
		must(t, err)
		return outcome.Results
	}
	do(put("{p}before", "x"))
	w := startWatch(ctx, t, nodes[3], ops.WatchRequest{Key: []byte("{p}")})
	one := startWatch(ctx, t, nodes[1], ops.WatchRequest{Key: []byte("{p}a"), Exact: true, KeysOnly: true})
	do(put("other", "x"))
	do(put("{p}ab", "0"), put("{p}a", "1"), ops.Op{Kind: ops.Append, Key: []byte("{p}a"), Value: []byte("2")})
	if events := expect(ctx, t, w, "put {p}ab=0", "put {p}a=12"); !events[0].More || events[1].More || events[1].Op != ops.Append {
		t.Fatalf("the events of a transaction are %+v", events)
	}
	middle := w.Cursor()
	lease := do(ops.Op{Kind: ops.Put, Key: []byte("{p}lease"), Expiry: ops.After(time.Hour)})[0]
	if renewed := do(ops.Op{Kind: ops.Renew, Key: []byte("{p}lease"), Expiry: ops.After(20 * time.Millisecond)})[0]; renewed.Version != lease.Version || !renewed.Changed {
		t.Fatalf("renewing version %d gave %+v", lease.Version, renewed)
	}
	expect(ctx, t, w, "put {p}lease=", "expire {p}lease=")
	do(on(ops.Delete, "{p}a"))
	must(t, nodes[2].Flush(ctx))
	expect(ctx, t, w, "delete {p}a=", "flush =")
	expect(ctx, t, one, "put {p}a=", "delete {p}a=", "flush =")
	expect(ctx, t, startWatch(ctx, t, nodes[2], ops.WatchRequest{Key: []byte("{p}"), After: middle}), "put {p}lease=", "expire {p}lease=", "delete {p}a=")

	for _, bad := range []ops.WatchRequest{{After: "nonsense"}, {After: middle}, {Key: []byte("{p}"), After: middle[:len(middle)-2]}} {
		if _, err := nodes[0].Watch(ctx, bad); !errors.Is(err, feed.ErrBadCursor) {
			t.Errorf("a watch of %q after %q gave %v", bad.Key, bad.After, err)
		}
	}

	var dump bytes.Buffer
	i := slices.IndexFunc(nodes, func(n node) bool { return n.LocalShard(0) != 0 })
	_, err := nodes[i].Dump(ctx, nodes[i].LocalShard(0), &dump)
	must(t, err)
	_, err = ReadDump(&dump, func(part []byte, _ int) error { return nodes[0].Load(ctx, part) })
	must(t, err)
	for _, err = range w.Events(ctx) {
		break
	}
	startWatch(ctx, t, nodes[0], ops.WatchRequest{})
	if _, again := nodes[0].Watch(ctx, ops.WatchRequest{Key: []byte("{p}"), After: middle}); !errors.Is(err, feed.ErrCursorLost) || !errors.Is(again, feed.ErrCursorLost) {
		t.Fatalf("after a restore, a watch gave %v, and its cursor %v", err, again)
	}
}

func TestWatchWaitsForLevelTwo(t *testing.T) {
	t.Parallel()
	ctx, nodes := startNodesUpTo(t, t.TempDir(), "abc", 1, 1)
	if _, err := nodes[0].Watch(ctx, ops.WatchRequest{}); !errors.Is(err, shard.ErrNeedsUpgrade) {
		t.Fatal(err)
	}
}

// counters checks that each key counts up by one from the first value that is seen of it.
type counters map[string]int

func (c counters) follow(ctx context.Context, t *testing.T, w *Watch, until func(ops.Event) bool) {
	t.Helper()
	for e, err := range w.Events(ctx) {
		must(t, err)
		if e.Type == ops.EventPut {
			n, _ := strconv.Atoi(string(e.Value))
			if last, seen := c[string(e.Key)]; seen && n != last+1 {
				t.Fatalf("%s went from %d to %d", e.Key, last, n)
			}
			c[string(e.Key)] = n
		}
		if until(e) {
			return
		}
	}
}

func increments(keys int) (txns []ops.Txn) {
	for i := range keys {
		txns = append(txns, only(ops.Op{Kind: ops.Increment, Key: fmt.Append(nil, "c", i), N: 1}))
	}
	return txns
}

func (c counters) reached(keys, n int) func(ops.Event) bool {
	return func(e ops.Event) bool {
		if c[string(e.Key)] != n || len(c) < keys {
			return false
		}
		for _, value := range c {
			if value != n {
				return false
			}
		}
		return true
	}
}

func TestWatchOutlastsSplitsMovesAndRestarts(t *testing.T) {
	t.Parallel()
	const keys = 200
	dir := t.TempDir()
	ctx, nodes := startNodes(t, dir, "abcdef", 2)
	live := startWatch(ctx, t, nodes[4], ops.WatchRequest{Key: []byte("c")})
	start, seen := live.Cursor(), counters{}
	pipeline(ctx, t, nodes[0].Store, increments(keys))
	for _, slot := range []int{4000, 2000, 6000} {
		_, err := nodes[1].Split(ctx, slot)
		must(t, err)
		pipeline(ctx, t, nodes[0].Store, increments(keys))
	}
	for _, r := range nodes[1].keys.Map().Ranges("", "") {
		s := nodes[0].host.Shard(r.Shard)
		status, err := s.Status(ctx)
		must(t, err)
		var others []shard.HostID
		for _, n := range nodes {
			if !slices.Contains(status.Membership.Voters, n.host.ID()) {
				others = append(others, n.host.ID())
			}
		}
		if err = s.Change(ctx, shard.Change{Voters: others}); !errors.Is(err, shard.ErrChangeUnderWay) {
			must(t, err)
		}
	}
	pipeline(ctx, t, nodes[0].Store, increments(keys))
	seen.follow(ctx, t, live, seen.reached(keys, 5))
	for _, n := range nodes {
		must(t, n.close())
	}

	ctx, nodes = startNodes(t, dir, "abcdef", 2)
	pipeline(ctx, t, nodes[0].Store, increments(keys))
	seen.follow(ctx, t, startWatch(ctx, t, nodes[2], ops.WatchRequest{Key: []byte("c"), After: live.Cursor()}), seen.reached(keys, 6))
	again := counters{}
	for i := range keys {
		again[fmt.Sprint("c", i)] = 0
	}
	// A new watcher, on another host, takes over after every few events.
	for cursor, n, done := start, 0, false; !done; {
		w := startWatch(ctx, t, nodes[n%len(nodes)], ops.WatchRequest{Key: []byte("c"), After: cursor})
		again.follow(ctx, t, w, func(e ops.Event) bool { n++; done = again.reached(keys, 6)(e); return done || n%97 == 0 })
		cursor = w.Cursor()
		w.Close()
	}
}

func TestInitialKeysHaveNoGapAndNoRepeat(t *testing.T) {
	t.Parallel()
	const keys, rounds = 300, 20
	ctx, nodes := startNodes(t, t.TempDir(), "abc", 3)
	pipeline(ctx, t, nodes[0].Store, increments(keys))
	var writer sync.WaitGroup
	defer writer.Wait()
	writer.Go(func() {
		for range rounds - 1 {
			pipeline(ctx, t, nodes[0].Store, increments(keys)[:keys/2])
		}
		for range rounds - 1 {
			pipeline(ctx, t, nodes[0].Store, increments(keys)[keys/2:])
		}
	})
	seen, n := counters{}, 0
	w := startWatch(ctx, t, nodes[1], ops.WatchRequest{Initial: true})
	seen.follow(ctx, t, w, func(ops.Event) bool { n++; return n == 50 })
	w = startWatch(ctx, t, nodes[2], ops.WatchRequest{After: w.Cursor(), Initial: true})
	if seen.follow(ctx, t, w, func(e ops.Event) bool { return e.Type == ops.EventSynced }); len(seen) != keys {
		t.Fatalf("%d keys are known when the watch is in sync", len(seen))
	}
	writer.Wait()
	pipeline(ctx, t, nodes[0].Store, increments(keys))
	seen.follow(ctx, t, w, seen.reached(keys, rounds+1))
}

func TestLargeTransactionArrivesTogether(t *testing.T) {
	t.Parallel()
	ctx, nodes := startNodes(t, t.TempDir(), "abc", 2)
	w := startWatch(ctx, t, nodes[0], ops.WatchRequest{})
	start := w.Cursor()
	var txn ops.Txn
	for i := range 3 {
		txn.Ops = append(txn.Ops, ops.Op{Kind: ops.SetRange, Key: fmt.Append(nil, "{t}", i), N: 7 << 19, Value: []byte("x")})
	}
	_, err := nodes[1].Do(ctx, txn)
	must(t, err)
	pipeline(ctx, t, nodes[0].Store, increments(20))
	for _, w := range []*Watch{w, startWatch(ctx, t, nodes[2], ops.WatchRequest{After: start})} {
		events := take(ctx, t, w, 23)
		first := slices.IndexFunc(events, func(e ops.Event) bool { return e.Key[0] == '{' })
		for i, e := range events[first:][:3] {
			if string(e.Key) != fmt.Sprint("{t}", i) || len(e.Value) != 7<<19+1 || e.More != (i < 2) {
				t.Fatalf("event %d is of %q, with %d bytes and More %v", i, e.Key, len(e.Value), e.More)
			}
		}
	}
}

// One replica keeps running, one is reopened, and one is restored from snapshots. Their
// indexes of expiries differ, and their histories must not.
func TestReplicasEmitTheSameExpiries(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 2))
	replicas := []*replica{newReplica(t), newReplica(t), newReplica(t)}
	all := func(now int64, command []byte) {
		for _, r := range replicas {
			r.now = now
			r.command(command)
		}
	}
	write := func(now int64, o ops.Op) { all(now, encodeTxn(&ops.Txn{Ops: []ops.Op{o}}, view{})) }
	for i := range 100 {
		write(1000, putUntil(fmt.Sprint("early", i), "", 1500))
	}
	all(1600, feedfmt.EncodeRecordCommand(8<<20))
	const keys = 2*sweepKeys + 500
	for i := range keys {
		write(1600, putUntil(fmt.Sprint(i), "", 1700+random.Int64N(600)))
	}
	for i := range 2000 { // these leave entries in the index that no longer hold
		write(1600, put(fmt.Sprint(i), ""))
		write(1600, putUntil(fmt.Sprint(i), "", 1700+random.Int64N(600)))
	}
	for now := int64(2100); now < 2600; now += 100 {
		write(now, put(fmt.Sprint(random.IntN(keys)), "late"))
		all(now, []byte{typeSweep})
		image := replicas[0].image()
		for i, r := range replicas[1:] {
			if !bytes.Equal(r.image(), image) {
				t.Fatalf("replica %d differs at time %d", i+1, now)
			}
		}
		index := replicas[0].index
		replicas[1] = openReplica(t, replicas[1].db, 1, allSlots)
		replicas[2] = openReplica(t, testDB(t, vfs.NewMem()), 1, allSlots)
		must(t, replicas[2].Restore(bytes.NewReader(image)))
		replicas[1].index, replicas[2].index = index, index
		replicas[2].commit()
	}
	oldest, head := replicas[2].history.Bounds()
	data, err := pebbledb.ReadHistory(replicas[2].pebble, historyPrefix(1))(nil, oldest+feedfmt.CheckBytes, head)
	must(t, err)
	expired, page := map[string]int{}, feedfmt.Page{Records: data}
	for r := range page.All {
		if ops.EventType(r.Value[0]) == ops.EventExpire {
			expired[string(r.Key)]++
		}
	}
	for key, n := range expired {
		if n != 1 || key[0] == 'e' {
			t.Fatalf("%s has %d events of expiry", key, n)
		}
	}
	if len(expired) < keys-2 { // two of the late puts may have come before their keys expired
		t.Fatalf("%d of %d keys have an event of expiry", len(expired), keys)
	}
}

func TestHistoryIsBoundedAndEndsWithoutWatchers(t *testing.T) {
	t.Parallel()
	r := newReplica(t)
	r.command(feedfmt.EncodeRecordCommand(1 << 20))
	value := string(make([]byte, 200<<10))
	for r.recording() {
		r.do(put("k", value))
		r.commit()
		r.TakeFeed(false)
		if n := stored(t, r.db, prefixHistory); n*len(value) > 6<<20 || r.index > 200 {
			t.Fatalf("after %d writes, the history has %d pieces", r.index, n)
		}
	}
	if n := stored(t, r.db, prefixHistory); n != 0 {
		t.Fatalf("%d pieces are left", n)
	}
}

func TestKeyThatIsPutAgainBeforeItsSweepFirstExpires(t *testing.T) {
	t.Parallel()
	r := newReplica(t)
	r.command(feedfmt.EncodeRecordCommand(1 << 20))
	r.TakeFeed(false)
	r.do(putUntil("k", "old", 1500))
	r.now = 2000
	r.do(put("k", "new"))
	r.command([]byte{typeSweep})
	page, err := feedfmt.DecodePage(r.TakeFeed(true))
	must(t, err)
	var got []ops.EventType
	for record := range page.All {
		got = append(got, ops.EventType(record.Value[0]))
	}
	if want := []ops.EventType{ops.EventPut, ops.EventExpire, ops.EventPut}; !slices.Equal(got, want) {
		t.Fatalf("got %v, not %v", got, want)
	}
}
