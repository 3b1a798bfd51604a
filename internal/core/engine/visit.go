package engine

import (
	"cmp"
	"sync"

	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

// tellWorkers runs a function on every worker.
func (e *Engine) tellWorkers(news func(*worker)) {
	for _, w := range e.workers {
		w.inbox.post(func() { news(w) })
	}
}

// askWorkers runs fn on every worker, though on only one at a time, and then done.
func (e *Engine) askWorkers(fn func(*worker), done func()) {
	var mu sync.Mutex
	left := len(e.workers)
	e.tellWorkers(func(w *worker) {
		mu.Lock()
		defer mu.Unlock()
		fn(w)
		if left--; left == 0 {
			done()
		}
	})
}

// onEachWorker runs fn on every worker. Once all that they wrote is durable, it calls
// done with the first error.
func (e *Engine) onEachWorker(done func(error), fn func(*worker) error) {
	var mu sync.Mutex
	var first error
	left := len(e.workers)
	e.tellWorkers(func(w *worker) {
		err := fn(w)
		w.flush()
		w.log.afterSync(func() {
			mu.Lock()
			defer mu.Unlock()
			if first, left = cmp.Or(first, err), left-1; left == 0 {
				done(first)
			}
		})
	})
}

// Visit calls fn for each replica, on its worker but for one at a time,
// and then calls done. It wakes nothing. If the engine stops first, done is
// never called.
func (e *Engine) Visit(fn func(*replica.Replica), done func()) {
	e.askWorkers(func(w *worker) {
		for _, m := range w.replicas.all {
			fn(m.Replica)
		}
	}, done)
}

// VisitShard calls fn on the shard's worker, with its replica or with nil, and with
// whether the shard is known to have been removed as a whole.
func (e *Engine) VisitShard(id shard.ID, fn func(r *replica.Replica, removed bool)) {
	w := e.workerFor(id)
	w.inbox.post(func() {
		if m := w.replicas.byID[id]; m != nil {
			fn(m.Replica, false)
		} else {
			fn(nil, w.replicas.tombstones[id].final())
		}
	})
}

// Peek calls fn for each replica at once. It is for a driver that runs the
// stages itself, between them.
func (e *Engine) Peek(fn func(shard.ID, *replica.Replica)) {
	for _, w := range e.workers {
		for _, m := range w.replicas.all {
			fn(m.id, m.Replica)
		}
	}
}
