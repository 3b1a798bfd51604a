package watchcheck

import "slices"

// none is the partner of what has no partner.
const none = -1

// A pairing gives each of a key's events a write of its own. A write whose version is not known
// may fit several events, and only later events show which was its own. So no choice is final:
// this is a bipartite matching, which grows by augmenting paths.
type pairing struct {
	writes []Write
	// fits lists the writes that each event can be of.
	fits [][]int
	// eventOf has each write's event.
	eventOf []int
}

func newPairing(writes []Write) *pairing {
	return &pairing{writes: writes, eventOf: slices.Repeat([]int{none}, len(writes))}
}

// add takes the next event, and reports whether it and all before it can have a write each.
func (p *pairing) add(fits func(Write) bool) bool {
	var list []int
	for i, w := range p.writes {
		if fits(w) {
			list = append(list, i)
		}
	}
	p.fits = append(p.fits, list)
	return augment(len(p.fits)-1, p.fits, p.eventOf, make([]bool, len(p.writes)))
}

// missing returns a required write, unless all of those can have an event each. They are paired
// anew, since if one matching covers the events and another the required writes, some matching
// covers both (the theorem of Mendelsohn and Dulmage).
func (p *pairing) missing() (_ Write, ok bool) {
	events := make([][]int, len(p.writes))
	for e, list := range p.fits {
		for _, w := range list {
			events[w] = append(events[w], e)
		}
	}
	writeOf := slices.Repeat([]int{none}, len(p.fits))
	for i, w := range p.writes {
		if w.Required && !augment(i, events, writeOf, make([]bool, len(writeOf))) {
			return w, true
		}
	}
	return Write{}, false
}

// augment gives a chooser one of its choices, and for that may move other choosers to others of theirs.
func augment(chooser int, choices [][]int, takenBy []int, tried []bool) bool {
	if i := slices.IndexFunc(choices[chooser], func(c int) bool { return takenBy[c] == none }); i >= 0 {
		takenBy[choices[chooser][i]] = chooser
		return true
	}
	for _, c := range choices[chooser] {
		if tried[c] {
			continue
		}
		if tried[c] = true; augment(takenBy[c], choices, takenBy, tried) {
			takenBy[c] = chooser
			return true
		}
	}
	return false
}
