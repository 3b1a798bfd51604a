package client_test

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/kv/client"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
)

func (w write) txn() *pb.TxnRequest {
	for _, call := range w.batch.GetCalls() {
		if proto.Equal(call.GetTxn().GetId(), w.RequestId) {
			return call.GetTxn()
		}
	}
	return nil
}

// succeedAt answers each operation with a version.
func (w write) succeedAt(version uint64) {
	res := &pb.TxnResponse{Shard: w.GetShard(), Index: readIndex + w.GetSeq()}
	for range w.txn().GetOps() {
		res.Results = append(res.Results, &pb.Result{Version: version})
	}
	w.reply(&pb.Reply{Leader: w.host, Response: &pb.Reply_Txn{Txn: res}})
}

func TestRegisterOnASlowLinkPutsOnceAndGivesUp(t *testing.T) {
	const ttl = 100 * time.Millisecond
	f := newFakeCluster(t, 7)
	c, done := f.client(), make(chan error, 1)
	go func() {
		_, err := c.Register(t.Context(), keyIn1, nil, ttl)
		done <- err
	}()
	// The third write finds the key expired, so only the first and the fourth may put it.
	for n := uint64(1); n < 20; {
		select {
		case w := <-f.writes:
			if n = w.GetSeq(); (w.txn().GetOps()[0].GetKind() == pb.Op_KIND_PUT) != (n == 1 || n == 4) {
				t.Fatalf("write %d is %v", n, w.txn())
			}
			time.Sleep(ttl/2 + time.Millisecond) // the link's delay
			if n == 3 {
				w.fail(&pb.Error{Reason: pb.Reason_REASON_CONDITION_FAILED})
			} else {
				w.succeedAt(5)
			}
		case err := <-done:
			if err == nil || !strings.Contains(err.Error(), "too short") {
				t.Fatal(err)
			}
			return
		}
	}
	t.Fatal("it does not give up")
}

func TestLockThatIsCancelledAsItJoinsLeavesTheQueue(t *testing.T) {
	f := newFakeCluster(t, 7)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	c, done := f.client(), make(chan error, 1)
	go func() {
		_, err := c.Lock(ctx, "job", time.Hour)
		done <- err
	}()
	join := f.next()
	cancel()
	leave := join
	for leave.GetSeq() == join.GetSeq() {
		select {
		case leave = <-f.writes:
		case err := <-done:
			t.Fatalf("its key is left for an hour, after %v", err)
		}
	}
	if op := leave.txn().GetOps()[0]; op.GetKind() != pb.Op_KIND_DELETE || !bytes.Equal(op.GetKey(), join.txn().GetOps()[0].GetKey()) {
		t.Errorf("after %v comes %v", join.txn(), op)
	}
	leave.succeedAt(0)
	if err := <-done; !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
}

func TestLeaseEndsWhenItsRenewalsGetNoAnswer(t *testing.T) {
	f := newFakeCluster(t, 7)
	c, done := f.client(), make(chan error, 1)
	var lease *client.Lease
	go func() {
		var err error
		lease, err = c.Register(t.Context(), keyIn1, nil, time.Second)
		done <- err
	}()
	for registered := false; !registered; {
		select {
		case w := <-f.writes:
			w.succeedAt(5)
		case err := <-done:
			if registered = true; err != nil {
				t.Fatal(err)
			}
		}
	}
	select {
	case <-lease.Context().Done():
	case <-time.After(20 * time.Second):
	}
	if err := context.Cause(lease.Context()); !errors.Is(err, client.ErrLeaseLost) {
		t.Fatalf("long after its key has expired, the lease's context gives %v", err)
	}
}
