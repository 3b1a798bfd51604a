package client_test

import (
	"context"
	"errors"
	"os/exec"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// increment starts a write, and returns where its error will come.
func increment(ctx context.Context, c *client.Client, key []byte) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := c.Increment(ctx, key, 1)
		done <- err
	}()
	return done
}

func succeeds(t *testing.T, done <-chan error) {
	t.Helper()
	if err := <-done; err != nil {
		t.Fatal(err)
	}
}

func TestRetriesKeepTheirIdentity(t *testing.T) {
	f := newFakeCluster(t, 7, 7)
	done := increment(t.Context(), f.client(), keyIn1)
	first := f.next()
	if first.GetSince() != readIndex || first.GetShard() != 1 || first.GetSeq() != 1 || first.GetClient() == 0 {
		t.Fatalf("first attempt: %v", first.RequestId)
	}
	w := first
	for _, lose := range []func(write){
		func(w write) { w.dropAll() },
		func(w write) { w.fail(&pb.Error{Reason: pb.Reason_REASON_UNAVAILABLE, OutcomeUnknown: true}) },
		func(w write) { w.fail(&pb.Error{Reason: pb.Reason_REASON_BUSY}) },
	} {
		lose(w)
		if w = f.next(); !proto.Equal(w.RequestId, first.RequestId) {
			t.Fatalf("retried as %v, after %v", w.RequestId, first.RequestId)
		}
	}
	// The recorded refusal settles what the lost attempts left open.
	w.fail(&pb.Error{Reason: pb.Reason_REASON_NOT_INTEGER})
	if err := <-done; !errors.Is(err, ops.ErrNotInteger) || errors.Is(err, shard.ErrOutcomeUnknown) {
		t.Errorf("got %v", err)
	}
}

func TestOnlyAWriteThatNeverRanStartsAfresh(t *testing.T) {
	f := newFakeCluster(t, 7)
	done := increment(t.Context(), f.client(), keyIn1)
	expired := &pb.Error{Reason: pb.Reason_REASON_EXPIRED, OutcomeUnknown: true, Shard: 1, Index: 500}
	f.next().fail(expired)
	w := f.next()
	if w.GetSince() != 500 {
		t.Fatalf("sent again with since %d, want 500", w.GetSince())
	}
	w.dropAll()
	f.next().fail(expired)
	if err := <-done; !errors.Is(err, shard.ErrOutcomeUnknown) {
		t.Errorf("got %v, want an unknown outcome", err)
	}
}

func TestAnOverloadedShardGetsANewRequest(t *testing.T) {
	f := newFakeCluster(t, 7)
	done := increment(t.Context(), f.client(), keyIn1)
	f.next().fail(&pb.Error{Reason: pb.Reason_REASON_OVERLOADED})
	w := f.next()
	w.succeed(0)
	if succeeds(t, done); w.GetSeq() != 2 {
		t.Errorf("sent again as %v", w.RequestId)
	}
}

func TestAStuckWriteHoldsBackOnlyItsOwnShardsFloor(t *testing.T) {
	f := newFakeCluster(t, 7)
	c := f.client()
	ctx, abandon := context.WithCancel(t.Context())
	stuckDone := increment(ctx, c, keyIn1)
	stuck := f.next()
	expect := func(key []byte, seq, floor uint64) write {
		t.Helper()
		done := increment(t.Context(), c, key)
		w := f.next()
		w.succeed(0)
		succeeds(t, done)
		if w.GetSeq() != seq || w.GetFloor() != floor {
			t.Errorf("%s: got %v, want seq %d and floor %d", key, w.RequestId, seq, floor)
		}
		return w
	}
	expect(keyIn2, 1, 1)
	if w := expect(keyIn2, 2, 2); w.GetClient() == stuck.GetClient() || w.GetSince() != readIndex+1 {
		t.Errorf("the other shard's write is %v", w.RequestId)
	}
	expect(keyIn1, 2, 1)
	expect(keyIn1, 3, 1)
	abandon()
	if err := <-stuckDone; !errors.Is(err, shard.ErrOutcomeUnknown) || !errors.Is(err, context.Canceled) {
		t.Errorf("the abandoned write: %v", err)
	}
	expect(keyIn1, 4, 4)
}

func TestConcurrentCallsShareMessages(t *testing.T) {
	f := newFakeCluster(t, 7)
	c := f.client()
	const calls = 500
	var done []<-chan error
	for range calls {
		done = append(done, increment(t.Context(), c, keyIn1))
	}
	batches, seqs := map[*pb.PipelineRequest]bool{}, map[uint64]write{}
	for range calls {
		w := f.next()
		if batches[w.batch], seqs[w.GetSeq()] = true, w; w.GetFloor() != 1 {
			t.Fatalf("floor %d while the first write is open", w.GetFloor())
		}
	}
	if len(seqs) != calls || len(batches) == calls {
		t.Fatalf("%d calls had %d seqs and took %d messages", calls, len(seqs), len(batches))
	}
	for _, w := range seqs {
		w.succeed(0)
	}
	for _, d := range done {
		succeeds(t, d)
	}
}

// reachesSecondHost writes up to n times, naming host 2 as the leader, until that
// host gets a write.
func reachesSecondHost(t *testing.T, f *fakeCluster, n int) bool {
	c := f.client()
	for range n {
		done := increment(t.Context(), c, keyIn1)
		w := f.next()
		w.succeed(2)
		if succeeds(t, done); w.host == 2 {
			return true
		}
	}
	return false
}

func TestWritesFollowTheLeaderWithinTheirCluster(t *testing.T) {
	if !reachesSecondHost(t, newFakeCluster(t, 7, 7), 100_000) {
		t.Error("writes never went to the leader")
	}
	if reachesSecondHost(t, newFakeCluster(t, 7, 8), 500) {
		t.Error("a write went to another cluster")
	}
}

func TestWritesFindALeaderThatSwappedAddressesWithAnotherHost(t *testing.T) {
	f := newFakeCluster(t, 7, 7, 7)
	f.staleAddrs.Store(&[]string{f.addrs[0], f.addrs[2], f.addrs[1]})
	if !reachesSecondHost(t, f, 100_000) {
		t.Error("writes never went to the leader")
	}
}

func TestErrorsBeforeSendingDenyAnyEffect(t *testing.T) {
	f := newFakeCluster(t, 7)
	c := f.client()
	_, err := c.Put(t.Context(), keyIn1, make([]byte, ops.MaxValueBytes+1))
	if !errors.Is(err, ops.ErrValueTooLarge) {
		t.Errorf("a large value: %v", err)
	}
	sent := increment(t.Context(), c, keyIn1)
	f.next()
	_ = c.Close()
	if err := <-sent; !errors.Is(err, client.ErrClosed) || !errors.Is(err, shard.ErrOutcomeUnknown) {
		t.Errorf("a write in flight at Close: %v", err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if err := <-increment(ctx, c, keyIn1); !errors.Is(err, client.ErrClosed) || errors.Is(err, shard.ErrOutcomeUnknown) {
		t.Errorf("a write after Close: %v", err)
	}
}

func TestBadEndpointsAreRefused(t *testing.T) {
	for _, endpoints := range []string{"localhost", "localhost:", "localhost:99999", "ftp://localhost:1", "localhost:1/path", "u@localhost:1", "http://localhost:1,https://localhost:2"} {
		if _, err := client.New(client.Config{Endpoints: strings.Split(endpoints, ",")}); err == nil {
			t.Errorf("%q was accepted", endpoints)
		}
	}
}

func TestLinksNoStorageEngine(t *testing.T) {
	out, err := exec.Command("go", "list", "-deps", ".").Output()
	if err != nil || !strings.Contains(string(out), "connectrpc.com") {
		t.Fatalf("go list: %v\n%s", err, out)
	}
	for _, heavy := range []string{"pebble", "quic-go", "raft-host/host"} {
		if strings.Contains(string(out), heavy) {
			t.Errorf("the client links %s", heavy)
		}
	}
}
