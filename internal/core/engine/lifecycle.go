package engine

import (
	"math"
	"sync"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

// everyReplica is the floor of a shard that was removed as a whole.
const everyReplica raft.ReplicaID = math.MaxUint64

// MaxParamsBytes bounds a shard's parameters, which every checkpoint repeats.
const MaxParamsBytes = 64 << 10

// A tombstone keeps removed replicas from coming back to life with a clean slate,
// and so from voting twice. A later replica's own ID takes over from it.
type tombstone struct {
	// floor is the highest replica ID that is gone. It never falls.
	floor raft.ReplicaID
	home  uint64
	// purging is set until the last replica's data is destroyed. No new replica
	// may begin before then.
	purging  *codec.ShardSpec
	leftover *replica.Replica
}

func (t *tombstone) final() bool { return t != nil && t.floor == everyReplica }

// onEachWorker runs fn on every worker, and calls done once what it wrote is durable.
func (e *Engine) onEachWorker(done func(error), fn func(*worker) error) {
	var mu sync.Mutex
	var first error
	left := len(e.workers)
	for _, w := range e.workers {
		w.inbox.post(func() {
			err := fn(w)
			w.flush()
			w.afterSync(func() {
				mu.Lock()
				defer mu.Unlock()
				if first == nil {
					first = err
				}
				if left--; left == 0 {
					done(first)
				}
			})
		})
	}
}

// addFor handles a message for a shard that has no replica here, and returns the
// replica if the message founds one.
func (w *worker) addFor(msg *codec.Message) *member {
	t, to := w.tombstones[msg.Shard], msg.To.Replica
	switch {
	case t.final():
		// A sleeping leader sends only MsgSleep to a host that returns.
		if msg.Kind != raft.MsgRemoved {
			w.send(&codec.Message{Shard: msg.Shard, Message: raft.Message{
				Kind: raft.MsgRemoved, To: raft.Addr{Replica: everyReplica, Host: msg.From.Host},
			}})
		}
		return nil
	case !msg.Kind.CreatesReplica() || to == 0 || t != nil && (to <= t.floor || t.purging != nil):
		return nil
	}
	delete(w.tombstones, msg.Shard)
	return w.add(msg.Shard, to)
}

// askIfRemoved is for a replica whose host is addressed under a higher replica ID.
// That suggests that it was removed and its host added again, but it is no proof: an
// ID from an entry that never committed is given out a second time. The sender answers
// with MsgRemoved if a committed configuration has dropped the replica.
func (w *worker) askIfRemoved(m *member, sender raft.Addr) {
	w.send(&codec.Message{Shard: m.id, Message: raft.Message{Kind: raft.MsgWake, From: m.Raft().Self, To: sender, Term: m.Raft().Term}})
}

func (w *worker) add(id shard.ID, self raft.ReplicaID) *member {
	m := newMember(w, id)
	m.Replica = replica.New(w.engine.shared, &m.port, id, self)
	m.home = w.engine.log.wal.Extent().Current
	w.enrol(m)
	return m
}

func (w *worker) enrol(m *member) {
	m.position = len(w.all)
	w.members[m.id], w.all = m, append(w.all, m)
	w.touch(m)
}

func (w *worker) removeShard(id shard.ID) {
	w.noteRemoval(id)
	if m := w.members[id]; m != nil {
		w.remove(m, everyReplica)
		return
	}
	t := w.tombstones[id]
	if t.final() {
		return
	}
	if t == nil {
		t = new(tombstone)
		w.tombstones[id] = t
	}
	t.floor = everyReplica
	w.storeTombstone(id, t, nil)
}

// remove stops a replica, and deletes its data once its tombstone is durable.
func (w *worker) remove(m *member, floor raft.ReplicaID) {
	last := w.all[len(w.all)-1]
	last.position, w.all[m.position] = m.position, last
	w.all[len(w.all)-1] = nil
	w.all = w.all[:len(w.all)-1]
	delete(w.members, m.id)
	m.gone = true
	m.Remove()
	w.watch.Forget(m.id, m.pulse)
	w.rehomed(m, 0)

	spec := m.Spec()
	t := &tombstone{floor: floor, purging: &spec, leftover: m.Replica}
	w.tombstones[m.id] = t
	w.storeTombstone(m.id, t, func() { m.Destroy(floor != everyReplica, w.purged(m.id, t)) })
}

// purged returns what to do once a tombstone's data has been destroyed.
func (w *worker) purged(id shard.ID, t *tombstone) func(error) {
	return func(err error) {
		t.leftover = nil
		if err != nil {
			w.engine.config.Logger.Error("cannot delete a removed replica's data; a restart will try again", "shard", id, "error", err)
			return
		}
		t.purging = nil
		w.storeTombstone(id, t, nil)
	}
}

func (w *worker) storeTombstone(id shard.ID, t *tombstone, then func()) int64 {
	r := codec.Record{Shard: id, Replica: t.floor, Kind: codec.RecordTombstone}
	if t.purging != nil {
		r.Kind, r.Snapshot = codec.RecordRemoval, &codec.Snapshot{Spec: *t.purging}
	}
	t.home = w.engine.log.wal.Extent().Current
	if t.final() {
		w.engine.config.Observe(replica.Event{Kind: replica.ShardRemoved, Shard: id})
	}
	return w.record(&r, durable{then: then})
}

// Visit calls fn for each replica, on its worker but for one at a time,
// and then calls done. It wakes nothing. If the engine stops first, done is
// never called.
func (e *Engine) Visit(fn func(*replica.Replica), done func()) {
	var mu sync.Mutex
	left := len(e.workers)
	for _, w := range e.workers {
		w.inbox.post(func() {
			mu.Lock()
			defer mu.Unlock()
			for _, m := range w.all {
				fn(m.Replica)
			}
			if left--; left == 0 {
				done()
			}
		})
	}
}

// Peek calls fn for each replica at once. It is for a driver that runs the
// stages itself, between them.
func (e *Engine) Peek(fn func(shard.ID, *replica.Replica)) {
	for _, w := range e.workers {
		for _, m := range w.all {
			fn(m.id, m.Replica)
		}
	}
}
