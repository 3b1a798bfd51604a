package admission

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/shard"
)

const (
	// ownCost is what each client may have in flight without waiting for its turn.
	ownCost = 4 << 10
	// reserveCost is what a shard may have in flight when the gate is full, up to
	// the gate's ceiling, so that a few stuck shards cannot stop the rest.
	reserveCost = 32 << 10
	// backlog is how many times its limit may wait at a gate before that counts as
	// overload. A shorter queue only shows that the host is slow.
	backlog = 4
	// manyClients is how many clients wait at a gate that is contended.
	manyClients = 32
)

// A Claim is the cost of a request on one shard.
type Claim struct {
	Shard shard.ID
	Cost  int
}

func costOf(claims []Claim) (cost int) {
	for _, c := range claims {
		cost += c.Cost
	}
	return cost
}

// A gate bounds the cost in flight, on the host and on each shard. A request enters while
// both are under their limits, whatever its own cost, so that a large one is not starved.
//
// The requests that wait take turns by self-clocked fair queueing.
// Each client is served the same cost over time, and a cheap request passes costly ones.
type gate struct {
	limit, shardLimit, ceiling int

	mu      sync.Mutex
	total   int
	byShard map[shard.ID]int
	// flows has the clients that wait, in order of arrival, and queued is their cost.
	flows  []*flow
	queued int
	// clock is the virtual time at which the latest request to enter was due.
	clock int64
}

// A flow is the requests of one client that wait.
type flow struct {
	client *Client
	// start is the virtual time from which the cost of its next request counts.
	start   int64
	waiters []*waiter
}

type waiter struct {
	claims  []Claim
	cost    int
	entered chan struct{}
}

// Enter waits until there is room for all the claims, and holds none meanwhile. Unless
// it fails, Leave must follow.
func (c *Client) Enter(ctx context.Context, claims ...Claim) error {
	if c.TryEnter(claims...) {
		return nil
	}
	if err := c.work.enter(ctx, c, claims); err != nil {
		return err
	}
	c.working.Add(int64(costOf(claims)))
	return nil
}

// TryEnter is Enter, but reports false in place of waiting.
func (c *Client) TryEnter(claims ...Claim) bool {
	g, cost := &c.work, int64(costOf(claims))
	g.mu.Lock()
	defer g.mu.Unlock()
	// Nobody waits while there is room for them, so this overtakes only those who lack it.
	if c.working.Load()+cost > ownCost && !g.hasRoom(claims) {
		return false
	}
	g.charge(claims, 1)
	c.working.Add(cost)
	return true
}

// EnterNow is Enter without regard to room, for a claim that is part of one that has entered.
func (c *Client) EnterNow(claims ...Claim) {
	c.work.mu.Lock()
	defer c.work.mu.Unlock()
	c.work.charge(claims, 1)
	c.working.Add(int64(costOf(claims)))
}

// Contended reports whether many clients wait to enter.
func (c *Control) Contended() bool {
	c.work.mu.Lock()
	defer c.work.mu.Unlock()
	return len(c.work.flows) >= manyClients
}

// Overdue reports whether a request should be refused that has waited since the given
// time, among others of its client that cost so much and have yet to call Enter.
func (c *Client) Overdue(since time.Time, waitingCost int) bool {
	return waitingCost > backlog*c.work.limit && time.Since(since) >= patience
}

// Leave ends claims that have entered.
func (c *Client) Leave(claims ...Claim) {
	c.working.Add(-int64(costOf(claims)))
	c.work.leave(claims)
}

func (g *gate) enter(ctx context.Context, client *Client, claims []Claim) error {
	w := &waiter{claims: slices.Clone(claims), cost: costOf(claims), entered: make(chan struct{})}
	f := g.join(client, w)
	ticker := time.NewTicker(patience)
	defer ticker.Stop()
	for {
		select {
		case <-w.entered:
			return nil
		case <-ticker.C:
			if g.withdraw(f, w, backlog*g.limit) {
				return ErrOverloaded
			}
		case <-ctx.Done():
			if !g.withdraw(f, w, -1) {
				g.leave(claims)
			}
			return fmt.Errorf("%w (%w)", ctx.Err(), ErrOverloaded)
		}
	}
}

func (g *gate) join(client *Client, w *waiter) *flow {
	g.mu.Lock()
	defer g.mu.Unlock()
	i := slices.IndexFunc(g.flows, func(f *flow) bool { return f.client == client })
	if i < 0 {
		i, g.flows = len(g.flows), append(g.flows, &flow{client: client, start: g.clock})
	}
	f := g.flows[i]
	f.waiters = append(f.waiters, w)
	if g.queued += w.cost; g.hasRoom(w.claims) {
		g.admit()
	}
	return f
}

// withdraw takes a waiter out of the queue, unless it has entered or the queue's cost
// is at most the given one.
func (g *gate) withdraw(f *flow, w *waiter, tolerated int) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.queued <= tolerated || !slices.Contains(f.waiters, w) {
		return false
	}
	g.remove(f, w)
	return true
}

func (g *gate) remove(f *flow, w *waiter) {
	g.queued -= w.cost
	if f.waiters = slices.DeleteFunc(f.waiters, func(other *waiter) bool { return other == w }); len(f.waiters) == 0 {
		g.flows = slices.DeleteFunc(g.flows, func(other *flow) bool { return other == f })
	}
}

func (g *gate) leave(claims []Claim) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.charge(claims, -1) {
		g.admit()
	}
}

func (g *gate) hasRoom(claims []Claim) bool {
	for _, c := range claims {
		used := g.byShard[c.Shard]
		if used >= g.shardLimit || g.total >= g.limit && (used+c.Cost > reserveCost || g.total >= g.ceiling) {
			return false
		}
	}
	return true
}

// charge adds the claims, or with a sign of -1 removes them. It reports whether a
// removal may have made room for a waiter, which most do not while the gate is full.
func (g *gate) charge(claims []Claim, sign int) (opened bool) {
	if g.byShard == nil {
		g.byShard = map[shard.ID]int{}
	}
	for _, c := range claims {
		total, used := g.total, g.byShard[c.Shard]
		left := used + sign*c.Cost
		if g.total += sign * c.Cost; left == 0 {
			delete(g.byShard, c.Shard)
		} else {
			g.byShard[c.Shard] = left
		}
		opened = opened || used >= g.shardLimit && left < g.shardLimit ||
			total >= g.limit && (g.total < g.limit || left < reserveCost) || total >= g.ceiling
	}
	return opened
}

// admit lets in the waiters that have room, the earliest due first.
func (g *gate) admit() {
	for {
		var first *flow
		var next *waiter
		for _, f := range g.flows {
			for _, w := range f.waiters {
				if first != nil && f.start+int64(w.cost) >= first.start+int64(next.cost) {
					break
				}
				if g.hasRoom(w.claims) {
					first, next = f, w
					break
				}
			}
		}
		if first == nil {
			return
		}
		// A flow that waited for a full shard does not save up turns meanwhile.
		g.clock = max(g.clock, first.start+int64(next.cost))
		first.start = g.clock
		g.remove(first, next)
		g.charge(next.claims, 1)
		close(next.entered)
	}
}
