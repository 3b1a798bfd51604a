package cluster

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// Transact runs commands on any of the space's shards, so that they take effect at one instant or
// not at all. Without contention it returns after one round of writes. It needs level 2, and a
// space that has [Space.Transactions]. If it fails, the transaction had no effect unless the error
// is a [shard.ErrOutcomeUnknown], and then it still has all or none.
//
// Transactions that want the same lock get it oldest first. If this host dies, the shards finish
// its transactions by themselves.
func (k *Keys) Transact(ctx context.Context, txn multishard.Transaction) (_ multishard.Outcome, err error) {
	if err := k.checkTransactions(ctx); err != nil {
		return multishard.Outcome{}, err
	}
	ctx, end := k.cluster.host.Span(ctx, "transaction")
	defer func() { end(err) }()
	return k.coordinator.Transact(ctx, &txn)
}

// Reserve is for a caller that reads some keys and then writes them, and that others keep getting
// ahead of. It takes a place in the queues for the locks that the parts name, and returns once that is
// the first. The parts have no effect. Younger writes then wait for the transaction that has this
// turn as its [multishard.Transaction.Turn], but at most for about an election timeout.
//
// A turn is no lock: the transaction must still check what was read. If that has changed, call Reserve
// again with the same turn, to keep its age. The first call gives zero. A turn that is more than ten
// election timeouts old goes to the back of the queues, so always use the one that is returned.
func (k *Keys) Reserve(ctx context.Context, parts []multishard.Part, turn uint64) (uint64, error) {
	if err := k.checkTransactions(ctx); err != nil {
		return 0, err
	}
	return k.coordinator.Reserve(ctx, parts, turn)
}

func (c *Cluster) serveTurn(_ context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	for _, k := range c.spaces {
		if k.coordinator != nil {
			k.coordinator.ServeTurn(request)
		}
	}
	return nil, nil
}

// Hold calls read while no write changes some keys, so that its linearizable reads of them are all
// of one instant. Of each lock it uses the key or the range. Reads of other keys are not covered.
//
// Hold calls read again if the keys were not held throughout, as after a split. It needs what
// [Keys.Transact] needs.
func (k *Keys) Hold(ctx context.Context, keys []multishard.Lock, read func(context.Context) error) (err error) {
	if err := k.checkTransactions(ctx); err != nil {
		return err
	}
	ctx, end := k.cluster.host.Span(ctx, "transaction")
	defer func() { end(err) }()
	return k.coordinator.Hold(ctx, keys, read)
}

// WhileLocked repeats a request that a shard has refused with [multishard.ErrLocked], with pauses,
// until it is not. Traces and [host.Host.Why] show the wait. [Keys.Do] and [Keys.Each] do this by
// themselves. Unlike a transaction, such a request has no place in the queue for the lock.
func (k *Keys) WhileLocked(ctx context.Context, id shard.ID, request func() error) error {
	if k.coordinator == nil {
		return k.errNoTransactions()
	}
	return k.coordinator.WhileLocked(ctx, id, request)
}

func (k *Keys) errNoTransactions() error {
	return fmt.Errorf("the key space %q has no transactions: set Space.Transactions", k.kind)
}

func (k *Keys) checkTransactions(ctx context.Context) error {
	switch err := k.ready(ctx); {
	case err != nil:
		return err
	case k.coordinator == nil:
		return k.errNoTransactions()
	case k.cluster.host.Level() == level.First:
		return fmt.Errorf("a transaction across shards needs level 2: %w", shard.ErrNeedsUpgrade)
	}
	return nil
}

// writeInTurn is for a command that has met a lock. As a transaction, it gets a place in the queue.
func (k *Keys) writeInTurn(ctx context.Context, key string, command []byte) ([]byte, error) {
	outcome, err := k.Transact(ctx, multishard.Transaction{Parts: []multishard.Part{{Key: key, Command: command}}})
	if err != nil {
		return nil, err
	}
	return outcome.Results[0], nil
}

// readInTurn runs a read, and if that meets a lock, again while its keys are held.
func (k *Keys) readInTurn(ctx context.Context, id shard.ID, keys multishard.Lock, read func(context.Context) error) error {
	if err := read(ctx); !errors.Is(err, multishard.ErrLocked) || k.coordinator == nil {
		return err
	}
	return k.Hold(ctx, []multishard.Lock{keys}, func(ctx context.Context) error {
		if err := read(ctx); !errors.Is(err, multishard.ErrLocked) {
			return err
		}
		return k.WhileLocked(ctx, id, func() error { return read(ctx) })
	})
}

// WriteAtomic has the owner of each key apply its command, so that all take effect at one instant
// or none does: see [Keys.Transact]. If any command is rejected, none has any effect, and the error
// is the rejection. Of several, it may be any.
func (t TypedKeys[C, R, Q, A]) WriteAtomic(ctx context.Context, commands map[string]C) (map[string]R, error) {
	var txn multishard.Transaction
	for _, key := range slices.Sorted(maps.Keys(commands)) {
		command, err := t.kind.EncodeCommand(commands[key])
		if err != nil {
			return nil, err
		}
		txn.Parts = append(txn.Parts, multishard.Part{Key: key, Command: command})
	}
	outcome, err := t.keys.Transact(ctx, txn)
	if err != nil {
		return nil, err
	}
	results := make(map[string]R, len(commands))
	for i, data := range outcome.Results {
		if outcome.Refused && data == nil {
			continue
		}
		if results[txn.Parts[i].Key], err = t.kind.DecodeResult(data); err != nil {
			return nil, err
		}
	}
	return results, nil
}

// ReadAtomic has the owner of each key answer its query, all as of one instant: see [Keys.Hold].
// That covers only the data that belongs to each query's key.
func (t TypedKeys[C, R, Q, A]) ReadAtomic(ctx context.Context, queries map[string]Q) (map[string]A, error) {
	var locks []multishard.Lock
	for key := range queries {
		locks = append(locks, multishard.Lock{Key: key})
	}
	var mu sync.Mutex
	answers := make(map[string]A, len(queries))
	err := t.keys.Hold(ctx, locks, func(ctx context.Context) error {
		g, ctx := errgroup.WithContext(ctx)
		g.SetLimit(peers.FanOut)
		for key, query := range queries {
			g.Go(func() error {
				return t.keys.Do(ctx, key, func(ctx context.Context, s host.Shard, _ router.Target) error {
					answer, err := host.Bind(t.kind, s).Read(ctx, query)
					mu.Lock()
					defer mu.Unlock()
					answers[key] = answer
					return err
				})
			})
		}
		return g.Wait()
	})
	if err != nil {
		return nil, err
	}
	return answers, nil
}

// ReadAllAtomic is [TypedKeys.ReadAll] with answers that are all of one instant. Writes to those
// keys wait until it has returned.
func (t TypedKeys[C, R, Q, A]) ReadAllAtomic(ctx context.Context, start, end string, query func(from, to string) Q) (answers []A, err error) {
	err = t.keys.Hold(ctx, []multishard.Lock{{Key: start, End: end, Range: true}}, func(ctx context.Context) (err error) {
		answers, err = gather(ctx, t.keys, start, end, func(ctx context.Context, s host.Shard, to router.Target) (A, error) {
			return host.Bind(t.kind, s).Read(ctx, query(to.From, to.To))
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	return answers, nil
}
