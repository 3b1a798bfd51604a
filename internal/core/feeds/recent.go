package feeds

import (
	"slices"
	"sort"
	"unsafe"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/base/feedfmt"
	"github.com/rafthost/raft-host/shard"
)

const (
	// maxRecentBytes bounds the events that all of a host's tails keep. A watcher that is
	// further behind reads its shard's history.
	maxRecentBytes = 32 << 20
	eventBytes     = int(unsafe.Sizeof(feed.Event{}))

	// A batch ends with the command that takes it past batchBytes, or within one at maxBatchBytes.
	batchBytes, maxBatchBytes = 256 << 10, 4 << 20
)

// recent is the end of a shard's history, from start to its tail's position. Watchers read
// parts of events without a lock, so those are never changed in place.
type recent struct {
	start  feedfmt.Position
	events []feed.Event
	splits []feedfmt.Record
	bytes  int
}

// add returns the memory that the record takes.
func (r *recent) add(id shard.ID, record *feedfmt.Record, size int) int {
	if record.Kind == feedfmt.Split {
		r.splits = append(r.splits, *record)
	} else {
		r.events = append(r.events, eventOf(id, record))
	}
	r.bytes += size + eventBytes
	return size + eventBytes
}

// clear returns the memory that it frees.
func (r *recent) clear(at feedfmt.Position) (freed int) {
	freed, *r = r.bytes, recent{start: at}
	return freed
}

// after counts the events up to an offset.
func (r *recent) after(offset uint64) int {
	return sort.Search(len(r.events), func(i int) bool { return r.events[i].Place.Offset > offset })
}

// dropHalf returns the memory that it frees.
func (r *recent) dropHalf(at feedfmt.Position) (freed int) {
	n := r.after(r.start.Offset+(at.Offset-r.start.Offset)/2) + 1
	if n >= len(r.events) {
		return r.clear(at)
	}
	start := feedfmt.Position(r.events[n-1].Place.Position)
	freed = int(start.Offset-r.start.Offset) + n*eventBytes
	r.start, r.events, r.bytes = start, slices.Clone(r.events[n:]), r.bytes-freed
	r.splits = slices.DeleteFunc(r.splits, func(s feedfmt.Record) bool { return s.End.Offset <= start.Offset })
	return freed
}

// trimRecent takes from the tails that hold most, so that one slow watcher cannot crowd out others.
func (h *Hub) trimRecent() {
	for h.recentBytes > maxRecentBytes {
		var largest *tail
		for _, t := range h.tails {
			if largest == nil || t.recent.bytes > largest.recent.bytes {
				largest = t
			}
		}
		h.recentBytes -= largest.recent.dropHalf(largest.at)
	}
}

// A span is a run of a history's events, whatever their keys.
type span struct {
	events  []feed.Event
	end     feedfmt.Position
	partial bool
	// split is the record at its end, if that is one.
	split *feedfmt.Record
}

// read returns what follows a position, which is from start up to but not including at.
// It ends within a command only before an event of the keys.
func (r *recent) read(from, at feedfmt.Position, keys feed.Range) span {
	s := span{events: r.events[r.after(from.Offset):], end: at}
	if i := slices.IndexFunc(r.splits, func(s feedfmt.Record) bool { return s.End.Offset > from.Offset }); i >= 0 {
		s.split = new(r.splits[i])
		s.end, s.events = s.split.End, s.events[:r.after(s.split.End.Offset)-r.after(from.Offset)]
	}
	for n := max(r.after(from.Offset+batchBytes)-r.after(from.Offset), 1); n < len(s.events); n++ {
		last, next := s.events[n-1].Place, s.events[n].Place
		if last.Check != next.Check || next.Offset-from.Offset > maxBatchBytes && isOf(&s.events[n], keys) {
			return span{events: s.events[:n], end: feedfmt.Position(last.Position), partial: last.Check == next.Check}
		}
	}
	return s
}
