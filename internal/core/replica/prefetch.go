package replica

import "github.com/rafthost/raft-host/internal/base/prefetch"

// PrefetchParts asks for the memory outside the Replica itself that a message, a write or
// a Flush will use. The Replica should be in the cache already.
func (r *Replica) PrefetchParts() {
	r.node.PrefetchParts()
	r.retention.index.extents.Prefetch()
	if r.leadTerm != 0 {
		prefetch.At(r.writes.gathered, 0)
		r.writes.callers.Prefetch()
		r.writes.proposed.Prefetch()
	}
	if r.machine != nil {
		prefetch.Value(&r.machine.machineQueue)
	}
}

// PrefetchDetails comes after PrefetchParts, and asks for what those parts point to.
func (r *Replica) PrefetchDetails() {
	r.node.PrefetchDetails()
	if m := r.machine; m != nil && r.queued < r.Log().Last() {
		prefetch.At(m.lastFilled.list, 0)
		prefetch.At(m.lastFilled.callers, 0)
	}
}

func (m *Machine) prefetchTurn() {
	m.table.PrefetchParts()
	prefetch.Slice(m.current.callers)
	if m.nextStep < len(m.current.list) {
		prefetch.Slice(m.current.list[m.nextStep].entry.Data)
	}
	m.table.PrefetchDetails()
}
