package engine

import "slices"

// busySkips is how many ticks a busy replica skips after each one, on a crowded worker.
//
// With thousands of busy shards, each has an entry only every few ticks, and its heartbeats
// would cost more than its writes. Skipping ticks slows all its timers alike. The death of
// a host is still noticed as soon, by the heartbeat between hosts. A leader may send nothing
// for two of its ticks, and that must stay below the seven after which a follower on
// another host, which may skip none, asks after it.
const busySkips = 2

// recentReadTicks is about how long a read keeps a shard awake.
const recentReadTicks = 5

// A ticker ticks a worker's replicas that are awake.
type ticker struct {
	w     *worker
	awake []awakeReplica
	// unsettled is how many of those, at the last tick, had no leader, or neither new entries nor recent reads.
	unsettled int
}

type awakeReplica struct {
	*managedReplica
	// skips is kept here so that a skipped tick does not touch the replica's memory.
	skips uint8
}

func (t *ticker) add(m *managedReplica) {
	if !m.ticking {
		m.ticking = true
		t.awake = append(t.awake, awakeReplica{managedReplica: m})
	}
}

func (t *ticker) tick() {
	crowded, kept, before := t.w.crowded(), 0, len(t.awake)
	t.unsettled = 0
	for i := 0; i < before; i += prefetchGroup {
		group := groupAt(t.awake[:before], i)
		if crowded {
			t.prefetch(group)
		}
		for _, a := range group {
			if a.skips > 0 {
				a.skips--
			} else if a.ticking = a.Running() && !a.Asleep(); !a.ticking {
				t.w.unloader.noteUse(a.managedReplica)
				continue
			} else if busy := t.tickReplica(a.managedReplica); busy && crowded {
				a.skips = busySkips
			}
			t.awake[kept] = a
			kept++
		}
		if crowded {
			t.w.flush() // which may add to awake
		}
	}
	t.awake = slices.Delete(t.awake, kept, before)
}

// tickReplica reports whether the replica has a leader, and new entries since its last tick.
func (t *ticker) tickReplica(m *managedReplica) (busy bool) {
	if m.Tick() {
		t.w.balancer.consider(m)
		t.w.noteOutpaced(m)
		t.w.touch(m)
	}
	before := m.tickedAt
	m.tickedAt = m.Log().Last()
	read := m.readAt != 0 && uint32(t.w.ticks)-m.readAt <= recentReadTicks
	if m.Leader() == 0 || m.tickedAt == before && !read {
		t.unsettled++
	}
	return m.tickedAt != before && m.Leader() != 0
}

func (t *ticker) prefetch(group []awakeReplica) {
	due := make([]*managedReplica, 0, prefetchGroup)
	for _, a := range group {
		if a.skips == 0 {
			due = append(due, a.managedReplica)
		}
	}
	prefetchReplicas(due)
}
