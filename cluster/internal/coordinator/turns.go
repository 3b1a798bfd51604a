package coordinator

import (
	"context"
	"sync"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/shard"
)

// TurnCall is the name of the call between hosts that [Coordinator.ServeTurn] serves.
const TurnCall = "cluster.turn"

// turns passes on the news that a transaction is first in a shard's queues. The shard gives it to
// whoever freed the locks. Losing it costs only time.
type turns struct {
	c *Coordinator

	mu sync.Mutex
	// running has all of this host's transactions, since the news may come before the reply that gave a place.
	running map[txnfmt.ID]*calls
}

// calls are the shards at which one transaction's turn has come.
type calls struct {
	shards []shard.ID
	// more, unless nil, is closed at the next call.
	more chan struct{}
}

func (t *turns) add(id txnfmt.ID, c *calls) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.running == nil {
		t.running = map[txnfmt.ID]*calls{}
	}
	t.running[id] = c
}

func (t *turns) remove(id txnfmt.ID, c *calls) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.running[id] == c { // the retries of a reservation share its ID
		delete(t.running, id)
	}
}

// take returns the calls since it was last called, and a channel that is closed at the next.
func (t *turns) take(c *calls) (shards []shard.ID, more <-chan struct{}) {
	t.mu.Lock()
	defer t.mu.Unlock()
	shards = c.shards
	*c = calls{more: make(chan struct{})}
	return shards, c.more
}

func (t *turns) call(id shard.ID, waiters []txnfmt.Waiter) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, w := range waiters {
		if c := t.running[w.ID]; c != nil {
			if c.shards = append(c.shards, id); c.more != nil {
				close(c.more)
				c.more = nil
			}
		}
	}
}

// announce tells the hosts of some transactions that their turn has come at a shard.
func (t *turns) announce(id shard.ID, waiters []txnfmt.Waiter) {
	if len(waiters) == 0 {
		return
	}
	byHost := map[shard.HostID][]txnfmt.Waiter{}
	for _, w := range waiters {
		byHost[shard.HostID(w.Host)] = append(byHost[shard.HostID(w.Host)], w)
	}
	for to, some := range byHost {
		if to == t.c.Host.ID() {
			t.call(id, some)
			continue
		}
		t.c.background.start(t.c.Patience/4, func(ctx context.Context) {
			_, _ = t.c.Host.Call(ctx, to, TurnCall, txnfmt.AppendWaiters(txnfmt.AppendNumbers(txnfmt.Begin(64), uint64(id)), some))
		})
	}
}

// ServeTurn takes another host's news of turns. It ignores those of other key spaces.
func (c *Coordinator) ServeTurn(request []byte) {
	in := txnfmt.NewReader(request)
	if id, waiters := shard.ID(in.Uint()), in.Waiters(); in.Err() == nil {
		c.turns.call(id, waiters)
	}
}
