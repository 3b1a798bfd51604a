package engine

import (
	"maps"
	"math"
	"slices"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/wal"
	"github.com/rafthost/raft-host/shard"
)

// A collection frees the log's old segments. Every replica and tombstone whose
// latest checkpoint lies in one writes a new one, and then nothing needs them.
// Shards sleep on through it, and no other host is involved.
type collector struct {
	running atomic.Bool
	// cut is the first segment that the last collection left in use.
	cut  atomic.Uint64
	left atomic.Int32 // the workers that are still sweeping
	// liveBytes is what the last collection had to write. The log may grow by
	// twice that besides Config.LogBytes, so that copying is a bounded share of
	// all writing, however much state there is.
	liveBytes atomic.Int64
	// lastLook is the log as it was up to quietTicks ago.
	lastLook wal.Extent
}

const (
	// sweepWindow bounds a worker's checkpoints in progress, each of which may
	// hold a view of a state machine.
	sweepWindow = 256
	// sweepRetryTicks is when a checkpoint that has not come is asked for again.
	sweepRetryTicks = 2 * raft.ElectionTicks
	// salvageTicks is when a replica's records are copied without its help.
	salvageTicks = 30 * raft.ElectionTicks
	// A log is quiet if it has grown by under one part in quietShare of Config.LogBytes
	// in quietTicks.
	quietTicks, quietShare = 20 * raft.ElectionTicks, 64
)

func (e *Engine) tickCollector() {
	c, extent := &e.collector, e.log.wal.Extent()
	allowed := e.config.LogBytes
	if e.ticks%quietTicks == 0 {
		// A quiet log would otherwise hold deleted data, and its spare segments, for good.
		if extent.Current == c.lastLook.Current && extent.Bytes-c.lastLook.Bytes < allowed/quietShare {
			allowed /= 8
			e.dropSpareSegments()
		}
		c.lastLook = extent
	}
	if c.running.Load() {
		return
	}
	cut := max(extent.First, c.cut.Load())
	if cut == extent.Current || extent.Bytes-e.log.wal.BytesBefore(cut) < allowed+2*c.liveBytes.Load() {
		e.tickRelease(extent.First)
		return
	}
	c.running.Store(true)
	c.left.Store(int32(len(e.workers)))
	c.liveBytes.Store(0)
	for _, w := range e.workers {
		w.inbox.post(func() { w.beginSweep(extent.Current) })
	}
}

func (e *Engine) dropSpareSegments() {
	if !e.log.wal.HasSpares() {
		return
	}
	e.shared.Jobs.Push(func() {
		if err := e.log.wal.DropSpares(); err != nil {
			e.config.Logger.Warn("cannot remove spare log segments", "error", err)
		}
	})
}

func (e *Engine) finishSweep(cut uint64, liveBytes int64) {
	c := &e.collector
	c.liveBytes.Add(liveBytes)
	if c.left.Add(-1) > 0 {
		return
	}
	c.cut.Store(cut)
	e.releaseSegments()
}

// A sweep is one worker's part of a collection.
type sweep struct {
	// cut is the first segment that stays, or zero when there is no sweep.
	cut        uint64
	tombstones []shard.ID
	todo       []*member
	// asked holds the members that were asked for a checkpoint. Those that have
	// yet to store one are marked swept, and pending counts them.
	asked     []*member
	pending   int
	ticks     int
	salvaging bool
	liveBytes int64
}

func (w *worker) beginSweep(cut uint64) {
	w.sweep = sweep{cut: cut, todo: slices.Clone(w.all), tombstones: slices.Sorted(maps.Keys(w.tombstones))}
}

func (w *worker) continueSweep() {
	s, allowance := &w.sweep, &w.pacing.checkpoints
	if s.cut == 0 {
		return
	}
	for ; len(s.tombstones) > 0 && *allowance > 0; s.tombstones = s.tombstones[1:] {
		id := s.tombstones[0]
		if t := w.tombstones[id]; t != nil && t.home < s.cut {
			s.liveBytes += w.storeTombstone(id, t, nil)
			*allowance--
		}
	}
	for ; len(s.todo) > 0 && *allowance > 0 && s.pending < sweepWindow; s.todo = s.todo[1:] {
		if m := s.todo[0]; !m.gone && m.home < s.cut {
			m.swept, s.asked = true, append(s.asked, m)
			s.pending++
			*allowance--
			m.Checkpoint()
		}
	}
	if len(s.tombstones)+len(s.todo)+s.pending == 0 && !s.salvaging {
		cut, liveBytes := s.cut, s.liveBytes
		*s = sweep{}
		// A replica that was added in this turn has yet to record the checkpoint
		// that takes over from its shard's tombstone.
		w.flush()
		w.afterSync(func() { w.engine.finishSweep(cut, liveBytes) })
	}
}

// rehomed notes that a member no longer needs the old segments.
func (w *worker) rehomed(m *member, bytes int64) {
	if m.swept {
		m.swept = false
		w.sweep.pending--
		w.sweep.liveBytes += bytes
	}
}

func (w *worker) tickSweep() {
	s := &w.sweep
	if s.cut == 0 {
		return
	}
	s.ticks++
	s.asked = slices.DeleteFunc(s.asked, func(m *member) bool { return !m.swept })
	var stuck []*member
	for _, m := range s.asked {
		// A replay that is merely long is awaited, since a salvage holds all its log in memory.
		if !m.Running() || s.ticks%salvageTicks == 0 && (!m.Replaying() || m.Blocked()) {
			stuck = append(stuck, m)
		} else if s.ticks%sweepRetryTicks == 0 {
			m.Checkpoint()
		}
	}
	if len(stuck) > 0 && !s.salvaging {
		w.salvage(stuck)
	}
}

// salvage reads some replicas' records back from the log and stores them anew,
// so that a failed or stuck state machine does not pin the log of all.
func (w *worker) salvage(stuck []*member) {
	e, wanted, found := w.engine, make(map[shard.ID]bool), replayed{}
	for _, m := range stuck {
		wanted[m.id] = true
	}
	finish := func(err error) {
		w.sweep.salvaging = false
		if err != nil {
			e.Stop(err)
			return
		}
		for _, m := range stuck {
			if s := found[m.id]; m.swept && s != nil {
				m.CheckpointFromLog(&s.Stored)
			}
		}
	}
	w.sweep.salvaging = true
	w.afterSync(func() {
		e.shared.Jobs.Push(func() {
			err := e.log.wal.Scan(found.fold(func(id shard.ID) bool { return wanted[id] }, math.MaxInt64))
			w.inbox.post(func() { finish(err) })
		})
	})
}
