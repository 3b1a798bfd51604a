package engine

import (
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// A Census counts a host's replicas.
type Census struct {
	All, Leading, Asleep, Unloaded, CatchUp, Joint, Leaderless, Failed, Stuck int64
}

// Census calls done, on a worker, with the counts. If the engine stops first, done is never called.
func (e *Engine) Census(done func(Census)) {
	var c Census
	count := func(n *int64, yes bool) {
		if yes {
			*n++
		}
	}
	e.askWorkers(func(w *worker) {
		for _, m := range w.replicas.all {
			n, phase := m.Raft(), m.Log().Config().Phase
			c.All++
			count(&c.Leading, n.Leading)
			count(&c.Asleep, n.Asleep)
			count(&c.CatchUp, phase == shard.CatchUp)
			count(&c.Joint, phase == shard.Joint)
			count(&c.Leaderless, n.Leader == 0)
			count(&c.Failed, !m.Running())
			count(&c.Stuck, m.Health(w.self) == codec.Stuck)
		}
		for u := range w.replicas.unloaded.all() {
			c.All, c.Asleep, c.Unloaded = c.All+1, c.Asleep+1, c.Unloaded+1
			count(&c.Leading, u.leading)
			count(&c.Leaderless, u.leader < 0 || u.lostLeader())
		}
	}, func() { done(c) })
}
