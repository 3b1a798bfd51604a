package directory

import (
	"hash/maphash"
	"slices"
)

// An index is a hash table of places in a table's log. It takes six bytes for each, where a
// map would take over thirty, because the keys stay in the log. A place is never taken out.
type index []int32

const freeSlot = -1

var indexSeed = maphash.MakeSeed()

// newIndex returns an index with room for so many places.
func newIndex(places int) index { return slices.Repeat(index{freeSlot}, places+places/2) }

// slot returns the slot whose place matches, or else the free one where that place belongs.
func (x index) slot(hash uint64, matches func(place int32) bool) *int32 {
	i := hash % uint64(len(x))
	for x[i] != freeSlot && !matches(x[i]) {
		i = (i + 1) % uint64(len(x))
	}
	return &x[i]
}
