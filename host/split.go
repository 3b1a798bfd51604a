package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/shard"
)

// Split makes a new shard of part of this one, whose state machine must be a
// [shard.Splitter]. The child has the same kind, members and memory of results.
// Its ID was never used before, and params says which part it takes. From level 2 a
// majority of the hosts first reserve the ID for this shard's child, as in [Host.Create],
// and one that is taken is a [shard.ErrIDTaken].
//
// Split returns once the child is stored on a majority of its voters, and is safe to
// repeat. While the members are changing, the error is [shard.ErrChangeUnderWay].
// If the state machine refuses, it is a [shard.ErrRejected].
func (s Shard) Split(ctx context.Context, child shard.ID, params []byte) error {
	switch {
	case child == 0:
		return errors.New("a shard's ID cannot be zero")
	case child == s.id:
		return errors.New("a shard cannot be its own child")
	case len(params) > engine.MaxParamsBytes:
		return fmt.Errorf("parameters of %d bytes are %w: the limit is %d", len(params), shard.ErrTooLarge, engine.MaxParamsBytes)
	}
	if err := s.host.ids.registerChild(ctx, s.id, child, params); err != nil {
		return s.host.withNames(err)
	}
	_, err := s.do(ctx, codec.OpSplit, codec.EncodeSplit(child, params), nil)
	if err == nil {
		err = s.host.Shard(child).awaitFirstCommit(ctx)
	}
	return s.host.withNames(err)
}

// awaitFirstCommit waits until a split's child has committed an entry of its own.
// Before that it may depend on its parent's log, which a Remove would delete.
func (s Shard) awaitFirstCommit(ctx context.Context) error {
	var last uint64
	err := s.host.poll(ctx, func() (bool, error) {
		status, err := s.Status(ctx)
		last = cmp.Or(last, status.Last) // a leader's log ends in an entry of its own term
		return status.Commit >= last, err
	})
	if err == nil || errors.Is(err, shard.ErrNotFound) && ctx.Err() == nil { // it was removed since
		return nil
	}
	return fmt.Errorf("%w: the split has committed, but its child is not yet on a majority: %w", shard.ErrOutcomeUnknown, err)
}
