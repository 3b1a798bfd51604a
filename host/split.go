package host

import (
	"context"
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/shard"
)

// Split makes a new shard of part of this one, whose state machine must be a
// [shard.Splitter]. The child has the same kind, members and memory of results.
// Its ID was never used before, and params says which part it takes.
//
// Split returns once the child is stored on the leader's host, and is safe to
// repeat. While the members are changing, the error is [shard.ErrChangeUnderWay].
// If the state machine refuses, it is a [shard.ErrRejected].
func (s Shard) Split(ctx context.Context, child shard.ID, params []byte) error {
	switch {
	case child == 0:
		return errors.New("a shard's ID cannot be zero")
	case len(params) > engine.MaxParamsBytes:
		return fmt.Errorf("parameters of %d bytes are %w: the limit is %d", len(params), shard.ErrTooLarge, engine.MaxParamsBytes)
	}
	_, err := s.do(ctx, codec.OpSplit, codec.EncodeSplit(child, params), nil)
	return s.host.withNames(err)
}
