package sim

import (
	"cmp"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// The checks in this file judge the disks. They fail at the write that puts data at
// risk, whether or not a host is lost afterwards.

func (w *world) checkRecoverable() {
	for _, g := range w.groups {
		g.checkRecoverable()
	}
}

// checkRecoverable requires a majority of the voters to have the last committed
// entry on disk, and with it all the others, so that any majority includes one
// that does. The disk of a lost host counts, since that host is in no such majority.
func (g *group) checkRecoverable() {
	if !g.live() || g.lastCommitted().Position == raft.Origin {
		return
	}
	e, voters, holders := g.lastCommitted(), 0, make([]shard.HostID, 0, maxHosts)
	for _, m := range e.config.Members {
		if deciding(e.config)(m) != raft.Voter {
			continue
		}
		if voters++; g.canRecover(m.Addr, e) {
			holders = append(holders, m.Host)
		}
	}
	switch {
	case 2*len(holders) > voters:
	case e == g.split && g.risk.unnamed:
		g.world.err = cmp.Or(g.world.err, errFirstLevelLimit)
	case !g.world.options.SkipDiskChecks:
		g.world.failf("shard %d: recoverability: %v is committed under %s, and only the disks of hosts %d have it",
			g.spec.ID, e.Position, describe(e.config), slices.Clone(holders))
	}
}

// canRecover reports whether a replica would have a committed entry after a power cut.
func (g *group) canRecover(a raft.Addr, e *entry) bool {
	h := g.world.host(a.Host)
	if g.onDisk(h, a.Replica, e) {
		return true
	}
	// Until a child has committed anything, a parent that is yet to carry out the split will do.
	return e == g.split && g.kin.onDisk(h, a.Replica, e) && h.disk.shards[g.kin.spec.ID-1].Snapshot.Meta.Index < e.Index
}

// onDisk reports whether a replica's stored log reaches an entry, from a base that can be loaded.
func (g *group) onDisk(h *host, id raft.ReplicaID, e *entry) bool {
	s := &h.disk.shards[g.spec.ID-1]
	base := s.Snapshot.Meta.Index
	switch saved := s.Snapshot.Image; {
	case s.Kind != codec.RecordCheckpoint || s.Replica != id || base+uint64(len(s.Entries)) < e.Index:
		return false
	case base < e.Index && s.Entries[e.Index-base-1].Term != e.Term:
		return false
	default:
		return base == raft.Origin.Index || h.stores[g.spec.ID-1].synced.index >= base || saved.Exists() && !h.disk.deleted[saved.File]
	}
}

// checkRemoval checks a stored record which says that a host's replicas, up to an ID,
// are gone. Only a committed configuration or the removal of the whole shard excuses it.
func (g *group) checkRemoval(h *host, upTo raft.ReplicaID) {
	if g.removed || g.world.options.SkipDiskChecks {
		return
	}
	c := g.lastCommitted().config
	if m, belongs := c.On(h.id); upTo >= c.Next || belongs && m.Replica <= upTo {
		g.failf(h, "removal: replica %d is deleted, and no committed configuration has dropped it: the last is %s", upTo, describe(c))
	}
}

// checkDestruction runs when a state machine's data is destroyed. That must not be
// the data of a member: of one that has a log, or of one that a split has left it to.
func (g *group) checkDestruction(h *host) {
	if g.removed || g.world.options.SkipDiskChecks {
		return
	}
	c, s := g.lastCommitted().config, &h.disk.shards[g.spec.ID-1]
	m, belongs := c.On(h.id)
	started := s.Kind == codec.RecordCheckpoint && s.Replica == m.Replica && s.Snapshot.Meta.Index != 0
	if belongs && (started || g.isChild && m.Replica < g.split.config.Next) {
		g.failf(h, "removal: the data of replica %d is destroyed, and it is a member of %s", m.Replica, describe(c))
	}
}
