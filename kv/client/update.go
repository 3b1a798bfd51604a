package client

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

const (
	// maxUpdatePause bounds the pause between two attempts of an update that can get no turn.
	maxUpdatePause = 100 * time.Millisecond
	// giveUpTimeout bounds the request that gives up a turn, which the shards would soon do by themselves.
	giveUpTimeout = time.Second
)

// Update reads some keys at one instant, passes them to change, and runs the operations that change
// returns, on any keys, provided that none of those it read has changed meanwhile. If one has, it
// begins again, until the context ends. So change may be called several times, and must have no
// effects of its own.
//
// After its first conflict it reads [ops.InTurn], so that rivals go oldest first and none starves.
// Other writers of those keys then wait for change, which should be quick.
//
// The entries are in the order of the keys, and that of an absent key has version zero. An error
// from change ends the update, and is returned as it is. With no operations nothing is written.
func (c *Client) Update(ctx context.Context, keys [][]byte, change func([]ops.Entry) ([]ops.Op, error)) (ops.Outcome, error) {
	var read ops.Txn
	for _, key := range keys {
		read.Ops = append(read.Ops, ops.Op{Kind: ops.Get, Key: key})
	}
	defer func() { c.giveUpTurn(ctx, keys, read.Turn) }()
	for conflicts := 0; ; conflicts++ {
		began := time.Now()
		found, err := c.Do(ctx, read)
		if read.Consistency == ops.InTurn && (errors.Is(err, shard.ErrNeedsUpgrade) || errors.Is(err, ops.ErrInvalid) || errors.Is(err, ops.ErrTxnTooLarge)) {
			read.Consistency, read.Turn = ops.Linearizable, 0 // the cluster is old, or the keys are too many
			continue
		} else if err != nil {
			return ops.Outcome{}, err
		}
		read.Turn = found.Turn
		entries, write := make([]ops.Entry, len(keys)), ops.Txn{Guards: make([]ops.Guard, len(keys)), Turn: found.Turn}
		for i, r := range found.Results {
			entries[i], write.Guards[i] = ops.Entry{Key: keys[i], Value: r.Value, Version: r.Version, Expires: r.Expires}, ops.Guard{Key: keys[i], N: r.Version}
		}
		if write.Ops, err = change(entries); err != nil || len(write.Ops) == 0 {
			return ops.Outcome{}, err
		}
		outcome, err := c.Do(ctx, write)
		if err == nil {
			read.Turn = 0
		}
		switch {
		case !errors.Is(err, ops.ErrGuard):
			return outcome, err
		case conflicts == 0 || read.Turn != 0:
			read.Consistency = ops.InTurn
		// The pause follows the time of an attempt, which grows with the number of rivals. It does not
		// grow with this caller's own failures, or those that fail would get ever fewer tries.
		case !backoff.Sleep(ctx, backoff.Jitter(min(2*time.Since(began)+time.Millisecond, maxUpdatePause))):
			return ops.Outcome{}, fmt.Errorf("%w: the keys were changed by others during each attempt", ctx.Err())
		}
	}
}

// giveUpTurn does not make its caller wait.
func (c *Client) giveUpTurn(ctx context.Context, keys [][]byte, turn uint64) {
	if turn == 0 {
		return
	}
	txn := ops.Txn{Turn: turn}
	for _, key := range keys {
		txn.Ops = append(txn.Ops, ops.Op{Kind: ops.Stat, Key: bytes.Clone(key)})
	}
	go func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), giveUpTimeout)
		defer cancel()
		_, _ = c.Do(ctx, txn)
	}()
}
