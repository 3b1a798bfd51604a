package host

import (
	"context"
	"fmt"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

// WaitApplied waits until this host's replica has applied an index, such as the
// [Pending.Index] of a write through any host. A [shard.Durable] has then also committed
// it. It needs no quorum if the replica already knows that the entry is committed.
//
// The error is a [shard.ErrNotFound] if this host has no replica or loses it, and a
// [shard.ErrReplicaFailed] if the replica has failed.
func (s Shard) WaitApplied(ctx context.Context, index uint64) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	wait := &replica.AppliedWait{Index: index}
	err := s.host.await(ctx, func(done func(error)) {
		wait.Done = done
		s.host.engine.VisitShard(s.id, func(r *replica.Replica, _ bool) {
			if r == nil {
				done(fmt.Errorf("%w: this host has no replica", shard.ErrNotFound))
			} else if behind := r.AwaitApplied(wait); behind && !r.Raft().Leading {
				// The leader then sends its commit index at once, and not with its next heartbeat.
				s.submit(ctx, codec.OpReadIndex, nil, nil)
			}
		})
	})
	if err == nil {
		return nil
	}
	s.host.engine.VisitShard(s.id, func(r *replica.Replica, _ bool) {
		if r != nil {
			r.CancelWait(wait)
		}
	})
	return fmt.Errorf("waiting for index %d of shard %d: %w", index, s.id, err)
}
