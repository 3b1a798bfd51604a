package coordinator

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/internal/lockwait"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

// turnTime is less than a transaction takes from its turn for a lock until the next one's.
const turnTime = 300 * time.Microsecond

// A lockWait shows one request's wait for locks in its trace and in the host's journal.
type lockWait struct {
	shard   shard.ID
	began   time.Time
	endSpan func(error)
	// turns is how many were ahead when the request last asked, and moved is when that changed.
	turns uint64
	moved time.Time
}

func (w *lockWait) begin(ctx context.Context, h *host.Host, id shard.ID) {
	if w.shard = id; w.endSpan == nil {
		w.began = time.Now()
		_, w.endSpan = h.Span(ctx, "lock")
	}
}

func (w *lockWait) end(h *host.Host) {
	if w.endSpan != nil {
		w.endSpan(nil)
		lockwait.Record(h.ID(), w.shard, time.Since(w.began))
	}
}

// sleep waits for the turns of some transactions, and longer while the queue stands still. One that
// is far back also sleeps longer the longer it has waited. The next must not, since all wait for it.
func (w *lockWait) sleep(ctx context.Context, turns uint64, limit time.Duration) error {
	if turns = max(turns, 1); turns != w.turns {
		w.turns, w.moved = turns, time.Now()
	}
	delay := time.Duration(turns)*turnTime + time.Since(w.moved)/32 + time.Duration(min(turns-1, 8))*time.Since(w.began)/256
	if backoff.Sleep(ctx, min(delay, limit)) {
		return nil
	}
	return w.failure(ctx)
}

func (w *lockWait) failure(ctx context.Context) error {
	return fmt.Errorf("%w while waiting for a key that a transaction has locked in shard %d", ctx.Err(), w.shard)
}

// WhileLocked repeats a request that a shard has refused with [multishard.ErrLocked], until it is not.
func (c *Coordinator) WhileLocked(ctx context.Context, id shard.ID, request func() error) error {
	var w lockWait
	w.begin(ctx, c.Host, id)
	defer w.end(c.Host)
	for {
		c.outbox.flush(false)
		if err := w.sleep(ctx, 1, c.Patience/8); err != nil {
			return err
		}
		if err := request(); !errors.Is(err, multishard.ErrLocked) {
			return err
		}
	}
}

// awaitTurn gives up the locks that an attempt got, and waits until no older transaction wants
// any. It keeps its places meanwhile, so younger ones cannot pass it. Nothing waits with a lock in
// hand, so there is no deadlock.
func (r *run) awaitTurn(ctx context.Context, answers []answer) error {
	var holding []group
	for _, a := range answers {
		if a.Status == txnfmt.OK {
			holding = append(holding, a.group)
		}
	}
	r.decide(txnfmt.Yield, holding...)
	for {
		var blocked []group
		var turns uint64
		for _, a := range answers {
			if a.Status == txnfmt.Blocked {
				blocked, turns = append(blocked, a.group), max(turns, a.Number)
				r.wait.begin(ctx, r.Host, a.shard)
			}
			if a.Doubted {
				r.decide(txnfmt.Abort, r.groups...)
				return r.pause(ctx)
			}
		}
		if blocked == nil && ctx.Err() == nil {
			return errAgain
		}
		if err := r.wait.sleep(ctx, turns, r.Patience/8); err != nil {
			r.decide(txnfmt.Abort, r.groups...)
			return err
		}
		answers = r.ask(ctx, blocked, func(g group) txnfmt.Request { return g.request(txnfmt.Probe, r.Attempt) })
	}
}

// pause waits before another attempt of a transaction that has no place in any queue.
func (r *run) pause(ctx context.Context) error {
	switch {
	case backoff.Sleep(ctx, backoff.Jitter(backoff.Delay(min(r.tries, 20), time.Millisecond/2, r.Patience/4))):
		return errAgain
	case r.wait.endSpan != nil:
		return r.wait.failure(ctx)
	}
	return fmt.Errorf("%w after %d attempts at the transaction", ctx.Err(), r.tries)
}
