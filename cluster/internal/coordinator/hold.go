package coordinator

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/txnfmt"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// Hold calls read while nothing writes to some keys. A shard may drop its locks at any time, so
// Hold asks afterwards whether they lasted, and if not begins again.
func (c *Coordinator) Hold(ctx context.Context, keys []multishard.Lock, read func(context.Context) error) error {
	if len(keys) > multishard.MaxParts {
		return fmt.Errorf("a read of %d keys is %w: the limit is %d", len(keys), shard.ErrTooLarge, multishard.MaxParts)
	}
	r := c.newRun(new(multishard.Transaction), c.newID(0))
	defer r.end()
	for {
		routes := c.Directory.Map()
		parts := partsToHold(routes, keys)
		if len(parts) == 0 {
			return read(ctx)
		}
		err := r.begin(ctx, routes, parts, parts[0].Key)
		if err == nil {
			err = r.readHeld(ctx, read)
		}
		if !errors.Is(err, errAgain) {
			return err
		}
	}
}

// partsToHold cuts ranges where shards end.
func partsToHold(routes *router.Map, keys []multishard.Lock) (parts []txnfmt.Part) {
	for _, l := range keys {
		if !l.Range {
			parts = append(parts, txnfmt.Part{Key: l.Key})
			continue
		}
		for _, owner := range routes.Ranges(l.Key, l.End) {
			part := txnfmt.Part{Key: max(l.Key, owner.Start), End: owner.End, Range: true}
			if l.End != "" && owner.Contains(l.End) {
				part.End = l.End
			}
			parts = append(parts, part)
		}
	}
	sortByKey(parts)
	return parts
}

func (r *run) readHeld(ctx context.Context, read func(context.Context) error) error {
	if held := r.propose(ctx, txnfmt.Hold); !allAre(held, txnfmt.OK) {
		return r.fail(ctx, txnfmt.Hold, held)
	}
	tell := func(ctx context.Context, op txnfmt.Op) []answer {
		return r.ask(ctx, r.groups, func(g group) txnfmt.Request { return g.request(op, r.Attempt) })
	}
	reading, stop := context.WithCancel(ctx)
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for backoff.Sleep(reading, r.Patience/4) {
			tell(reading, txnfmt.Renew)
		}
	})
	err := read(ctx)
	stop()
	renewing.Wait()
	released := tell(ctx, txnfmt.Release)
	if allAre(released, txnfmt.OK) {
		return err
	}
	r.tries++
	r.decide(txnfmt.Abort, r.groups...)
	return r.explain(ctx, txnfmt.Release, released)
}
