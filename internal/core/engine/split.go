package engine

import (
	"errors"

	"github.com/rafthost/raft-host/internal/core/replica"
)

// A birth is a split's child that its parent is waiting for.
type birth struct {
	replica.Child
	done func(error)
}

func (p *port) CreateChild(b replica.Child, done func(error)) {
	w := p.worker.engine.workerFor(b.ID)
	w.inbox.post(func() { w.bear(birth{b, done}) })
}

// bear starts a child, unless the shard has got here first by another way.
func (w *worker) bear(b birth) {
	id, shared := b.ID, w.engine.shared
	self, belongs := b.Snapshot.Meta.Config.On(w.engine.config.Host)
	m, t := w.members[id], w.tombstones[id]
	switch {
	case m != nil && m.Log().Last() != 0:
		// Its own restore replaces whatever the parent left it.
		shared.DiscardImage(b.Snapshot.Image)
	case belongs && m != nil && !m.Running() && m.Raft().Self == self.Addr:
		// The child is still a member here, so its part must stay. The parent stops too,
		// and carries out the split again after a restart.
		shared.DiscardImage(b.Snapshot.Image)
		b.done(errors.New(m.Status().Failure))
		return
	case belongs && t == nil && (m == nil || m.Raft().Self == self.Addr):
		if m == nil {
			m = w.add(id, self.Replica)
		}
		m.Inherit(b.Snapshot)
		w.touch(m)
		w.rouseSoon(m)
	case t != nil && t.purging != nil || m != nil && m.Reserving() || w.disowning[id]:
		w.births = append(w.births, b)
		return
	default:
		shared.DiscardImage(b.Snapshot.Image)
		w.disown(b)
		return
	}
	w.flush()
	w.afterSync(func() { b.done(nil) })
}

// disown destroys the part that a parent left for a replica that is gone, or never
// was. Until then the shard takes no messages here. It needs no record: after a
// crash the parent asks again.
func (w *worker) disown(b birth) {
	w.disowning[b.ID] = true
	replica.Purge(w.engine.shared, &newMember(w, b.ID).port, b.ID, &replica.Stored{Snapshot: b.Snapshot}, func(err error) {
		delete(w.disowning, b.ID)
		b.done(err)
	})
}

func (w *worker) retryBirths() {
	waiting := w.births
	w.births = nil
	for _, b := range waiting {
		w.bear(b)
	}
}
