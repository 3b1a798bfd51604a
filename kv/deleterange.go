package kv

import (
	"context"

	"github.com/rafthost/raft-host/internal/client/bulk"
	"github.com/rafthost/raft-host/kv/ops"
)

// DeleteRange deletes the keys of a range in order, each by itself, and returns how
// many. A key that exists throughout is deleted, and one that is written meanwhile may
// be. The zero Range is every key. After an error it is safe to call again, and the
// error is a [shard.ErrOutcomeUnknown] if any key may have been deleted.
func (s *Store) DeleteRange(ctx context.Context, keys ops.Range) (deleted int64, err error) {
	return bulk.DeleteRange(ctx, s, keys)
}
