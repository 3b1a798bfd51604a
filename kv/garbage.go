package kv

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/kv/ops"
)

// Pebble frees deleted data only when a compaction meets it, and only writes cause
// compactions. So the database counts what is deleted, and itself compacts each
// region of its keys that is largely garbage.

const (
	// compactionDelay gathers deletions into one round of compactions.
	compactionDelay = 10 * time.Second
	// A round is followed by a pause of compactionPauseFactor times its length, so
	// that a store which deletes all the time keeps most of its disk's bandwidth.
	compactionPauseFactor = 4
	maxCompactionPause    = 30 * time.Second
	// A region is compacted once one part in garbageShare of it is garbage.
	garbageShare = 4
	// minGarbageBytes is the least that the regions of a round must take on disk.
	minGarbageBytes = 1 << 20
	// maxRewriteBytes bounds the live data of regions that are compacted together,
	// because a compaction writes its output before it frees its input.
	maxRewriteBytes = 256 << 20
	regionSlots     = 256
	// pairOverheadBytes is about what Pebble stores for a pair beside its bytes.
	pairOverheadBytes = 16
)

// Garbage is counted by slot for data, and in one counter for each of these prefixes.
var auxiliaryPrefixes = [...]byte{prefixIndex, prefixStamp, prefixExpiry}

const garbageCounters = ops.Slots + len(auxiliaryPrefixes)

// A keyRange is the stored keys from start up to end, which it leaves out.
type keyRange struct{ start, end string }

func (r keyRange) bounds() *pebble.IterOptions {
	return &pebble.IterOptions{LowerBound: []byte(r.start), UpperBound: []byte(r.end)}
}

// A region is compacted as a whole. Its counters are those from first to last.
type region struct {
	keyRange
	first, last int
}

func dataRegion(first, last int) region {
	return region{keyRange{ops.SlotKey(first), ops.SlotKey(last + 1)}, first, last}
}

var regions = func() (all []region) {
	for slot := 0; slot < ops.Slots; slot += regionSlots {
		all = append(all, dataRegion(slot, slot+regionSlots-1))
	}
	for i, prefix := range auxiliaryPrefixes {
		all = append(all, region{keyRange{string(prefix), string(prefix + 1)}, ops.Slots + i, ops.Slots + i})
	}
	return all
}()

// counterOf returns the counter for a stored key, unless its prefix has none.
func counterOf(key []byte) (counter int, ok bool) {
	if key[0] == prefixData {
		return slotOf(key), true
	}
	i := bytes.IndexByte(auxiliaryPrefixes[:], key[0])
	return ops.Slots + i, i >= 0
}

// deletions is what one batch deletes.
type deletions struct {
	pairs  []deletedPair
	ranges []keyRange
}

type deletedPair struct{ counter, bytes int }

func (d *deletions) addPair(key []byte, valueBytes int) {
	if counter, ok := counterOf(key); ok {
		d.pairs = append(d.pairs, deletedPair{counter, len(key) + valueBytes + pairOverheadBytes})
	}
}

func (d *deletions) addRange(bounds *pebble.IterOptions) {
	if _, ok := counterOf(bounds.LowerBound); ok {
		d.ranges = append(d.ranges, keyRange{string(bounds.LowerBound), string(bounds.UpperBound)})
	}
}

// garbage estimates the deleted bytes that may still be on disk. It errs on the high
// side: it knows nothing of compression, or of Pebble's own compactions.
type garbage struct {
	mu    sync.Mutex
	bytes [garbageCounters]int64
	// ranges were deleted whole, and are yet to be measured. Each is that of a shard.
	ranges map[keyRange]bool
	added  runq.Signal
}

func (g *garbage) add(d deletions) {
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

func (g *garbage) takeRanges() []keyRange {
	g.mu.Lock()
	defer g.mu.Unlock()
	defer clear(g.ranges)
	return slices.Collect(maps.Keys(g.ranges))
}

// in returns a region's garbage, and whether that takes in all its deleted ranges.
func (g *garbage) in(r region) (bytes uint64, measured bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, n := range g.bytes[r.first : r.last+1] {
		bytes += uint64(n)
	}
	for deleted := range g.ranges {
		if deleted.start < r.end && r.start < deleted.end {
			return bytes, false
		}
	}
	return bytes, true
}

func (g *garbage) forget(r region) {
	g.mu.Lock()
	defer g.mu.Unlock()
	clear(g.bytes[r.first : r.last+1])
}

// A compactor gives the space of deleted data back to the disk. It has no timer
// while nothing is deleted.
type compactor struct {
	db      *DB
	garbage garbage
	// round is held during a round, when the counters leave out what it is compacting.
	round sync.Mutex
	// statsLoaded is closed by Pebble, and recounted once garbage has used those statistics.
	statsLoaded, recounted chan struct{}

	cancel  context.CancelFunc
	running sync.WaitGroup
}

func newCompactor(db *DB) *compactor {
	c := &compactor{db: db, statsLoaded: make(chan struct{}), recounted: make(chan struct{})}
	c.garbage.ranges, c.garbage.added = map[keyRange]bool{}, runq.NewSignal()
	return c
}

func (c *compactor) start() {
	ctx, cancel := context.WithCancel(context.Background())
	c.cancel = cancel
	c.running.Go(func() { c.run(ctx) })
}

func (c *compactor) stop() {
	c.cancel()
	c.running.Wait()
}

func (c *compactor) run(ctx context.Context) {
	report := func(err error) {
		if err != nil && ctx.Err() == nil && c.db.fault() == nil {
			c.db.log.Warn("The space of deleted keys was not freed", "error", err)
		}
	}
	if !receive(ctx, c.statsLoaded) {
		return
	}
	report(c.recount())
	close(c.recounted)
	for pause := compactionDelay; receive(ctx, c.garbage.added) && receive(ctx, time.After(pause)); {
		began := time.Now()
		report(c.compact(ctx))
		pause = min(max(compactionDelay, compactionPauseFactor*time.Since(began)), maxCompactionPause)
	}
}

// receive reports whether something came before the context ended.
func receive[T any](ctx context.Context, from <-chan T) bool {
	select {
	case <-from:
		return true
	case <-ctx.Done():
		return false
	}
}

// recount takes up the garbage from before the database was opened, from the
// tombstones in each table. Those of the first release do not tell what they delete, and
// count as a pair of the mean size.
func (c *compactor) recount() error {
	levels, err := c.db.pebble.SSTables(pebble.WithProperties())
	tables := slices.Concat(levels...)
	var size, pairs uint64
	for _, table := range tables {
		size, pairs = size+table.Size, pairs+table.Properties.NumEntries-table.Properties.NumDeletions
	}
	for _, table := range tables {
		p := table.Properties
		if p.NumDeletions == 0 {
			continue
		}
		covered := p.RawPointTombstoneKeySize + p.RawPointTombstoneValueSize + table.TableStats.RangeDeletionsBytesEstimate +
			(p.NumPointDeletions()-p.NumSizedDeletions)*(size/max(pairs, 1))
		overlapped := slices.DeleteFunc(slices.Clone(regions), func(r region) bool {
			return r.end <= string(table.Smallest.UserKey) || string(table.Largest.UserKey) < r.start
		})
		for _, r := range overlapped {
			c.garbage.spread(r.first, r.last, covered/uint64(len(overlapped)))
		}
		c.garbage.added.Notify()
	}
	return err
}

// compact is one round.
func (c *compactor) compact(ctx context.Context) error {
	c.round.Lock()
	defer c.round.Unlock()
	if err := c.measureRanges(); err != nil {
		return err
	}
	due, err := c.dueRegions()
	if err != nil {
		return err
	}
	for _, r := range due {
		// What was counted before this point is committed, so the compaction sees it.
		c.garbage.forget(r)
		if err := c.db.flush(); err != nil {
			return err
		}
		if err := c.db.pebble.Compact(ctx, []byte(r.start), []byte(r.end), false); err != nil {
			return err
		}
	}
	return nil
}

func (c *compactor) measureRanges() error {
	for _, r := range c.garbage.takeRanges() {
		size, err := c.db.diskBytes(r)
		if err != nil {
			return err
		}
		first, _ := counterOf([]byte(r.start))
		last := first
		if r.start[0] == prefixData {
			last = slotOf([]byte(r.end)) - 1
		}
		c.garbage.spread(first, last, size)
	}
	return nil
}

// dueRegions joins neighbours, because each compaction of a busy store flushes it.
func (c *compactor) dueRegions() (due []region, err error) {
	var total, joinedLive uint64
	for _, r := range regions {
		if deleted, _ := c.garbage.in(r); deleted == 0 {
			continue
		}
		size, live, err := c.measure(r)
		if err != nil {
			return nil, err
		}
		if (size-live)*garbageShare < size {
			continue
		}
		total += size
		if n := len(due) - 1; n >= 0 && due[n].end == r.start && joinedLive+live <= maxRewriteBytes {
			due[n].end, due[n].last, joinedLive = r.end, r.last, joinedLive+live
		} else {
			due, joinedLive = append(due, r), live
		}
	}
	if total < minGarbageBytes {
		return nil, nil
	}
	return due, nil
}

// measure returns what a region takes on disk, and how much of that is not known to be
// garbage. Overwritten values are not counted as garbage, so it also looks for a key.
func (c *compactor) measure(r region) (size, live uint64, err error) {
	size, err = c.db.diskBytes(r.keyRange)
	deleted, _ := c.garbage.in(r)
	if err != nil || deleted >= size {
		return size, 0, err
	}
	err = iterate(c.db.pebble, r.bounds(), func(it *pebble.Iterator) error {
		if it.First() {
			live = size - deleted
		}
		return nil
	})
	return size, live, err
}

// liveBytes returns what some slots take on disk without their garbage, or zero while
// that is not known.
func (c *compactor) liveBytes(ctx context.Context, slots span) (uint64, error) {
	if !receive(ctx, c.recounted) || !c.round.TryLock() {
		return 0, ctx.Err()
	}
	defer c.round.Unlock()
	r := dataRegion(slots.first, slots.last)
	if _, measured := c.garbage.in(r); !measured {
		return 0, nil
	}
	_, live, err := c.measure(r)
	return live, err
}

func (db *DB) diskBytes(r keyRange) (uint64, error) {
	return db.pebble.EstimateDiskUsage([]byte(r.start), []byte(r.end))
}
