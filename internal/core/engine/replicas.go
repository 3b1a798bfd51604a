package engine

import (
	"maps"
	"math"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

// everyReplica is the highest ID in the tombstone of a shard that was removed as a whole.
const everyReplica raft.ReplicaID = math.MaxUint64

// MaxParamsBytes bounds a shard's parameters, which every checkpoint repeats.
const MaxParamsBytes = 64 << 10

// A replicaTable holds a worker's replicas, and the tombstones of those that were removed.
type replicaTable struct {
	w *worker
	// loaded has the replicas that are not unloaded, and all has the same in an order that
	// does not depend on a map's.
	loaded     map[shard.ID]*managedReplica
	all        []*managedReplica
	unloaded   unloadedTable
	tombstones map[shard.ID]*tombstone
}

// A tombstone keeps removed replicas from coming back to life with a clean slate,
// and so from voting twice. A later replica's own ID takes over from it.
type tombstone struct {
	// highest is the highest replica ID that is gone. It never falls.
	highest           raft.ReplicaID
	checkpointSegment uint64
	// undestroyed is set until the last replica's data is destroyed. No new replica
	// may begin before then.
	undestroyed *codec.ShardSpec
	leftover    *replica.Replica
}

func (t *tombstone) final() bool { return t != nil && t.highest == everyReplica }

// get returns a shard's replica, which it loads if need be, or nil.
func (rs *replicaTable) get(id shard.ID) *managedReplica {
	if m := rs.loaded[id]; m != nil || rs.unloaded.find(id) == nil {
		return m
	}
	return rs.w.unloader.load(id)
}

// peek returns a shard's replica only to be read, or nil. It loads nothing.
func (rs *replicaTable) peek(id shard.ID) *replica.Replica {
	if m := rs.loaded[id]; m != nil {
		return m.Replica
	}
	if u := rs.unloaded.find(id); u != nil {
		return rs.w.unloader.copyOf(u)
	}
	return nil
}

func (rs *replicaTable) has(id shard.ID) bool {
	return rs.loaded[id] != nil || rs.unloaded.find(id) != nil
}

// ids lists the shards that have a replica.
func (rs *replicaTable) ids() []shard.ID {
	ids := make([]shard.ID, 0, len(rs.all)+len(rs.unloaded.places))
	for _, m := range rs.all {
		ids = append(ids, m.id)
	}
	for u := range rs.unloaded.all() {
		ids = append(ids, u.id)
	}
	return ids
}

// addFor handles a message for a shard that has no replica here, and returns the
// replica if the message creates one.
func (rs *replicaTable) addFor(msg *codec.Message) *managedReplica {
	t, to := rs.tombstones[msg.Shard], msg.To.Replica
	switch {
	case t.final():
		// A sleeping leader sends only MsgSleep to a host that returns.
		if msg.Kind != raft.MsgRemoved {
			rs.w.links.send(&codec.Message{Shard: msg.Shard, Message: raft.Message{
				Kind: raft.MsgRemoved, To: raft.Addr{Replica: everyReplica, Host: msg.From.Host},
			}})
		}
		return nil
	case !msg.Kind.CreatesReplica() || to == 0 || t != nil && (to <= t.highest || t.undestroyed != nil):
		return nil
	}
	delete(rs.tombstones, msg.Shard)
	return rs.add(msg.Shard, to)
}

// askIfRemoved is for a replica whose host is addressed under a higher replica ID.
// That suggests that it was removed and its host added again, but it is no proof: a
// deposed leader may know the host by an ID from an entry that never committed. The sender
// answers with MsgRemoved if a committed configuration has dropped the replica.
func (rs *replicaTable) askIfRemoved(m *managedReplica, sender raft.Addr) {
	rs.w.links.send(&codec.Message{Shard: m.id, Message: raft.Message{Kind: raft.MsgWake, From: m.Raft().Self, To: sender, Term: m.Term()}})
}

func (rs *replicaTable) add(id shard.ID, self raft.ReplicaID) *managedReplica {
	m := newManagedReplica(rs.w, id)
	m.Replica = replica.New(rs.w.engine.shared, &m.workerAdapter, id, self)
	m.checkpointSegment = rs.w.engine.log.wal.Extent().Current
	rs.insert(m)
	rs.w.engine.config.Observe(replica.Event{Kind: replica.Added, Shard: id})
	return m
}

func (rs *replicaTable) insert(m *managedReplica) {
	m.position = len(rs.all)
	rs.loaded[m.id], rs.all = m, append(rs.all, m)
	rs.w.touch(m)
}

func (rs *replicaTable) removeShard(id shard.ID) {
	rs.noteRemoval(id)
	if m := rs.get(id); m != nil {
		rs.remove(m, everyReplica)
		return
	}
	t := rs.tombstones[id]
	if t.final() {
		return
	}
	if t == nil {
		t = new(tombstone)
		rs.tombstones[id] = t
	}
	t.highest = everyReplica
	rs.storeTombstone(id, t, nil)
}

// forget takes a loaded replica out of the table.
func (rs *replicaTable) forget(m *managedReplica) {
	last := rs.all[len(rs.all)-1]
	last.position, rs.all[m.position] = m.position, last
	rs.all[len(rs.all)-1] = nil
	rs.all = rs.all[:len(rs.all)-1]
	delete(rs.loaded, m.id)
	m.gone = true
	// A map never shrinks by itself.
	if cap(rs.all) > keptItems && len(rs.all) < cap(rs.all)/8 {
		rs.all, rs.loaded = slices.Clone(rs.all), maps.Collect(maps.All(rs.loaded))
	}
}

// remove stops a replica, and deletes its data once its tombstone is durable.
func (rs *replicaTable) remove(m *managedReplica, highest raft.ReplicaID) {
	rs.forget(m)
	m.Remove()
	rs.w.observer.Forget(m.id, m.stats)
	rs.w.sweep.noteCheckpoint(m, 0)

	spec := m.Spec()
	t := &tombstone{highest: highest, undestroyed: &spec, leftover: m.Replica}
	rs.tombstones[m.id] = t
	done := rs.onDestroyed(m.id, t)
	if t.final() {
		destroying, stored := &rs.w.engine.removals.destroying, done
		destroying.Add(1)
		done = func(err error) { destroying.Add(-1); stored(err) }
	}
	rs.storeTombstone(m.id, t, func() { m.Destroy(highest != everyReplica, done) })
}

// onDestroyed returns what to do once a tombstone's data has been destroyed.
func (rs *replicaTable) onDestroyed(id shard.ID, t *tombstone) func(error) {
	return func(err error) {
		t.leftover = nil
		if err != nil {
			rs.w.engine.config.Logger.Error("cannot delete a removed replica's data; a restart will try again", "shard", id, "error", err)
			return
		}
		t.undestroyed = nil
		rs.storeTombstone(id, t, nil)
	}
}

func (rs *replicaTable) storeTombstone(id shard.ID, t *tombstone, then func()) int64 {
	r := codec.Record{Shard: id, Replica: t.highest, Kind: codec.RecordTombstone}
	if t.undestroyed != nil {
		r.Kind, r.Snapshot = codec.RecordRemoval, &codec.Snapshot{Spec: *t.undestroyed}
	}
	t.checkpointSegment = rs.w.engine.log.wal.Extent().Current
	if t.final() {
		rs.w.engine.config.Observe(replica.Event{Kind: replica.ShardRemoved, Shard: id})
	}
	return rs.w.log.add(&r, pendingWrite{then: then})
}

// freeMemory keeps the log in memory within the host's budget, at the cost of the
// replicas that are furthest behind.
func (rs *replicaTable) freeMemory() {
	budget := &rs.w.engine.shared.Retained
	if budget.Used() <= budget.Limit {
		return
	}
	var total, holders int64
	for _, m := range rs.all {
		if spare := m.SpareBytes(); spare > 0 && m.Running() {
			total, holders = total+spare, holders+1
		}
	}
	if total*int64(len(rs.w.engine.workers)) < budget.Limit/16 {
		return // the memory is spent on entries that must stay, and followers would pay for nothing
	}
	for _, m := range rs.all {
		if spare := m.SpareBytes(); spare > 0 && m.Running() && spare*holders >= total {
			m.FreeMemory()
			rs.w.touch(m)
		}
	}
}
