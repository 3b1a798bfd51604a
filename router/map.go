package router

import (
	"errors"
	"fmt"
	"sort"

	"github.com/rafthost/raft-host/shard"
)

// A Range is the keys that one shard owns.
type Range struct {
	// Start is the first key. End is the first key after the range, or empty
	// when there is none.
	Start, End string
	// Shard is the owner.
	Shard shard.ID
	// Generation rises whenever the owner's Start or End changes.
	Generation uint64
	// Hosts are where the shard's voters are thought to be.
	Hosts []shard.HostID
}

// Contains reports whether the key is in the range.
func (r Range) Contains(key string) bool {
	return key >= r.Start && (r.End == "" || key < r.End)
}

// A Map gives every key to one shard. It never changes.
type Map struct {
	version uint64
	ranges  []Range
}

// NewMap makes a map of ranges that are in order and cover every key once. It
// keeps the slice. Of two maps, the one with the higher version is the newer.
func NewMap(version uint64, ranges []Range) (*Map, error) {
	if len(ranges) == 0 {
		return nil, errors.New("a map needs at least one range")
	}
	next := ""
	for i, r := range ranges {
		last := i == len(ranges)-1
		switch {
		case r.Start != next:
			return nil, fmt.Errorf("range %d starts at %q, not at %q", i, r.Start, next)
		case last && r.End != "":
			return nil, fmt.Errorf("no range holds the keys from %q", r.End)
		case !last && r.End <= r.Start:
			return nil, fmt.Errorf("range %d ends at %q, which is not after its start %q", i, r.End, r.Start)
		}
		next = r.End
	}
	return &Map{version, ranges}, nil
}

// Version returns the map's version.
func (m *Map) Version() uint64 { return m.version }

// Find returns the range that holds the key.
func (m *Map) Find(key string) Range { return m.ranges[m.search(key)] }

// Ranges returns, in order, the ranges that hold keys from start up to but not
// including end. An empty end is no bound. The caller must not change them.
func (m *Map) Ranges(start, end string) []Range {
	if end != "" && end <= start {
		return nil
	}
	rest := m.ranges[m.search(start):]
	n := sort.Search(len(rest), func(i int) bool { return end != "" && rest[i].Start >= end })
	return rest[:n:n]
}

func (m *Map) search(key string) int {
	return sort.Search(len(m.ranges), func(i int) bool { return m.ranges[i].Start > key }) - 1
}
