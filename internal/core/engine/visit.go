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

// shardsPerVisit is how many shards a worker looks at in one turn for forShards.
const shardsPerVisit = 4096

// forShards has each worker list some shards and then call fn for each, over as many turns
// as that takes. Only one worker is in fn at a time. The last calls done.
func (e *Engine) forShards(list func(*worker) []shard.ID, fn func(*worker, shard.ID), done func()) {
	var mu sync.Mutex
	left := len(e.workers)
	var next func(*worker, []shard.ID)
	next = func(w *worker, ids []shard.ID) {
		mu.Lock()
		defer mu.Unlock()
		n := min(len(ids), shardsPerVisit)
		for _, id := range ids[:n] {
			fn(w, id)
		}
		if n < len(ids) {
			w.inbox.post(func() { next(w, ids[n:]) })
		} else if left--; left == 0 {
			done()
		}
	}
	e.tellWorkers(func(w *worker) { next(w, list(w)) })
}

// Visit calls fn for each replica, which it must only read, on its worker but for one at a
// time. It then calls done. It wakes and loads nothing. If the engine stops first, done is
// never called.
func (e *Engine) Visit(fn func(*replica.Replica), done func()) {
	e.forShards(func(w *worker) []shard.ID { return w.replicas.ids() }, func(w *worker, id shard.ID) {
		if r := w.replicas.peek(id); r != nil {
			fn(r)
		}
	}, done)
}

// VisitShard calls fn on the shard's worker, with its replica or with nil, and with
// whether the shard is known to have been removed as a whole.
func (e *Engine) VisitShard(id shard.ID, fn func(r *replica.Replica, removed bool)) {
	w := e.workerFor(id)
	w.inbox.post(func() {
		if m := w.replicas.get(id); m != nil {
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
		for _, id := range w.replicas.ids() {
			fn(id, w.replicas.peek(id))
		}
	}
}
