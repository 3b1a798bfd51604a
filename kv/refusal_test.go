package kv

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

func TestAnOperationFailsOnlyWhileTheGuardsHold(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		// Before the other transaction the increment succeeds, and after it the guard fails.
		mark, number := keyOn(0, 0), keyOn(2, 0)
		newDeadCaller(ctx, t, nodes[0], put(mark, "text"), put(number, "text")).prepare(0, 1).send(txnfmt.Commit, 1)
		txn := ops.Txn{Guards: []ops.Guard{{Key: []byte(mark)}}, Ops: []ops.Op{increase(number, 1)}, ID: shard.RequestID{Client: 7, Seq: 1}}
		if _, err := nodes[1].Do(ctx, txn); !errors.Is(err, ops.ErrGuard) {
			t.Fatalf("the error is %v, want that of the guard", err)
		}

		// With a guard that holds, the operation's error is the outcome, and stays so for a retry.
		txn.Guards[0].Test, txn.ID.Seq = ops.Exists, 2
		for _, n := range nodes {
			if _, err := n.Do(ctx, txn); !errors.Is(err, ops.ErrNotInteger) {
				t.Fatalf("the error is %v, want that of the increment", err)
			}
			_, err := n.Put(ctx, []byte(number), []byte("1"))
			must(t, err)
		}
	})
}

func TestAFailureThatHasPassedIsNotReported(t *testing.T) {
	withNodes(t, func(ctx context.Context, t *testing.T, nodes []node) {
		mark, number := keyOn(0, 0), keyOn(2, 0)
		_, err := nodes[0].Put(ctx, []byte(number), []byte("text"))
		must(t, err)
		// The guard's key stays locked until the other key has become a number.
		other := newDeadCaller(ctx, t, nodes[0], put(mark, "number"), put(number, "1")).prepare(0)
		txn := ops.Txn{Guards: []ops.Guard{{Key: []byte(mark), Test: ops.Exists}}, Ops: []ops.Op{increase(number, 1)}, ID: shard.RequestID{Client: 7, Seq: 1}}
		pending := nodes[1].Submit(ctx, txn)
		time.Sleep(50 * time.Millisecond) // of simulated time
		other.prepare(1)
		for _, do := range []func() (ops.Outcome, error){pending.Wait, func() (ops.Outcome, error) { return nodes[2].Do(ctx, txn) }} {
			if outcome, err := do(); err != nil || outcome.Results[0].N != 2 {
				t.Fatalf("the outcome is %+v, %v", outcome, err)
			}
		}
	})
}
