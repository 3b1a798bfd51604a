package coordinator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/internal/lockwait"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

// commitTime is less than the holder of a lock takes to commit.
const commitTime = 300 * time.Microsecond

// A lockWait shows one request's wait for locks in its trace and in the host's journal.
type lockWait struct {
	shard   shard.ID
	began   time.Time
	endSpan func(error)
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
		if !backoff.Sleep(ctx, min(commitTime+time.Since(w.began)/4, c.Patience/8)) {
			return w.failure(ctx)
		}
		if err := request(); !errors.Is(err, multishard.ErrLocked) {
			return err
		}
	}
}

// awaitTurn waits until each of some shards has called the transaction. Since a call can be lost, it
// also asks them now and then. If it finds that a place is gone, the error is errAgain.
func (r *run) awaitTurn(ctx context.Context, groups []group) error {
	if len(groups) == 0 {
		return nil
	}
	r.wait.begin(ctx, r.Host, cmp.Or(r.wait.shard, groups[0].shard))
	probe := time.NewTimer(r.Patience / 16)
	defer probe.Stop()
	for {
		called, more := r.turns.take(&r.called)
		if groups = slices.DeleteFunc(groups, func(g group) bool { return slices.Contains(called, g.shard) }); len(groups) == 0 {
			return nil
		}
		select {
		case <-more:
			continue
		case <-ctx.Done():
			r.decide(txnfmt.Abort, r.groups...)
			return r.wait.failure(ctx)
		case <-probe.C:
		}
		answers := r.ask(ctx, groups, func(g group) txnfmt.Request { return g.request(txnfmt.Probe, r.Attempt) })
		switch {
		case ctx.Err() != nil:
			continue
		case find(answers, txnfmt.Blocked) != nil:
			r.decide(txnfmt.Abort, r.groups...)
			return r.pause(ctx)
		case !allHavePlaces(answers):
			return errAgain
		}
		if groups = groupsWith(answers, txnfmt.Queued); groups != nil {
			r.wait.shard = groups[0].shard
		}
		probe.Reset(min(r.Patience/16+time.Since(r.wait.began)/2, r.Patience/4))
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
