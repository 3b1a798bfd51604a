package redis

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

const (
	// shardTurnBytes and hostTurnBytes are half of the host's bounds on requests
	// in flight, which leaves the rest to the API.
	shardTurnBytes = 16 << 20
	hostTurnBytes  = 64 << 20
	// Up to smallClaimBytes may go to a shard past the host's bound, as in the host
	// itself, so that a few stuck shards cannot stop the rest.
	smallClaimBytes = 32 << 10
	// requestBytes and partBytes are about what the host charges for a request, and
	// for each of its operations and guards, besides keys and values.
	requestBytes, partBytes = 256, 16
)

func requestSize(txn *ops.Txn) int {
	size := requestBytes
	for i := range txn.Guards {
		size += partBytes + len(txn.Guards[i].Key)
	}
	for i := range txn.Ops {
		size += partBytes + len(txn.Ops[i].Key) + len(txn.Ops[i].Value)
	}
	return size
}

// admission keeps the batches of all connections within the host's bounds. A write
// that the host refuses in the middle of a batch cannot be tried again, since
// later ones may have run. So a batch waits, before it starts, for room for all of it.
type admission struct {
	mu      sync.Mutex
	byShard map[shard.ID]int
	total   int
	queue   []*waiter
}

// A claim is what a batch sends to one shard.
type claim struct {
	shard shard.ID
	bytes int
}

type waiter struct {
	claims  []claim
	granted chan struct{}
}

// take waits for room for all the claims, and holds none meanwhile. Unless it
// fails, they must be given back.
func (t *admission) take(ctx context.Context, claims []claim) error {
	t.mu.Lock()
	if len(t.queue) == 0 && !slices.ContainsFunc(claims, t.lacksRoom) {
		t.charge(claims, 1)
		t.mu.Unlock()
		return nil
	}
	w := &waiter{claims, make(chan struct{})}
	t.queue = append(t.queue, w)
	t.grant()
	t.mu.Unlock()
	select {
	case <-w.granted:
		return nil
	case <-ctx.Done():
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if i := slices.Index(t.queue, w); i >= 0 {
		t.queue = slices.Delete(t.queue, i, i+1)
	} else {
		t.charge(claims, -1)
	}
	t.grant()
	return fmt.Errorf("%w (%w)", ctx.Err(), shard.ErrBusy)
}

func (t *admission) give(claims []claim) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.charge(claims, -1)
	t.grant()
}

func (t *admission) lacksRoom(c claim) bool {
	used := t.byShard[c.shard]
	if t.total >= hostTurnBytes {
		return used+c.bytes > smallClaimBytes
	}
	return used > 0 && used+c.bytes > shardTurnBytes
}

func (t *admission) charge(claims []claim, sign int) {
	if t.byShard == nil {
		t.byShard = map[shard.ID]int{}
	}
	for _, c := range claims {
		t.total += sign * c.bytes
		t.byShard[c.shard] += sign * c.bytes
	}
}

// grant starts the waiters that have room. None passes an earlier one on a shard
// for which that one waits, so small batches cannot starve a large one.
func (t *admission) grant() {
	if len(t.queue) == 0 {
		return
	}
	awaited := map[shard.ID]bool{}
	t.queue = slices.DeleteFunc(t.queue, func(w *waiter) bool {
		ready := true
		for _, c := range w.claims {
			if awaited[c.shard] || t.lacksRoom(c) {
				awaited[c.shard], ready = true, false
			}
		}
		if ready {
			t.charge(w.claims, 1)
			close(w.granted)
		}
		return ready
	})
}
