package engine

import "github.com/rafthost/raft-host/shard"

// LimitWakes sets how many replicas each worker wakes in a tick. Zero restores the usual rate.
func (e *Engine) LimitWakes(perTick int) {
	for _, w := range e.workers {
		w.waker.limit, w.waker.allowance = perTick, perTick
	}
}

// IsUnloaded reports whether the host has a shard's replica, and it is unloaded.
func (e *Engine) IsUnloaded(id shard.ID) bool {
	return e.workerFor(id).replicas.unloaded.find(id) != nil
}
