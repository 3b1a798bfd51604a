package engine

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// maxFinalStates bounds the removed shards whose final states a host remembers.
// Forgetting one only makes a repeated removal wait for more hosts.
const maxFinalStates = 1 << 17

// removals are the shards that were removed as a whole.
type removals struct {
	// destroying counts those whose replicas here were running, and still have their data.
	destroying atomic.Int64

	mu sync.Mutex
	// ids only grows, so a position in it says how much a peer has been told.
	ids    []shard.ID
	states map[shard.ID]raft.FinalState
}

// add notes a shard once. Its state is nil if the removal was before this start.
func (r *removals) add(id shard.ID, state *raft.FinalState) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ids = append(r.ids, id); state == nil {
		return
	}
	if r.states == nil || len(r.states) >= maxFinalStates {
		r.states = make(map[shard.ID]raft.FinalState)
	}
	r.states[id] = *state
}

// noteRemoval must come in the same turn as the shard's final tombstone, so that the
// replica acknowledges nothing that its final state lacks.
func (rs *replicaTable) noteRemoval(id shard.ID) {
	var state raft.FinalState
	switch m, t := rs.peek(id), rs.tombstones[id]; {
	case m != nil:
		state = m.FinalState()
	case t.final():
		return
	case t != nil:
		state.Deleted = t.highest
	}
	rs.w.engine.removals.add(id, &state)
}

// Remove deletes shards from this host for good, and calls done as Create does.
func (e *Engine) Remove(ids []shard.ID, done func(error)) {
	e.onEachWorker(done, func(w *worker) error {
		for _, id := range ids {
			if e.workerFor(id) == w {
				w.replicas.removeShard(id)
			}
		}
		return nil
	})
}

// FinalStates returns what this host held of shards when it removed them, as far as it
// remembers. The states bind the host only once Remove has called done.
func (e *Engine) FinalStates(ids []shard.ID) map[shard.ID]raft.FinalState {
	r, states := &e.removals, make(map[shard.ID]raft.FinalState)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, id := range ids {
		if s, ok := r.states[id]; ok {
			states[id] = s
		}
	}
	return states
}

// Removed lists the shards that were removed as a whole. Until the next start the list
// only grows at its end. The caller must not change it.
func (e *Engine) Removed() []shard.ID {
	e.removals.mu.Lock()
	defer e.removals.mu.Unlock()
	return slices.Clip(e.removals.ids)
}

// DestroyingRemoved reports whether the data of a shard that was just removed is still being deleted.
func (e *Engine) DestroyingRemoved() bool { return e.removals.destroying.Load() > 0 }
