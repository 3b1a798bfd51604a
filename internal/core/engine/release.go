package engine

import (
	"github.com/rafthost/raft-host/internal/core/raft"
)

// After a collection the host itself needs none of the old segments. It keeps those
// that hold entries which a lagging member lacks, within Config.CatchUpBytes, and looks
// again once in each election timeout.

// freeSpaceShare is how many times the kept segments must fit in the disk's free space.
// So they shrink as the disk fills, and are never what fills it.
const freeSpaceShare = 4

func (e *Engine) tickRelease(first uint64) {
	if c := &e.collector; first < c.firstKept.Load() && e.ticks%raft.ElectionTicks == 0 {
		c.running.Store(true)
		e.releaseSegments()
	}
}

// releaseSegments frees the collected segments that are not needed or do not fit, and
// then lets the next collection begin.
func (e *Engine) releaseSegments() {
	e.shared.Jobs.Push(func() {
		firstKept, room := e.collector.firstKept.Load(), e.config.CatchUpBytes
		if room > 0 && e.config.FreeBytes != nil {
			if free, err := e.config.FreeBytes(); err == nil {
				room = min(room, free/freeSpaceShare)
			}
		}
		e.oldestNeeded(e.log.wal.OldestWithin(room, firstKept), firstKept, func(keep uint64) {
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
// with the oldest segment that any of them still needs, or at most with firstKept.
func (e *Engine) oldestNeeded(giveUpBefore, firstKept uint64, done func(segment uint64)) {
	oldest := firstKept
	e.askWorkers(func(w *worker) {
		for _, m := range w.replicas.all {
			if segment := m.OldestSegment(giveUpBefore); segment != 0 {
				oldest = min(oldest, segment)
			}
		}
	}, func() { done(oldest) })
}
