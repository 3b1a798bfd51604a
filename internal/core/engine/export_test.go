package engine

import "github.com/rafthost/raft-host/shard"

// SetTicksPerWake changes Config.TicksPerWake, and takes away what is left of this tick's allowance.
func (e *Engine) SetTicksPerWake(ticks int) {
	e.config.TicksPerWake = ticks
	for _, w := range e.workers {
		w.waker.allowance = 0
	}
}

// IsUnloaded reports whether the host has a shard's replica, and it is unloaded.
func (e *Engine) IsUnloaded(id shard.ID) bool {
	return e.workerFor(id).replicas.unloaded.find(id) != nil
}

// SetLinksLong says how far away every peer is, until its next heartbeat.
func (e *Engine) SetLinksLong(long bool) {
	for _, p := range *e.peers.Load() {
		p.distance.long.Store(long)
	}
}

const MaxDuplicates = maxDuplicates
