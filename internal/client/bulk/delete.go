// Package bulk has the work on many keys that the store and its remote client do alike.
package bulk

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// deleteParallel is enough deletions in flight for them to share syncs.
const deleteParallel = 512

// A Store is the store or its client.
type Store interface {
	Scan(ctx context.Context, scan ops.Scan) (ops.Page, error)
	Delete(ctx context.Context, key []byte) (found bool, err error)
}

// DeleteRange lists a range page by page, and deletes each key with an ordinary write,
// which takes effect once. Sending the range itself again after a timeout could delete
// keys that were written after the call had returned.
func DeleteRange(ctx context.Context, s Store, keys ops.Range) (deleted int64, err error) {
	scan := keys.Scan()
	scan.Limit, scan.Bare = ops.MaxPageEntries, true
	var found atomic.Int64
	for more, begun := true, false; more; {
		page, err := s.Scan(ctx, scan)
		if err == nil {
			begun = begun || len(page.Entries) > 0
			err = deleteAll(ctx, s, page.Entries, &found)
		}
		if err != nil {
			if begun && !errors.Is(err, shard.ErrOutcomeUnknown) {
				err = fmt.Errorf("%w: some keys may have been deleted: %w", shard.ErrOutcomeUnknown, err)
			}
			return found.Load(), err
		}
		more = scan.Advance(page)
	}
	return found.Load(), nil
}

func deleteAll(ctx context.Context, s Store, entries []ops.Entry, deleted *atomic.Int64) error {
	g, ctx := errgroup.WithContext(ctx)
	lanes := min(deleteParallel, len(entries))
	for lane := range lanes {
		g.Go(func() error {
			for i := lane; i < len(entries); i += lanes {
				if found, err := s.Delete(ctx, entries[i].Key); err != nil {
					return err
				} else if found {
					deleted.Add(1)
				}
			}
			return nil
		})
	}
	return g.Wait()
}
