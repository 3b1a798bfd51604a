package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/net/mesh"
	"github.com/rafthost/raft-host/shard"
)

const (
	// copiesLevel is the level from which shards can be exported and imported.
	copiesLevel = 2
	// copiesAtOnce bounds a host's exports, and also its imports. It is far below the bound
	// on calls to a peer, which must leave room for the calls that carry the parts.
	copiesAtOnce = 16
	// partBytes is how much of a snapshot goes in one call.
	partBytes = 1 << 20
	// defaultCopyRate is the default of [Config.SnapshotBytesPerSecond].
	defaultCopyRate = 48 << 20
)

// copies holds a host's exports and imports in progress. Each is one long call to the host
// with the replica, which moves the data by short calls back. So nothing outlives its
// caller, and a slow caller takes none of the turns of the protocol's own snapshots.
type copies struct {
	host             *Host
	exports, imports *semaphore.Weighted
	limiter          *rate.Limiter

	mu sync.Mutex
	// sinks are the exports by token, and images the imports by the name of their file.
	sinks  map[uint64]*io.PipeWriter
	images map[string]codec.Image
}

func newCopies(h *Host) *copies {
	limit := rate.Limit(cmp.Or(h.config.SnapshotBytesPerSecond, defaultCopyRate))
	if limit < 0 {
		limit = rate.Inf
	}
	c := &copies{
		host: h, exports: semaphore.NewWeighted(copiesAtOnce), imports: semaphore.NewWeighted(copiesAtOnce),
		limiter: rate.NewLimiter(limit, partBytes), sinks: map[uint64]*io.PipeWriter{}, images: map[string]codec.Image{},
	}
	h.mesh.Handle(exportCall, c.serveExport)
	h.mesh.Handle(exportPartCall, c.servePart)
	h.mesh.Handle(importCall, c.serveImport)
	h.mesh.Handle(imageCall, c.serveImage)
	return c
}

// begin waits for a turn, which the caller must release.
func (c *copies) begin(ctx context.Context, turns *semaphore.Weighted, doing string) error {
	if err := c.host.Ready(ctx); err != nil {
		return err
	}
	if c.host.Level() < copiesLevel {
		return fmt.Errorf("%s a shard needs level %d: %w", doing, copiesLevel, shard.ErrNeedsUpgrade)
	}
	return turns.Acquire(ctx, 1)
}

// pace waits until a part may go to a host.
func (c *copies) pace(ctx context.Context, to shard.HostID, bytes int) error {
	if to == c.host.ID() {
		return nil
	}
	return c.limiter.WaitN(ctx, bytes)
}

// callWhileLive is for a call that may rightly take any time. It gives up if the peer
// stays silent, since the connection to a frozen host may never break.
func (h *Host) callWhileLive(ctx context.Context, to shard.HostID, name string, request []byte) ([]byte, error) {
	var wg sync.WaitGroup
	defer wg.Wait()
	call, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	wg.Go(func() {
		heard := time.Now()
		cancel(h.poll(call, func() (bool, error) {
			if h.engine.Live(to) {
				heard = time.Now()
			} else if time.Since(heard) > callTimeouts*h.config.ElectionTimeout {
				return true, fmt.Errorf("%w: host %s has fallen silent", mesh.ErrUnreachable, h.mesh.Name(to))
			}
			return false, nil
		}))
	})
	reply, err := h.mesh.Call(call, to, name, request)
	if errors.Is(err, context.Canceled) && ctx.Err() == nil {
		err = context.Cause(call)
	}
	return reply, err
}
