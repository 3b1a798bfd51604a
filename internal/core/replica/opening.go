package replica

import "github.com/rafthost/raft-host/internal/core/codec"

// An opening is what waits while a restarted replica's state machine is opened in the
// background. The replica takes no part in its shard meanwhile, since only the state
// machine can show that the log has been rolled back.
type opening struct {
	messages    []codec.Message
	checkLeader bool
}

// maxHeldMessages is enough for each voter to ask for a vote. Later messages are lost.
const maxHeldMessages = 16

// hold drops entries and snapshots, which may be large. The leader sends them again.
func (o *opening) hold(r *Replica, m *codec.Message) {
	switch {
	case m.Snapshot != nil:
		r.shared.DiscardImage(m.Snapshot.Image)
	case len(m.Entries) == 0 && len(o.messages) < maxHeldMessages:
		o.messages = append(o.messages, *m)
	}
}

// Opening reports whether the replica still waits for its state machine after a restart.
func (r *Replica) Opening() bool { return r.opening != nil }

// reopenLater is the second half of [Restart], for a worker, which must not wait.
func (r *Replica) reopenLater(s *Stored) {
	m := r.machine
	if m == nil {
		r.shared.Unopened.Add(-1)
		return
	}
	r.opening = new(opening)
	m.enqueueFunc(func() {
		applied, err := m.reopen(s.Snapshot, s.last())
		r.worker.Post(func() {
			r.shared.Unopened.Add(-1)
			waiting := r.opening
			if r.opening = nil; !r.stopped {
				r.reopened(s, applied, err, m.enqueueFunc)
				waiting.resume(r)
			}
		})
	})
}

func (o *opening) resume(r *Replica) {
	if r.stopped {
		return
	}
	for i := range o.messages {
		r.Step(&o.messages[i])
	}
	if o.checkLeader {
		r.CheckLeader()
	}
}
