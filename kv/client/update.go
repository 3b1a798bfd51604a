package client

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/kv/ops"
)

// maxUpdatePause bounds the pause between two attempts of an update.
const maxUpdatePause = 100 * time.Millisecond

// Update reads some keys at one instant, passes them to change, and runs the operations that change
// returns, on any keys, provided that none of those it read has changed meanwhile. If one has, it
// begins again, until the context ends. So change may be called several times, and must have no
// effects of its own.
//
// The entries are in the order of the keys, and that of an absent key has version zero. An error
// from change ends the update, and is returned as it is. With no operations nothing is written.
func (c *Client) Update(ctx context.Context, keys [][]byte, change func([]ops.Entry) ([]ops.Op, error)) (ops.Outcome, error) {
	var read ops.Txn
	for _, key := range keys {
		read.Ops = append(read.Ops, ops.Op{Kind: ops.Get, Key: key})
	}
	for conflicts := 1; ; conflicts++ {
		began := time.Now()
		found, err := c.Do(ctx, read)
		if err != nil {
			return ops.Outcome{}, err
		}
		entries, write := make([]ops.Entry, len(keys)), ops.Txn{Guards: make([]ops.Guard, len(keys))}
		for i, r := range found.Results {
			entries[i], write.Guards[i] = ops.Entry{Key: keys[i], Value: r.Value, Version: r.Version, Expires: r.Expires}, ops.Guard{Key: keys[i], N: r.Version}
		}
		if write.Ops, err = change(entries); err != nil || len(write.Ops) == 0 {
			return ops.Outcome{}, err
		}
		if outcome, err := c.Do(ctx, write); !errors.Is(err, ops.ErrGuard) {
			return outcome, err
		}
		// The pause follows the time of an attempt, which grows with the number of rivals. It does not
		// grow with this caller's own failures, or those that fail would get ever fewer tries.
		if !backoff.Sleep(ctx, backoff.Jitter(min(2*time.Since(began)+time.Millisecond, maxUpdatePause))) {
			return ops.Outcome{}, fmt.Errorf("%w: the keys were changed by others during each of %d attempts", ctx.Err(), conflicts)
		}
	}
}
