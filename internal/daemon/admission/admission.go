// Package admission decides which of the clients' requests a host takes on now. Both
// fronts share one [Control], which bounds the memory that requests hold and the work
// that is in flight. Whatever it refuses has not been executed.
package admission

import (
	"context"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/budget"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

const (
	// patience is how long a request waits on an overloaded host before it is refused.
	// The wait absorbs bursts, and slows down clients that would try again at once.
	patience = time.Second
	// memoryPoll is how often a large request that waits for memory looks for it.
	memoryPoll = 50 * time.Millisecond

	// maxWork bounds the cost in flight however much memory there is, because the
	// requests of other clients wait for the same disk, links and processors.
	maxWork = 16 << 20
	// ownBytes is what each client may hold even when the budget is spent.
	ownBytes = 32 << 10

	// ListingBytes is what one scan holds: the shards' parts, and the page made of them.
	ListingBytes = 2 * ops.MaxPageBytes
)

// The refusals.
var (
	ErrNoMemory   = fmt.Errorf("%w: the host's memory for requests is in use", shard.ErrBusy)
	ErrOverloaded = fmt.Errorf("%w: the host is overloaded", shard.ErrBusy)
)

// A Control is the bounds that all of a host's clients share.
type Control struct {
	// Memory counts what the clients' requests and replies hold.
	Memory budget.Bytes
	// work admits transactions by their cost.
	work gate
	// listings admits the requests that walk through keys, a few at a time.
	listings gate
}

// New returns the control of a host that has memoryBytes for its clients, and whose
// host.Config.MemoryBytes is hostBytes.
func New(memoryBytes, hostBytes int64) *Control {
	c := &Control{Memory: budget.Bytes{Limit: memoryBytes}}
	// These are within the host's own bounds on calls, so that it refuses none that was admitted.
	c.work.limit = int(min(hostBytes/4, maxWork))
	c.work.shardLimit, c.work.ceiling = c.work.limit/4, int(min(hostBytes/2, 4*maxWork))
	listings := min(2*runtime.GOMAXPROCS(0), int(memoryBytes/4/ListingBytes))
	c.listings.limit = max(listings, 2) * ListingBytes
	c.listings.shardLimit, c.listings.ceiling = c.listings.limit, c.listings.limit
	return c
}

// A Client is one connection. Clients get equal shares of an overloaded host.
type Client struct {
	*Control
	// held is the memory that it has taken, and working the cost that it has in flight.
	held, working atomic.Int64
}

// NewClient returns the state of a new connection. It needs no closing.
func (c *Control) NewClient() *Client { return &Client{Control: c} }

// Take charges n bytes to the memory budget, and reports whether they fit. A client
// that holds little is never refused, so a flood cannot shut out the others.
func (c *Client) Take(n int) bool {
	if c.held.Add(int64(n)) <= ownBytes {
		c.Memory.Add(n)
	} else if !c.Memory.Take(n) {
		c.held.Add(-int64(n))
		return false
	}
	return true
}

// Give returns bytes that were taken.
func (c *Client) Give(n int) {
	c.held.Add(-int64(n))
	c.Memory.Add(-n)
}

// TakeSpare is Take for a buffer that only makes a client faster. It leaves half of
// the budget alone.
func (c *Client) TakeSpare(n int) bool { return c.takeWithin(n, c.Memory.Limit/2) }

// Crowded reports whether spare buffers should be given back.
func (c *Control) Crowded() bool { return c.Memory.Used() > c.Memory.Limit/2 }

// Await is Take for a large request that has yet to be read, and waits a little for
// room. It leaves a quarter of the budget for the replies of requests that were read.
func (c *Client) Await(ctx context.Context, n int) bool {
	for waited := time.Duration(0); !c.takeWithin(n, c.Memory.Limit/4*3); waited += memoryPoll {
		if waited >= patience || !backoff.Sleep(ctx, memoryPoll) {
			return false
		}
	}
	return true
}

func (c *Client) takeWithin(n int, limit int64) bool {
	if c.Memory.Used()+int64(n) > limit || !c.Memory.Take(n) {
		return false
	}
	c.held.Add(int64(n))
	return true
}

// List runs a request that walks through keys, once it is this client's turn. It charges
// ListingBytes for the run, and what outlives the run is the caller's to charge.
func (c *Client) List(ctx context.Context, run func() error) error {
	claims := []Claim{{Cost: ListingBytes}}
	if err := c.listings.enter(ctx, c, claims); err != nil {
		return err
	}
	defer c.listings.leave(claims)
	if !c.Take(ListingBytes) {
		return ErrNoMemory
	}
	defer c.Give(ListingBytes)
	return run()
}
