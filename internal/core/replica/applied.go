package replica

import (
	"cmp"
	"slices"
)

// An AppliedWait is a caller that waits for a replica to apply an index.
type AppliedWait struct {
	Index uint64
	// Done is called on the worker, with an error if the replica has stopped first.
	Done func(error)
}

// appliedWaits holds a replica's waits, in the order of their indexes.
type appliedWaits struct {
	r       *Replica
	waiting []*AppliedWait
	// asking is set while a step in the machine's queue is to report how far it has got. There
	// is only one, so callers that give up on a stuck state machine leave nothing behind.
	asking bool
}

// AwaitApplied ends a wait once the state machine has applied and committed its index.
// It reports whether the replica has yet to hear that the index is committed.
func (r *Replica) AwaitApplied(w *AppliedWait) (behind bool) {
	if r.stopped {
		w.Done(r.whyStopped())
		return false
	}
	a := &r.ensureOptional().applied
	a.waiting = slices.Insert(a.waiting, a.through(w.Index), w)
	a.ask()
	return r.Log().Commit() < w.Index
}

// CancelWait forgets a wait, unless it has ended.
func (r *Replica) CancelWait(w *AppliedWait) {
	if r.optional == nil {
		return
	}
	a := &r.optional.applied
	if i := slices.Index(a.waiting, w); i >= 0 {
		a.waiting = slices.Delete(a.waiting, i, i+1)
	}
}

// through counts the waits for an index or a lower one.
func (a *appliedWaits) through(index uint64) int {
	n, _ := slices.BinarySearchFunc(a.waiting, index, func(w *AppliedWait, index uint64) int {
		return cmp.Or(cmp.Compare(w.Index, index), -1)
	})
	return n
}

// ask queues a step behind the entries that the first wait needs, if they are all queued.
func (a *appliedWaits) ask() {
	if a.asking || len(a.waiting) == 0 || a.r.queued < max(a.waiting[0].Index, 1) {
		return
	}
	a.asking = true
	m, queued := a.r.machine, a.r.queued
	m.enqueueFunc(func() {
		if m.failed.Load() {
			return // the replica stops, which ends the waits
		}
		a.r.worker.Post(func() {
			a.asking = false
			a.end(a.through(queued), nil)
		})
	})
}

// end ends the first n waits.
func (a *appliedWaits) end(n int, err error) {
	for _, w := range a.waiting[:n] {
		w.Done(err)
	}
	a.waiting = slices.Delete(a.waiting, 0, n)
}
