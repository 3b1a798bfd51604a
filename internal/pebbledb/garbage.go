package pebbledb

import (
	"maps"
	"slices"
	"sync"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/base/runq"
)

// Pebble frees deleted data only when a compaction meets it, and only writes cause
// compactions. So the database counts what is deleted, and itself compacts each
// region of its keys that is largely garbage.

// pairOverheadBytes is about what Pebble stores for a pair beside its bytes.
const pairOverheadBytes = 16

// A Layout divides the keys among a fixed number of counters of garbage.
type Layout struct {
	// Regions have all the counters, in order.
	Regions []Region
	// Counter returns the counter of a stored key, unless it has none.
	Counter func(key []byte) (counter int, ok bool)
	// LastCounter returns the last counter of a range whose start has one.
	LastCounter func(KeyRange) int
}

// A Region is compacted as a whole. Its counters are those from First to Last.
type Region struct {
	KeyRange
	First, Last int
}

// Deletions is what one batch deletes.
type Deletions struct {
	pairs  []deletedPair
	ranges []KeyRange
}

type deletedPair struct{ counter, bytes int }

// Delete adds the deletion of a pair to a batch. The tombstone keeps the size of the
// value, so that the garbage can be counted again after a restart.
func (db *DB) Delete(batch *pebble.Batch, deleted *Deletions, key []byte, valueBytes int) error {
	op := batch.DeleteSizedDeferred(len(key), uint32(valueBytes))
	copy(op.Key, key)
	// The batch's copy of the key is used, so that the caller's can stay on its stack.
	if counter, ok := db.compactor.layout.Counter(op.Key); ok {
		deleted.pairs = append(deleted.pairs, deletedPair{counter, len(key) + valueBytes + pairOverheadBytes})
	}
	return op.Finish()
}

// DeleteRange adds the deletion of a range to a batch.
func (db *DB) DeleteRange(batch *pebble.Batch, deleted *Deletions, bounds *pebble.IterOptions) error {
	if _, ok := db.compactor.layout.Counter(bounds.LowerBound); ok {
		deleted.ranges = append(deleted.ranges, KeyRange{string(bounds.LowerBound), string(bounds.UpperBound)})
	}
	return batch.DeleteRange(bounds.LowerBound, bounds.UpperBound, nil)
}

// garbage estimates the deleted bytes that may still be on disk. It errs on the high
// side: it knows nothing of compression, or of Pebble's own compactions.
type garbage struct {
	mu    sync.Mutex
	bytes []int64
	// ranges were deleted whole, and are yet to be measured. Each is that of a shard.
	ranges map[KeyRange]bool
	added  runq.Signal
}

func (g *garbage) add(d Deletions) {
	if len(d.pairs)+len(d.ranges) == 0 {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, p := range d.pairs {
		g.bytes[p.counter] += int64(p.bytes)
	}
	for _, r := range d.ranges {
		g.ranges[r] = true
	}
	g.added.Notify()
}

// spread shares bytes evenly among some counters, and gives each at least one.
func (g *garbage) spread(first, last int, bytes uint64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for i := first; i <= last; i++ {
		g.bytes[i] += int64(bytes)/int64(last-first+1) + 1
	}
}

func (g *garbage) takeRanges() []KeyRange {
	g.mu.Lock()
	defer g.mu.Unlock()
	defer clear(g.ranges)
	return slices.Collect(maps.Keys(g.ranges))
}

// in returns a region's garbage, and whether that takes in all its deleted ranges.
func (g *garbage) in(r Region) (bytes uint64, measured bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, n := range g.bytes[r.First : r.Last+1] {
		bytes += uint64(n)
	}
	for deleted := range g.ranges {
		if deleted.Start < r.End && r.Start < deleted.End {
			return bytes, false
		}
	}
	return bytes, true
}

func (g *garbage) forget(r Region) {
	g.mu.Lock()
	defer g.mu.Unlock()
	clear(g.bytes[r.First : r.Last+1])
}
