package multishard

import (
	"iter"
	"slices"
	"strings"
)

// A lockTable finds the records that hold some names, or wait for them. The order in which it
// gives them differs between replicas, so nothing may depend on it.
type lockTable struct {
	names  map[string][]lockEntry
	ranges []lockEntry
}

type lockEntry struct {
	*Lock
	owner *record
}

func (t *lockTable) add(r *record) {
	for _, p := range r.parts {
		for i := range p.locks {
			l := &p.locks[i]
			if l.Range {
				t.ranges = append(t.ranges, lockEntry{l, r})
				continue
			}
			if t.names == nil {
				t.names = map[string][]lockEntry{}
			}
			t.names[l.Key] = append(t.names[l.Key], lockEntry{l, r})
		}
	}
}

func (t *lockTable) remove(r *record) {
	owned := func(e lockEntry) bool { return e.owner == r }
	t.ranges = slices.DeleteFunc(t.ranges, owned)
	for _, p := range r.parts {
		for _, l := range p.locks {
			if rest := slices.DeleteFunc(t.names[l.Key], owned); len(rest) > 0 {
				t.names[l.Key] = rest
			} else {
				delete(t.names, l.Key)
			}
		}
	}
}

// conflicts yields the entries that exclude a lock.
func (t *lockTable) conflicts(l Lock) iter.Seq[lockEntry] {
	return func(yield func(lockEntry) bool) {
		offer := func(entries []lockEntry) bool {
			for _, e := range entries {
				if (l.Write || e.Write) && l.overlaps(*e.Lock) && !yield(e) {
					return false
				}
			}
			return true
		}
		if !offer(t.ranges) {
			return
		}
		if !l.Range {
			offer(t.names[l.Key])
			return
		}
		for _, entries := range t.names {
			if !offer(entries) {
				return
			}
		}
	}
}

// Blocks reports whether a request outside any transaction must be refused with [ErrLocked] if it
// reads the names of a lock, or with Write changes them. Even a read must be, since the caller of
// a transaction is answered before its shards have committed it.
func (p *Participant) Blocks(l Lock) bool {
	if p.Idle() {
		return false
	}
	for e := range p.locks.conflicts(l) {
		// A write also leaves its turn to a transaction that waits, which might otherwise never get one.
		if e.owner.hasLocks() || l.Write && !e.owner.brief {
			return true
		}
	}
	return false
}

// A Holding is a lock for writing that a transaction has.
type Holding struct {
	Lock
	// Number is that of the command that took it, or that last confirmed it.
	Number uint64
}

// Writers yields the locks that would block a read of some names, in no order.
func (p *Participant) Writers(names Lock) iter.Seq[Holding] {
	return func(yield func(Holding) bool) {
		if p.Idle() {
			return
		}
		names.Write = false
		for e := range p.locks.conflicts(names) {
			if e.owner.hasLocks() && !yield(Holding{*e.Lock, e.owner.number}) {
				return
			}
		}
	}
}

// Frozen is a participant's locks for writing at one instant, for a [shard.View]. It is safe for
// concurrent use. A nil one has none.
type Frozen struct {
	// names is sorted.
	names, ranges []Holding
}

// Freeze returns nil if no read is blocked.
func (p *Participant) Freeze() *Frozen {
	var f *Frozen
	for h := range p.Writers(Lock{Range: true}) {
		if f == nil {
			f = new(Frozen)
		}
		if h.Range {
			f.ranges = append(f.ranges, h)
		} else {
			f.names = append(f.names, h)
		}
	}
	if f != nil {
		slices.SortFunc(f.names, func(a, b Holding) int { return strings.Compare(a.Key, b.Key) })
	}
	return f
}

// Writers is [Participant.Writers].
func (f *Frozen) Writers(names Lock) iter.Seq[Holding] {
	return func(yield func(Holding) bool) {
		if f == nil {
			return
		}
		for _, h := range f.ranges {
			if h.overlaps(names) && !yield(h) {
				return
			}
		}
		i, _ := slices.BinarySearchFunc(f.names, names.Key, func(h Holding, key string) int { return strings.Compare(h.Key, key) })
		for i < len(f.names) && names.covers(f.names[i].Key) && yield(f.names[i]) {
			i++
		}
	}
}

// overlapping reports whether one part would write what another uses.
func overlapping(parts []storedPart) bool {
	if len(parts) < 2 {
		return false
	}
	var table lockTable
	for i := range parts {
		for _, l := range parts[i].locks {
			for range table.conflicts(l) {
				return true
			}
		}
		table.add(&record{parts: parts[i : i+1]})
	}
	return false
}
