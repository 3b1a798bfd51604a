package kv

import "github.com/cockroachdb/pebble/v2"

// A slotWalk moves an iterator over the records of an interval, in one pass over some
// slots. It jumps over empty ones. Each move reports whether it found a record.
type slotWalk struct {
	it      *pebble.Iterator
	slots   span
	keys    interval
	reverse bool
	target  []byte
}

func (w *slotWalk) first() bool {
	if w.reverse {
		return w.settle(w.enter(w.slots.last))
	}
	return w.settle(w.enter(w.slots.first))
}

func (w *slotWalk) next() bool {
	if w.reverse {
		return w.settle(w.it.Prev())
	}
	return w.settle(w.it.Next())
}

func (w *slotWalk) nextSlot() bool { return w.settle(w.leave()) }

// settle goes on from the iterator's position until that is in the interval.
func (w *slotWalk) settle(ok bool) bool {
	for ok {
		key := w.it.Key()[slotKeyBytes:]
		early, late := w.keys.startsAfter(key), w.keys.endsBy(key)
		if w.reverse {
			early, late = late, early
		}
		switch {
		case early:
			ok = w.enter(slotOf(w.it.Key()))
		case late:
			ok = w.leave()
		default:
			return true
		}
	}
	return false
}

func (w *slotWalk) leave() bool {
	if w.reverse {
		return w.enter(slotOf(w.it.Key()) - 1)
	}
	return w.enter(slotOf(w.it.Key()) + 1)
}

func (w *slotWalk) enter(slot int) bool {
	switch {
	case !w.slots.holds(slot):
		return false
	case !w.reverse:
		w.target = appendDataKey(w.target[:0], slot, w.keys.from)
		return w.it.SeekGE(w.target)
	case w.keys.end == nil:
		w.target = appendSlot(w.target[:0], prefixData, slot+1)
	default:
		w.target = appendDataKey(w.target[:0], slot, w.keys.end)
	}
	return w.it.SeekLT(w.target)
}
