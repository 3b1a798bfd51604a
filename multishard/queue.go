package multishard

import (
	"iter"
	"slices"

	"github.com/rafthost/raft-host/internal/base/txnfmt"
)

// These bound the places in a shard's queues, and are part of the replicated rules. A transaction
// that gets none tries again without one. Places leave room for the largest vote.
const maxWaiting, maxWaitingBytes = 4096, maxBytes - MaxRecordBytes

// ahead yields the records that keep a transaction from its locks, in no order and some more than
// once. Those that wait get them oldest first, so each in time has no older one before it.
func (p *Participant) ahead(r *record) iter.Seq[*record] {
	return func(yield func(*record) bool) {
		if other := p.byCaller[requestOf(r.caller)]; other != nil && other.ID != r.ID && !yield(other) {
			return
		}
		for _, part := range r.parts {
			for _, l := range part.locks {
				for e := range p.locks.conflicts(l) {
					if other := e.owner; other.ID != r.ID && (other.hasLocks() || waitsBehind(r, l, other)) && !yield(other) {
						return
					}
				}
			}
		}
	}
}

// waitsBehind reports whether a transaction leaves a lock to another that only has a place in its queue.
func waitsBehind(r *record, l Lock, other *record) bool {
	if r.brief && (other.brief || !l.Write) { // it keeps no lock, and spoils nothing that the other has read
		return false
	}
	return other.Compare(r.ID) < 0 && other.ID != r.Reservation()
}

// turnOf is OK if a transaction can have its locks now, and otherwise Queued if it should wait in
// the queues. It is Blocked behind one in doubt, or else those behind it would be blocked for as long.
func (p *Participant) turnOf(r *record, ignoreQueue bool) txnfmt.Status {
	turn := txnfmt.OK
	for other := range p.ahead(r) {
		if other.doubted {
			return txnfmt.Blocked
		} else if other.hasLocks() || !ignoreQueue {
			turn = txnfmt.Queued
		}
	}
	return turn
}

// enqueue gives a transaction a place in the queues for its locks, if there is room.
func (p *Participant) enqueue(r *record, host, number uint64) bool {
	p.remove(r.ID)
	w := r.queued(host, number)
	room := p.waiting < maxWaiting && w.size() <= min(maxWaitingBytes-p.waitingBytes, maxBytes-p.bytes)
	if room {
		p.put(w)
	}
	return room
}

// nextAfter returns the transactions whose turn has come now that a record is gone, oldest first.
// One of them may be its own, if that has given up its locks for a place.
//
// Those that did not wait for the record are left out. Writes within the shard do not wait for each
// other, so each that ran would otherwise check and call all the rest again.
func (p *Participant) nextAfter(gone *record) (next []txnfmt.Waiter) {
	seen := map[*record]bool{}
	consider := func(w *record) {
		if w == nil || w.state != txnfmt.Waiting || seen[w] {
			return
		}
		seen[w] = true
		for range p.ahead(w) {
			return
		}
		next = append(next, txnfmt.Waiter{ID: w.ID, Host: w.host})
	}
	consider(p.records[gone.ID])
	for _, part := range gone.parts {
		for _, l := range part.locks {
			for e := range p.locks.conflicts(l) {
				if gone.hasLocks() || waitsBehind(e.owner, *e.Lock, gone) {
					consider(e.owner)
				}
			}
		}
	}
	slices.SortFunc(next, func(a, b txnfmt.Waiter) int { return a.Compare(b.ID) })
	return next
}
