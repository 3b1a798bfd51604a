package api

import (
	"context"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/daemon/admission"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

// A backlog is the transactions of one pipeline that wait for admission. Those of a shard
// start in order, and a full shard delays neither the others nor the reading of the stream.
type backlog struct {
	client *admission.Client

	mu      sync.Mutex
	byShard map[shard.ID]*runq.FIFO[waitingTxn]
	cost    int
}

type waitingTxn struct {
	ctx   context.Context
	claim admission.Claim
	since time.Time
	// start gets nil once the claim has entered, or else the refusal. It must not wait.
	start func(error)
}

// tryEnter admits a claim at once, unless it lacks room or others wait for its shard.
func (b *backlog) tryEnter(claim admission.Claim) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.byShard[claim.Shard] == nil && b.client.TryEnter(claim)
}

func (b *backlog) isEmpty() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.byShard) == 0
}

// add queues a transaction. It reports true if the caller must have drain run for its shard.
func (b *backlog) add(txn waitingTxn) (first bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	queue := b.byShard[txn.claim.Shard]
	if first = queue == nil; first {
		queue = new(runq.FIFO[waitingTxn])
		b.byShard[txn.claim.Shard] = queue
	}
	queue.Push(txn)
	b.cost += txn.claim.Cost
	return first
}

func (b *backlog) drain(id shard.ID) {
	for {
		txn, cost, ok := b.next(id)
		switch {
		case !ok:
			return
		case b.client.Overdue(txn.since, cost):
			txn.start(admission.ErrOverloaded)
		default:
			txn.start(b.client.Enter(txn.ctx, txn.claim))
		}
	}
}

// next returns a shard's oldest transaction, and the cost of the whole backlog.
func (b *backlog) next(id shard.ID) (txn waitingTxn, cost int, ok bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	queue := b.byShard[id]
	if queue.Len() == 0 {
		delete(b.byShard, id)
		return txn, 0, false
	}
	txn, cost = queue.Pop(), b.cost
	b.cost -= txn.claim.Cost
	return txn, cost, true
}

// awaitTurn has a message's transactions enter together, and returns their claims. With many
// clients that is far cheaper than a backlog for each, and their streams are not read meanwhile.
// It returns nil if the transactions are to enter one by one, or else why they are refused.
func (p *pipeline) awaitTurn(ctx context.Context, req *pb.PipelineRequest) ([]admission.Claim, error) {
	costs, total := map[shard.ID]int{}, 0
	for _, call := range req.GetCalls() {
		if call.GetTxn() == nil {
			continue
		}
		txn := apiconv.TxnFromProto(call.GetTxn())
		if claim, _, err := p.claimOf(&txn); err == nil { // or else it is refused by itself
			costs[claim.Shard] += claim.Cost
			total += claim.Cost
		}
	}
	if total == 0 || total > maxTurnCost && len(req.GetCalls()) > 1 {
		return nil, nil
	}
	claims := make([]admission.Claim, 0, len(costs))
	for id, cost := range costs {
		claims = append(claims, admission.Claim{Shard: id, Cost: cost})
	}
	waiting, cancel := context.WithTimeout(ctx, maxTurnWait)
	defer cancel()
	switch err := p.client.Enter(waiting, claims...); {
	case err == nil:
		return claims, nil
	case waiting.Err() != nil && ctx.Err() == nil:
		return nil, nil
	default:
		return nil, err
	}
}
