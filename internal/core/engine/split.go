package engine

import (
	"errors"

	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

// splitChildren starts the children of splits, each on the worker that will run it.
type splitChildren struct {
	w *worker
	// waiting are tried again at the next tick.
	waiting []pendingChild
	// destroying holds the shards whose part of their parent's state is being destroyed.
	destroying map[shard.ID]bool
}

// A pendingChild is one that its parent is waiting for.
type pendingChild struct {
	replica.Child
	done func(error)
}

func (p *workerAdapter) CreateChild(child replica.Child, done func(error)) {
	w := p.worker.engine.workerFor(child.ID)
	w.inbox.post(func() { w.children.start(pendingChild{child, done}) })
}

// start starts a child, unless the shard has got here first by another way.
func (cs *splitChildren) start(child pendingChild) {
	id, shared := child.ID, cs.w.engine.shared
	self, belongs := child.Snapshot.Meta.Config.On(cs.w.self)
	m, t := cs.w.replicas.get(id), cs.w.replicas.tombstones[id]
	switch {
	case m != nil && m.Log().Last() != 0:
		// A snapshot from the child's leader came first, and replaces what the parent left.
		shared.DiscardImage(child.Snapshot.Image)
	case belongs && m != nil && !m.Running() && m.Raft().Self == self.Addr:
		// The child is still a member here, so its part must stay. The parent stops too,
		// and carries out the split again after a restart.
		shared.DiscardImage(child.Snapshot.Image)
		child.done(errors.New(m.Status().Failure))
		return
	case belongs && t == nil && (m == nil || m.Raft().Self == self.Addr):
		// The child is new here, or empty. An empty replica keeps its term and its vote.
		if m == nil {
			m = cs.w.replicas.add(id, self.Replica)
		}
		m.BootstrapChild(child.Snapshot)
		cs.w.touch(m)
		cs.w.waker.wakeSoon(m)
	case t != nil && t.undestroyed != nil || m != nil && m.Reserving() || cs.destroying[id]:
		// The child's storage is being destroyed or reserved, so the decision waits.
		cs.waiting = append(cs.waiting, child)
		return
	default:
		// The child's replica on this host was removed or replaced, or was never a member.
		shared.DiscardImage(child.Snapshot.Image)
		cs.destroy(child)
		return
	}
	cs.w.flush()
	cs.w.log.afterSync(func() { child.done(nil) })
}

// destroy destroys the part that a parent left for a replica that is gone, or never
// was. Until then the shard takes no messages here. It needs no record: after a
// crash the parent asks again.
func (cs *splitChildren) destroy(child pendingChild) {
	cs.destroying[child.ID] = true
	replica.DestroyStored(cs.w.engine.shared, &newManagedReplica(cs.w, child.ID).workerAdapter, child.ID, &replica.Stored{Snapshot: child.Snapshot}, func(err error) {
		delete(cs.destroying, child.ID)
		child.done(err)
	})
}

func (cs *splitChildren) tick() {
	waiting := cs.waiting
	cs.waiting = nil
	for _, child := range waiting {
		cs.start(child)
	}
}
