package engine

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/shard"
)

// A Call is a request made on this host. The engine finds the shard's leader and
// tries until the call has an outcome or its context ends.
type Call struct {
	ctx   context.Context
	shard shard.ID
	// data is the request's, until the call is refused or leaves its route. A short one is in inline.
	data []byte
	// kind, unless empty, is the shard.Kind that the shard must run.
	kind string
	// detail is nil for plain reads and writes.
	detail *Detail
	// timing is nil for all but a sample of calls.
	timing *telemetry.Timing

	// These belong to the worker.
	prev, next *Call
	route      *route
	seq, since uint64       // of a write under the host's own identity
	target     shard.HostID // where the attempt in flight went, or zero
	slot       uint32       // of the attempt in flight
	sentAt     uint32       // its tick
	op         codec.Op
	attemptOp  codec.Op
	tried      bool
	timeouts   uint8
	askingKind bool // the attempt in flight only asks for the shard's kind
	ambiguous  bool // an attempt that has ended may have taken effect

	mu sync.Mutex
	// mayHaveTakenEffect is like ambiguous, but counts the attempt in flight too. It is
	// what a caller that gives up now is told.
	mayHaveTakenEffect bool
	done               bool
	// obstacle is what has kept the call from an outcome.
	obstacle obstacle
	// made belongs to the worker. It is here because here it takes no more room.
	made telemetry.Stamp
	// diagnosis, unless nil, says what is wrong with the shard.
	diagnosis *diagnosis
	wake      chan struct{}
	// unwatch, unless nil, stops the watch on ctx that Ended began.
	unwatch func() bool
	result  []byte
	index   uint64
	err     error

	inline [24]byte
}

// Detail is what few calls need.
type Detail struct {
	// ID is the caller's own identity for a write. Without one, the write goes
	// under the host's, and in order with the host's other writes to the shard.
	ID shard.RequestID
	// Index is the operation's argument.
	Index uint64
	// At sends the call to one host, leader or not.
	At shard.HostID
}

type obstacle uint8

const (
	noObstacle obstacle = iota
	noLeader
	noReplica
	noRoom
	failedReplica
)

var obstacles = [...]error{
	noLeader:      shard.ErrNoLeader,
	noReplica:     shard.ErrNotFound,
	noRoom:        shard.ErrBusy,
	failedReplica: fmt.Errorf("%w: a replica has failed", shard.ErrNoLeader),
}

// callOverhead is about what a call takes in memory besides its data.
const callOverhead = 256

// CallSize is what a call with this data counts against the budget for requests.
func CallSize(data []byte) int64 { return int64(len(data)) + callOverhead }

// CallWindow is how much one caller should have in flight to one shard.
func (e *Engine) CallWindow() int64 { return e.requests.Share() / int64(2*len(e.workers)) }

func (c *Call) size() int64 { return CallSize(c.data) }

// identifiedByHost reports whether the call is a write under the host's own identity.
func (c *Call) identifiedByHost() bool {
	return c.op == codec.OpWrite && (c.detail == nil || c.detail.ID.Client == 0)
}

// Submit starts a call in c, which must be zero, and never waits. It copies data
// and keeps detail, which may be nil.
func (e *Engine) Submit(ctx context.Context, c *Call, id shard.ID, op codec.Op, data []byte, detail *Detail) {
	c.ctx, c.shard, c.op, c.detail = ctx, id, op, detail
	c.timing = e.recorder.Begin(ctx, op, id, len(data))
	switch {
	case len(data) > shard.MaxCommandBytes:
		c.abandon(fmt.Errorf("%w: %d bytes, and the limit is %d", shard.ErrTooLarge, len(data), shard.MaxCommandBytes))
	case id == 0:
		c.abandon(shard.ErrNotFound)
	case ctx.Err() != nil:
		c.abandon(ctx.Err())
	default:
		c.data = append(c.inline[:0], data...)
		if !e.workerFor(id).inbox.postCall(c, e.requests.Limit/int64(len(e.workers))) {
			c.data = nil
			c.abandon(cmp.Or(e.Err(), shard.ErrBusy))
		}
	}
}

// Refuse ends a call that was never submitted.
func (c *Call) Refuse(id shard.ID, cause error) {
	c.shard = id
	c.abandon(cause)
}

// Done reports whether Wait would return at once with the call's outcome.
func (c *Call) Done() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.done
}

// Wait returns the call's outcome. If its context ends first, the call is given up.
func (c *Call) Wait() ([]byte, error) {
	if wake := c.pending(); wake != nil {
		select {
		case <-wake:
		case <-c.ctx.Done():
			c.abandon(c.ctx.Err())
		}
	}
	return c.result, c.err // they never change once the call is done
}

var closedChannel = func() chan struct{} {
	ch := make(chan struct{})
	close(ch)
	return ch
}()

// Ended returns a channel that is closed once Wait would return at once.
func (c *Call) Ended() <-chan struct{} {
	wake := c.pending()
	if wake == nil {
		return closedChannel
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.done && c.unwatch == nil {
		c.unwatch = context.AfterFunc(c.ctx, func() { c.abandon(c.ctx.Err()) })
	}
	return wake
}

// pending returns a channel that is closed when the call is done, or nil if it is.
func (c *Call) pending() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.done {
		return nil
	}
	if c.wake == nil {
		c.wake = make(chan struct{})
	}
	return c.wake
}

// Index returns a committed index of the shard, once Wait has returned.
func (c *Call) Index() uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.index
}

// markMayTakeEffect must come before each attempt that could take effect. It reports false
// if the caller has been told that the call is over.
func (c *Call) markMayTakeEffect() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.mayHaveTakenEffect = c.op.Mutates()
	return !c.done
}

// noteObstacle notes that no attempt is in flight.
func (c *Call) noteObstacle(o obstacle, d *diagnosis) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.mayHaveTakenEffect, c.obstacle, c.diagnosis = c.ambiguous && c.op.Mutates(), o, d
}

func (c *Call) setDiagnosis(d *diagnosis) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.diagnosis = d
}

// abandon ends the call with an error that says whether it may have taken effect.
func (c *Call) abandon(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if o := obstacles[c.obstacle]; c.diagnosis != nil {
		cause = c.diagnosis.explain(cause, o)
	} else if o != nil {
		cause = fmt.Errorf("%w (%w)", cause, o)
	}
	if c.mayHaveTakenEffect {
		cause = fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, cause)
	}
	c.end(nil, 0, fmt.Errorf("shard %d: %w", c.shard, cause))
}

func (c *Call) finish(result []byte, index uint64, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.end(result, index, err)
}

func (c *Call) end(result []byte, index uint64, err error) {
	if c.done {
		return
	}
	c.done, c.result, c.index, c.err = true, result, index, err
	c.timing.End(err)
	if c.wake != nil {
		close(c.wake)
		if c.unwatch != nil {
			c.unwatch()
		}
	}
}
