package engine

import (
	"sync"

	"github.com/rafthost/raft-host/internal/core/raft"
)

// After a collection the host itself needs none of the old segments. It keeps those
// that hold entries which a lagging member lacks, within Config.CatchUpBytes, and looks
// again once in each election timeout.

// freeSpaceShare is how many times the kept segments must fit in the disk's free space.
// So they shrink as the disk fills, and are never what fills it.
const freeSpaceShare = 4

func (e *Engine) tickRelease(first uint64) {
	if c := &e.collector; first < c.cut.Load() && e.ticks%raft.ElectionTicks == 0 {
		c.running.Store(true)
		e.releaseSegments()
	}
}

// releaseSegments frees the collected segments that are not needed or do not fit, and
// then lets the next collection begin.
func (e *Engine) releaseSegments() {
	e.shared.Jobs.Push(func() {
		cut, room := e.collector.cut.Load(), e.config.CatchUpBytes
		if room > 0 && e.config.FreeBytes != nil {
			if free, err := e.config.FreeBytes(); err == nil {
				room = min(room, free/freeSpaceShare)
			}
		}
		e.oldestNeeded(e.log.wal.OldestWithin(room, cut), cut, func(keep uint64) {
			e.shared.Jobs.Push(func() {
				if err := e.log.wal.Release(keep); err != nil {
					e.config.Logger.Warn("cannot release old log segments", "error", err)
				}
				e.collector.running.Store(false)
			})
		})
	})
}

// oldestNeeded has every replica give up its entries before one segment. It calls done
// with the oldest segment that any of them still needs, or at most with cut.
func (e *Engine) oldestNeeded(giveUpBefore, cut uint64, done func(segment uint64)) {
	var mu sync.Mutex
	oldest, left := cut, len(e.workers)
	e.tellWorkers(func(w *worker) {
		needed := cut
		for _, m := range w.all {
			if segment := m.OldestSegment(giveUpBefore); segment != 0 {
				needed = min(needed, segment)
			}
		}
		mu.Lock()
		defer mu.Unlock()
		oldest = min(oldest, needed)
		if left--; left == 0 {
			done(oldest)
		}
	})
}
