package kv

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// low and high are keys on either side of the middle slot.
const (
	low, high = "b", "a"
	middle    = ops.Slots / 2
)

var upperHalf = span{middle, ops.Slots - 1, 2}

func upperChild() shard.Info {
	params := protowire.AppendString(protowire.AppendTag(nil, 1, protowire.BytesType), ops.SlotKey(middle))
	return shard.Info{ID: 2, Params: protowire.AppendVarint(protowire.AppendTag(params, 3, protowire.VarintType), 2)}
}

// split returns the child's first snapshot.
func (r *replica) split() *bytes.Buffer {
	r.t.Helper()
	s, err := r.Split(upperChild())
	must(r.t, err)
	r.index++
	r.commit()
	var b bytes.Buffer
	_, err = s.WriteTo(&b)
	must(r.t, err)
	return &b
}

func (r *replica) wants(key, value string) {
	r.t.Helper()
	got, err := r.read(view{}, on(ops.Get, key))
	if err != nil || string(got[0].Value) != value {
		r.t.Fatalf("shard %d has %s = %+v, %v; want %q", r.id, key, got, err, value)
	}
}

func TestF39OverlappingSnapshotsAreRefusedInEveryOrder(t *testing.T) {
	type offer struct {
		id           shard.ID
		claim, image []byte
	}
	source := newReplica(t)
	source.do(put(low, "old"))
	source.do(put(high, "old"))
	offers := map[rune]offer{'o': {1, source.Claim(), source.image()}}
	child := openReplica(t, source.db, 2, upperHalf)
	must(t, child.Restore(source.split()))
	source.do(put(low, "new"))
	child.do(put(high, "new"))
	offers['n'], offers['c'] = offer{1, source.Claim(), source.image()}, offer{2, child.Claim(), child.image()}

	for order, want := range map[string]string{"onc": "onc", "ocn": "on", "noc": "nc", "nco": "nc", "con": "cn", "cno": "cn"} {
		db, taken := testDB(t, vfs.NewMem()), ""
		replicas := map[shard.ID]*replica{1: openReplica(t, db, 1, allSlots), 2: openReplica(t, db, 2, upperHalf)}
		take := func(name rune) bool {
			o := offers[name]
			r := replicas[o.id]
			if !r.Reserve(o.claim) {
				return false
			}
			must(t, r.Restore(bytes.NewReader(o.image)))
			r.commit()
			return true
		}
		for _, name := range order {
			if take(name) {
				taken += string(name)
			}
		}
		if taken != want || !take('c') {
			t.Fatalf("of %s it took %s, want %s and then the child's", order, taken, want)
		}
		replicas[1].wants(low, "new")
		must(t, replicas[1].Destroy())
		replicas[2].wants(high, "new")
	}
}

func TestASplitOutlivesACrash(t *testing.T) {
	fs := vfs.NewCrashableMem()
	parent := openReplica(t, testDB(t, fs), 1, allSlots)
	version := parent.do(put(high, "v")).Version
	first := parent.split().Bytes()

	db := testDB(t, fs.CrashClone(vfs.CrashCloneCfg{}))
	parent, child := openReplica(t, db, 1, allSlots), openReplica(t, db, 2, upperHalf)
	again := parent.split()
	if !bytes.Equal(again.Bytes(), first) || openReplica(t, db, 3, upperHalf).Reserve(child.Claim()) {
		t.Fatal("the restart forgot the child's inheritance")
	}
	must(t, child.Restore(again))
	child.wants(high, "v")
	if next := child.do(put(high, "w")).Version; next <= version {
		t.Fatalf("version %d follows %d", next, version)
	}
	child.commit()
	if s, err := parent.Split(upperChild()); s != nil || err != nil {
		t.Fatalf("a repeated split gave %v, %v", s, err)
	}
	must(t, child.Destroy())
	if stored(t, db, prefixData) != 0 || child.Restore(bytes.NewReader(first)) == nil {
		t.Fatal("a destroyed child left keys, or came back without them")
	}
}

func TestF40OwnershipIsCheckedWhenARequestRuns(t *testing.T) {
	ctx, nodes := startNodes(t, t.TempDir(), "abc", 1)
	s := nodes[0]
	_, err := s.Put(ctx, []byte(high), []byte("old"))
	must(t, err)
	before := s.keys.Map()
	_, err = s.Split(ctx, middle)
	must(t, err)
	_, err = nodes[1].Put(ctx, []byte(high), []byte("new"))
	must(t, err)

	read := only(on(ops.Get, high))
	if _, err := replyOf(s.host.Shard(1).Read(ctx, encodeTxn(&read, view{}))); !errors.Is(err, router.ErrWrongRange) {
		t.Fatalf("the parent answered for its child's key: %v", err)
	}
	outcome, err := s.SubmitBy(ctx, before, read).Wait()
	if err != nil || string(outcome.Results[0].Value) != "new" || outcome.Shard != 2 {
		t.Fatalf("a read routed before the split gave %+v, %v", outcome, err)
	}
}

func TestF37AChildRemembersItsParentsResults(t *testing.T) {
	dir := t.TempDir()
	ctx, nodes := startNodes(t, dir, "abc", 1)
	retry := func(s node, seq uint64) {
		t.Helper()
		txn := only(ops.Op{Kind: ops.Increment, Key: []byte(high), N: 1})
		txn.ID = shard.RequestID{Client: 7, Seq: seq, Floor: 1}
		if outcome, err := s.Do(ctx, txn); err != nil || outcome.Results[0].N != int64(seq) {
			t.Fatalf("write %d gave %+v, %v", seq, outcome, err)
		}
	}
	retry(nodes[0], 1)
	_, err := nodes[1].Split(ctx, middle)
	must(t, err)
	retry(nodes[1], 1)
	retry(nodes[2], 2)
	for _, n := range nodes {
		must(t, n.close())
	}
	ctx, nodes = startNodes(t, dir, "abc", 1)
	for seq := range uint64(3) {
		retry(nodes[seq], seq+1)
	}
}

func TestSplitsUnderPipelinedLoad(t *testing.T) {
	ctx, nodes := startNodes(t, t.TempDir(), "abcd", 1)
	var wg sync.WaitGroup
	stop := make(chan struct{})
	for i, s := range nodes {
		wg.Go(func() {
			for round := int64(0); ; round++ {
				m := s.keys.Map()
				var pending []*Pending
				for j := range 32 {
					pending = append(pending, s.SubmitBy(ctx, m, only(ops.Op{Kind: ops.Increment, Key: fmt.Append(nil, i, "/", j%8), N: 1})))
				}
				for j, p := range pending {
					if outcome, err := p.Wait(); err != nil || outcome.Results[0].N != 4*round+int64(j/8)+1 {
						t.Errorf("write %d of round %d gave %+v, %v", j, round, outcome, err)
						return
					}
				}
				select {
				case <-stop:
					return
				default:
				}
			}
		})
	}
	var splits sync.WaitGroup
	for i := range 7 {
		splits.Go(func() {
			if _, err := nodes[i%4].Split(ctx, (i+1)*ops.Slots/8); err != nil {
				t.Error(err)
			}
		})
	}
	splits.Wait()
	close(stop)
	wg.Wait()
	s := nodes[0]
	must(t, s.keys.Refresh(ctx))
	if n, err := s.Count(ctx); n != 32 || err != nil {
		t.Fatalf("%d keys, %v", n, err)
	}
	for id := range shard.ID(8) {
		sums, err := s.host.Shard(id + 1).Checksums(ctx)
		must(t, err)
		for _, sum := range sums {
			if sum.Err == nil && sums[0].Err == nil && sum.Sum != sums[0].Sum {
				t.Errorf("the replicas of shard %d differ", id+1)
			}
		}
	}
}

func TestASplitIsRefusedWhileJoint(t *testing.T) {
	ctx, nodes := startNodes(t, t.TempDir(), "abc", 1)
	s := nodes[0]
	must(t, s.cluster.Move(ctx, shard.Change{Voters: []shard.HostID{s.host.ID()}, Hold: true}, 1))
	_, err := s.Split(ctx, middle)
	direct := s.host.Shard(1).Split(ctx, 2, upperChild().Params)
	if !errors.Is(err, shard.ErrChangeUnderWay) || errors.Is(err, shard.ErrOutcomeUnknown) || !errors.Is(direct, shard.ErrChangeUnderWay) {
		t.Fatalf("got %v and %v", err, direct)
	}
	must(t, s.host.Shard(1).FinishChange(ctx))
	if _, err := s.keys.Split(ctx, "not a slot"); !errors.Is(err, shard.ErrRejected) {
		t.Fatalf("a key that is no slot gave %v", err)
	}
	_, err = s.Split(ctx, middle)
	must(t, err)
}

func TestALargeShardIsSplitWhereItsBytesAreHalved(t *testing.T) {
	r := newReplica(t)
	// All the keys are in the first quarter of the slots.
	for i := range 8000 {
		if key := strconv.Itoa(i); ops.Slot([]byte(key)) < ops.Slots/4 {
			r.do(put(key, strings.Repeat(rand.Text(), 4)+rand.Text()+rand.Text()))
		}
	}
	r.commit()
	must(t, r.db.disk.Flush())
	for limit, due := range map[int64]bool{-1: false, 1 << 20: false, 16 << 10: true} {
		r.db.splitBytes = limit
		key, err := r.db.oversized(t.Context(), host.Shard{}, router.Range{Shard: r.id})
		must(t, err)
		if slot, _ := ops.SlotSpan(key, ""); (key != "") != due || due && (slot < ops.Slots/16 || slot > 3*ops.Slots/16) {
			t.Errorf("with a limit of %d it is split at %q", limit, key)
		}
	}
}

func TestDestroyingAParentSparesTheChildThatItSplitOff(t *testing.T) {
	parent := newReplica(t)
	parent.do(put(low, "parent's"))
	parent.do(put(high, "child's"))
	child := openReplica(t, parent.db, 2, upperHalf)
	must(t, child.Restore(parent.split()))
	must(t, parent.Destroy())
	child.wants(high, "child's")
	if n := stored(t, parent.db, prefixData); n != 1 {
		t.Errorf("%d keys are left, want only the child's", n)
	}
}

func TestAChildInheritsItsParentsClockFlushAndSweep(t *testing.T) {
	parent := newReplica(t)
	parent.do(put(high, "v"))
	parent.command(parent.span.appendTo([]byte{typeFlush}))
	token := parent.do(on(ops.Watch, high)).N
	expired := "{" + high + "}expired"
	parent.do(putUntil(expired, "v", 2000))
	parent.now = 3000
	parent.command([]byte{typeTick})

	// The child's first leader has a slower clock.
	child := openReplica(t, parent.db, 2, upperHalf)
	must(t, child.Restore(parent.split()))
	child.wants(expired, "")
	if got := child.do(on(ops.Watch, high)).N; got != token {
		t.Errorf("the token of a flushed key was %d, and is %d in the child", token, got)
	}
	if _, scheduled := child.db.sweeps.times[child.id]; !scheduled {
		t.Error("the child has no sweep scheduled")
	}
	child.command([]byte{typeSweep})
	child.commit()
	if n := stored(t, child.db, prefixData); n != 0 {
		t.Errorf("a sweep left %d keys", n)
	}
}
