package pebbledb

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/base/runq"
)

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
	// maxRewriteBytes bounds the live data that is compacted at once,
	// because a compaction writes its output before it frees its input.
	maxRewriteBytes = 256 << 20
)

// A compactor gives the space of deleted data back to the disk. It has no timer
// while nothing is deleted.
type compactor struct {
	db      *DB
	layout  Layout
	garbage garbage
	// round is held during a round, when the counters leave out what it is compacting.
	round sync.Mutex
	// statsLoaded is closed by Pebble, and recounted once garbage has used those statistics.
	statsLoaded, recounted chan struct{}

	cancel  context.CancelFunc
	running sync.WaitGroup
}

func newCompactor(db *DB, layout Layout) *compactor {
	c := &compactor{db: db, layout: layout, statsLoaded: make(chan struct{}), recounted: make(chan struct{})}
	c.garbage.ranges, c.garbage.added = map[KeyRange]bool{}, runq.NewSignal()
	c.garbage.bytes = make([]int64, layout.Regions[len(layout.Regions)-1].Last+1)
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
	// Pebble announces the statistics just before it stores the last of them, under a lock that
	// SSTables does not take. Metrics takes it, and so returns only once they are stored.
	c.db.Pebble.Metrics()
	levels, err := c.db.Pebble.SSTables(pebble.WithProperties())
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
		overlapped := slices.DeleteFunc(slices.Clone(c.layout.Regions), func(r Region) bool {
			return r.End <= string(table.Smallest.UserKey) || string(table.Largest.UserKey) < r.Start
		})
		for _, r := range overlapped {
			c.garbage.spread(r.First, r.Last, covered/uint64(len(overlapped)))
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
		c.garbage.forget(r.Region)
		if err := c.db.Flush(); err != nil {
			return err
		}
		if err := c.rewrite(ctx, r); err != nil {
			return err
		}
	}
	return nil
}

// A dueRegion is one that is to be compacted.
type dueRegion struct {
	Region
	live uint64
}

// rewrite compacts a region, in pieces if it has much live data.
func (c *compactor) rewrite(ctx context.Context, r dueRegion) error {
	pieces := []KeyRange{r.KeyRange}
	if r.live > maxRewriteBytes {
		levels, err := c.db.Pebble.SSTables(pebble.WithKeyRangeFilter([]byte(r.Start), []byte(r.End)))
		if err != nil {
			return err
		}
		pieces = cutAtTables(r.KeyRange, slices.Concat(levels...))
	}
	for _, p := range pieces {
		if err := c.db.Pebble.Compact(ctx, []byte(p.Start), []byte(p.End), false); err != nil {
			return err
		}
	}
	return nil
}

// cutAtTables divides a range into pieces that each have about maxRewriteBytes of its tables.
func cutAtTables(r KeyRange, tables []pebble.SSTableInfo) (pieces []KeyRange) {
	slices.SortFunc(tables, func(a, b pebble.SSTableInfo) int { return bytes.Compare(a.Smallest.UserKey, b.Smallest.UserKey) })
	var size uint64
	for _, table := range tables {
		if first := string(table.Smallest.UserKey); size >= maxRewriteBytes && r.Start < first && first < r.End {
			pieces, r.Start, size = append(pieces, KeyRange{r.Start, first}), first, 0
		}
		size += table.Size
	}
	return append(pieces, r)
}

func (c *compactor) measureRanges() error {
	for _, r := range c.garbage.takeRanges() {
		size, err := c.db.DiskBytes(r)
		if err != nil {
			return err
		}
		first, _ := c.layout.Counter([]byte(r.Start))
		c.garbage.spread(first, c.layout.LastCounter(r), size)
	}
	return nil
}

// dueRegions joins neighbours, because each compaction of a busy store flushes it.
func (c *compactor) dueRegions() (due []dueRegion, err error) {
	var total uint64
	for _, r := range c.layout.Regions {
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
		if n := len(due) - 1; n >= 0 && due[n].End == r.Start && due[n].live+live <= maxRewriteBytes {
			due[n].End, due[n].Last, due[n].live = r.End, r.Last, due[n].live+live
		} else {
			due = append(due, dueRegion{r, live})
		}
	}
	if total < minGarbageBytes {
		return nil, nil
	}
	return due, nil
}

// measure returns what a region takes on disk, and how much of that is not known to be
// garbage. Overwritten values are not counted as garbage, so it also looks for a key.
func (c *compactor) measure(r Region) (size, live uint64, err error) {
	size, err = c.db.DiskBytes(r.KeyRange)
	deleted, _ := c.garbage.in(r)
	if err != nil || deleted >= size {
		return size, 0, err
	}
	err = Iterate(c.db.Pebble, r.Bounds(), func(it *pebble.Iterator) error {
		if it.First() {
			live = size - deleted
		}
		return nil
	})
	return size, live, err
}

// LiveBytes returns what the keys of some counters take on disk without their garbage,
// or zero while that is not known.
func (db *DB) LiveBytes(ctx context.Context, r Region) (uint64, error) {
	c := db.compactor
	if !receive(ctx, c.recounted) || !c.round.TryLock() {
		return 0, ctx.Err()
	}
	defer c.round.Unlock()
	if _, measured := c.garbage.in(r); !measured {
		return 0, nil
	}
	_, live, err := c.measure(r)
	return live, err
}

// Counted is closed once the garbage from before the database was opened is counted.
func (db *DB) Counted() <-chan struct{} { return db.compactor.recounted }
