package engine

import (
	"errors"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

var errChangedSinceSurvey = errors.New("its replica has changed meanwhile, so try again")

// Force carries out a request's part for this host's replica. Once that is durable it calls
// done with what the host then holds. If the engine stops first, done is never called.
func (e *Engine) Force(q codec.ForceRequest, done func(raft.Survey, error)) {
	var after raft.Survey
	e.onEachWorker(func(err error) { done(after, err) }, func(w *worker) (err error) {
		if e.workerFor(q.Shard) != w {
			return nil
		}
		if q.Surveyed != nil {
			err = w.replicas.force(q)
		}
		after = w.replicas.survey(q.Shard)
		return err
	})
}

func (rs *replicaTable) survey(id shard.ID) (s raft.Survey) {
	if m := rs.peek(id); m != nil {
		return m.Survey()
	}
	if t := rs.tombstones[id]; t != nil {
		s.Deleted = t.highest
	}
	return s
}

// force succeeds, and does nothing, if the request is a repeat.
func (rs *replicaTable) force(q codec.ForceRequest) error {
	m := rs.get(q.Shard)
	now, then := rs.survey(q.Shard), q.Surveyed
	switch {
	case q.Config == nil && now.Deleted >= then.Replica:
	case q.Config != nil && now.Replica == then.Replica && now.Last.Term >= q.Term:
	case m == nil || m.Opening() || now.Replica != then.Replica || now.Last != then.Last || now.Failed != then.Failed || now.Term >= q.Term:
		return errChangedSinceSurvey
	case q.Config == nil && m.HasPendingSplit():
		return errors.New("its replica is carrying out a split, so try again")
	case q.Config == nil:
		rs.remove(m, now.Replica)
	default:
		m.Force(q.Config, q.Term)
		rs.w.touch(m)
	}
	return nil
}
