package lifecycle

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
)

// Finish completes the creations and deletions that their callers have left, until ctx ends.
// It looks only at the records that are under way, so at rest it costs nothing.
func (m *Manager) Finish(ctx context.Context) {
	// A removal can wait long for a host, and must not hold up the other work.
	var wg sync.WaitGroup
	wg.Go(func() { m.finishAll(ctx, directory.Creating, m.finishCreating) })
	wg.Go(func() { m.finishAll(ctx, directory.Deleting, m.finishRemoving) })
	wg.Go(func() { m.finishAll(ctx, directory.Abandoned, m.finishRemoving) })
	wg.Wait()
}

// finishAll hands on the records that have been in a state for two looks.
func (m *Manager) finishAll(ctx context.Context, state directorypb.State, finish func(context.Context, []*record) error) {
	for seen := map[uint64]bool{}; peers.Sleep(ctx, m.Host, patienceTicks*m.Tick); {
		var due []*record
		now := map[uint64]bool{}
		for _, r := range m.directory.Names.Unsettled() {
			if now[r.Id] = r.State == state; now[r.Id] && seen[r.Id] {
				due = append(due, r)
			}
		}
		if seen = now; len(due) == 0 {
			continue
		}
		before := m.directory.Changes()
		if err := finish(ctx, due); err != nil {
			m.Log.Debug("The creation or removal of some shards is left to another round", "error", err)
		}
		if m.directory.FetchLatest(ctx) == nil && m.directory.Changes() != before {
			m.directory.Announce(ctx)
		}
	}
}

func (m *Manager) finishCreating(ctx context.Context, due []*record) error {
	var errs []error
	for len(due) > 0 {
		first, n := due[0], 1
		for n < len(due) && due[n].Kind == first.Kind && due[n].Maker == first.Maker && (due[n].Name == "") == (first.Name == "") &&
			(first.Name == "" || n < directory.MaxBatch) {
			n++
		}
		batch := slices.Clone(due[:n])
		if due = due[n:]; first.Maker == 0 {
			errs = append(errs, m.make(ctx, batch))
			continue
		}
		if first.Name != "" {
			batch = slices.DeleteFunc(batch, func(r *record) bool { return !m.makerHasGone(ctx, r) })
		} else if !m.makerHasGone(ctx, first) {
			batch = nil
		}
		if len(batch) > 0 {
			errs = append(errs, m.abandon(ctx, batch))
		}
	}
	return errors.Join(errs...)
}

func (m *Manager) finishRemoving(ctx context.Context, due []*record) (last error) {
	for batch := range slices.Chunk(due, directory.MaxBatch) {
		together, cancel := context.WithTimeout(ctx, peers.CallTimeout)
		err := m.remove(together, batch)
		if cancel(); err == nil {
			continue
		}
		// One shard that waits for a host must not keep the others' names from being used.
		if last = err; len(batch) > 1 && batch[0].State == directory.Deleting {
			peers.Each(ctx, batch, func(ctx context.Context, r *record) { _ = m.remove(ctx, []*record{r}) }) // last stands for these
		}
	}
	return last
}
