package host

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/shard"
)

// probesAtOnce is how many shards a host is asked about together.
const probesAtOnce = 4096

// planByProbing is for level 1, which has no registry. It founds a shard only if this host
// can see that the spec is the right one, or no live host has a replica.
func (h *Host) planByProbing(ctx context.Context, specs []codec.NewShard, held map[shard.ID]engine.Holding) (*founding, error) {
	f := newFounding(h)
	var doubtful []codec.NewShard
	for _, s := range specs {
		switch holding, ok := held[s.ID]; {
		case ok && !holding.Started && holding.Spec.Voters != nil:
			s.Voters = holding.Spec.Voters // the same hosts, in the order that the other founders have
			f.found(s)
		case !ok:
			doubtful = append(doubtful, s)
		}
	}
	holders, err := h.findHolders(ctx, idsOf(doubtful))
	if err != nil {
		return nil, err
	}
	var existing []codec.NewShard
	for _, s := range doubtful {
		if len(holders[s.ID]) == 0 {
			f.found(s)
			continue
		}
		existing = append(existing, s)
		// Only a replica can compare the parameters.
		for _, at := range holders[s.ID] {
			f.sent[at] = append(f.sent[at], s)
		}
	}
	return f, h.awaitLeaders(ctx, existing)
}

// findHolders returns the live hosts that have a replica of each shard.
func (h *Host) findHolders(ctx context.Context, ids []shard.ID) (map[shard.ID][]shard.HostID, error) {
	if len(ids) == 0 {
		return nil, nil
	}
	var mu sync.Mutex
	holders := make(map[shard.ID][]shard.HostID)
	probe := func(ctx context.Context, at shard.HostID) error {
		for chunk := range slices.Chunk(ids, probesAtOnce) {
			held, err := h.probe(ctx, at, chunk)
			if err != nil {
				return err
			}
			mu.Lock()
			for _, id := range held {
				holders[id] = append(holders[id], at)
			}
			mu.Unlock()
		}
		return nil
	}
	_, err := h.onHosts(ctx, h.belonging, probe, h.heardEnough(h.belonging()))
	return holders, err
}

// probe returns the shards of which a host has a replica. It asks for a checksum that none
// has, since any replica of level 1 refuses that at once, and otherwise than a host without one.
func (h *Host) probe(ctx context.Context, at shard.HostID, ids []shard.ID) (held []shard.ID, err error) {
	if err := h.poll(ctx, func() (bool, error) { return h.engine.Live(at), nil }); err != nil {
		return nil, err
	}
	detail, pending := &engine.Detail{At: at}, make([]*Pending, len(ids))
	for i, id := range ids {
		pending[i] = h.Shard(id).submit(ctx, codec.OpChecksumAt, nil, detail)
	}
	for i, p := range pending {
		if _, err = p.Wait(); refusedForRoom(err) {
			_, err = h.Shard(ids[i]).do(ctx, codec.OpChecksumAt, nil, detail)
		}
		_, refused := errors.AsType[*codec.RemoteError](err)
		switch {
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case refused && errors.Is(err, shard.ErrNotFound):
			return nil, engine.Holding{Removed: true}.Check(codec.NewShard{ID: ids[i]})
		case refused:
			held = append(held, ids[i])
		case !errors.Is(err, shard.ErrNotFound):
			return nil, err
		}
	}
	return held, nil
}
