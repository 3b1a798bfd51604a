package api

import (
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/daemon/admission"
	"github.com/rafthost/raft-host/shard"
)

func TestABacklogKeepsEachShardsOrderAndShedsItsExcess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const calls, tolerated = 100, 8
		b := &backlog{client: admission.New(budgetBytes, budgetBytes).NewClient(), byShard: map[shard.ID]*runq.FIFO[waitingTxn]{}}
		large := admission.Claim{Shard: 1, Cost: 8 << 20}
		if !b.tryEnter(large) || b.tryEnter(large) {
			t.Fatal("a shard must admit one large transaction, and not two")
		}
		var started []int
		refused := 0
		for i := range calls {
			b.add(waitingTxn{t.Context(), large, time.Now(), func(err error) {
				if errors.Is(err, shard.ErrBusy) {
					refused++
					return
				}
				started = append(started, i)
				b.client.Leave(large)
			}})
		}
		b.client.Leave(large)
		if b.tryEnter(admission.Claim{Shard: 1, Cost: 1}) || !b.tryEnter(admission.Claim{Shard: 2, Cost: 1}) {
			t.Error("a transaction must wait behind those of its own shard, and no others")
		}
		time.Sleep(time.Second)
		if b.drain(1); refused != calls-tolerated || len(started) != tolerated || !slices.IsSorted(started) || b.cost != 0 {
			t.Errorf("%d were refused, and these started: %v", refused, started)
		}
	})
}
