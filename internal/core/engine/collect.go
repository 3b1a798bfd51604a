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
	// firstKept is the first segment that the last collection left in use.
	firstKept atomic.Uint64
	left      atomic.Int32 // the workers that are still sweeping
	// liveBytes is what the last collection had to write. The log may grow by
	// twice that besides Config.LogBytes, so that copying is a bounded share of
	// all writing, however much state there is.
	liveBytes atomic.Int64
	// lastExtent is the log as it was up to quietTicks ago.
	lastExtent wal.Extent
}

const (
	// checkpointsPerTick keeps a collection from crowding out requests and heartbeats.
	checkpointsPerTick = 4000
	// sweepWindow bounds a worker's checkpoints in progress, each of which may
	// hold a view of a state machine.
	sweepWindow = 256
	// sweepRetryTicks is when a checkpoint that has not come is asked for again.
	sweepRetryTicks = 2 * raft.ElectionTicks
	// copyTicks is when a replica's records are copied without its help.
	copyTicks = 30 * raft.ElectionTicks
	// A log is quiet if it has grown by under one part in quietShare of Config.LogBytes
	// in quietTicks.
	quietTicks, quietShare = 20 * raft.ElectionTicks, 64
)

func (e *Engine) tickCollector() {
	c, extent := &e.collector, e.log.wal.Extent()
	allowed := e.config.LogBytes
	if e.ticks%quietTicks == 0 {
		// A quiet log would otherwise hold deleted data, and its spare segments, for good.
		if extent.Current == c.lastExtent.Current && extent.Bytes-c.lastExtent.Bytes < allowed/quietShare {
			allowed /= 8
			e.dropSpareSegments()
		}
		c.lastExtent = extent
	}
	if c.running.Load() {
		return
	}
	firstKept := max(extent.First, c.firstKept.Load())
	if firstKept == extent.Current || extent.Bytes-e.log.wal.BytesBefore(firstKept) < allowed+2*c.liveBytes.Load() {
		e.tickRelease(extent.First)
		return
	}
	c.running.Store(true)
	c.left.Store(int32(len(e.workers)))
	c.liveBytes.Store(0)
	for _, w := range e.workers {
		w.inbox.post(func() { w.sweep.begin(extent.Current) })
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

func (e *Engine) finishSweep(firstKept uint64, liveBytes int64) {
	c := &e.collector
	c.liveBytes.Add(liveBytes)
	if c.left.Add(-1) > 0 {
		return
	}
	c.firstKept.Store(firstKept)
	e.releaseSegments()
}

// A sweep is one worker's part of a collection.
type sweep struct {
	w *worker
	// allowance is how many more checkpoints may be asked for in this tick.
	allowance int
	// firstKept is the first segment that stays, or zero when there is no sweep.
	firstKept  uint64
	tombstones []shard.ID
	todo       []shard.ID
	// asked holds the replicas that were asked for a checkpoint. Those that have
	// yet to store one are marked awaitsCheckpoint, and pending counts them.
	asked     []*managedReplica
	pending   int
	ticks     int
	copying   bool
	liveBytes int64
}

func (s *sweep) begin(firstKept uint64) {
	s.firstKept, s.todo, s.tombstones = firstKept, s.w.replicas.ids(), slices.Sorted(maps.Keys(s.w.replicas.tombstones))
}

func (s *sweep) run() {
	if s.firstKept == 0 {
		return
	}
	for ; len(s.tombstones) > 0 && s.allowance > 0; s.tombstones = s.tombstones[1:] {
		id := s.tombstones[0]
		if t := s.w.replicas.tombstones[id]; t != nil && t.checkpointSegment < s.firstKept {
			s.liveBytes += s.w.replicas.storeTombstone(id, t, nil)
			s.allowance--
		}
	}
	for ; len(s.todo) > 0 && s.allowance > 0 && s.pending < sweepWindow; s.todo = s.todo[1:] {
		if u := s.w.replicas.unloaded.find(s.todo[0]); u != nil && (u.checkpointSegment >= s.firstKept || s.copyPacked(u)) {
			continue
		}
		if m := s.w.replicas.get(s.todo[0]); m != nil && m.checkpointSegment < s.firstKept {
			m.awaitsCheckpoint, s.asked = true, append(s.asked, m)
			s.pending++
			s.allowance--
			m.Checkpoint()
		}
	}
	if len(s.tombstones)+len(s.todo)+s.pending == 0 && !s.copying {
		firstKept, liveBytes := s.firstKept, s.liveBytes
		*s = sweep{w: s.w, allowance: s.allowance}
		// A replica that was added in this turn has yet to record the checkpoint
		// that takes over from its shard's tombstone.
		s.w.flush()
		s.w.log.afterSync(func() { s.w.engine.finishSweep(firstKept, liveBytes) })
	}
}

// copyPacked stores an unloaded replica's records again, and reports whether they will do.
func (s *sweep) copyPacked(u *unloadedReplica) bool {
	records := u.Records()
	if records == nil {
		return false
	}
	s.w.log.addEncoded(records)
	u.checkpointSegment = s.w.engine.log.wal.Extent().Current
	s.liveBytes += int64(len(records))
	s.allowance--
	return true
}

// noteCheckpoint notes that a replica no longer needs the old segments.
func (s *sweep) noteCheckpoint(m *managedReplica, bytes int64) {
	if m.awaitsCheckpoint {
		m.awaitsCheckpoint = false
		s.pending--
		s.liveBytes += bytes
	}
}

func (s *sweep) tick() {
	s.allowance = checkpointsPerTick/s.w.engine.config.Workers + 1
	if s.firstKept == 0 {
		return
	}
	s.ticks++
	s.asked = slices.DeleteFunc(s.asked, func(m *managedReplica) bool { return !m.awaitsCheckpoint })
	var stuck []*managedReplica
	for _, m := range s.asked {
		// A replay that is merely long is awaited, since a copy holds all its log in memory.
		if !m.Running() || s.ticks%copyTicks == 0 && (!m.Replaying() || m.Blocked()) {
			stuck = append(stuck, m)
		} else if s.ticks%sweepRetryTicks == 0 {
			m.Checkpoint()
		}
	}
	if len(stuck) > 0 && !s.copying {
		s.copyFromLog(stuck)
	}
}

// copyFromLog reads some replicas' records back from the log and stores them anew,
// so that a failed or stuck state machine does not pin the log of all.
func (s *sweep) copyFromLog(stuck []*managedReplica) {
	e, wanted, found := s.w.engine, make(map[shard.ID]bool), replayed{}
	for _, m := range stuck {
		wanted[m.id] = true
	}
	finish := func(err error) {
		s.copying = false
		if err != nil {
			e.Stop(err)
			return
		}
		for _, m := range stuck {
			if stored := found[m.id]; m.awaitsCheckpoint && stored != nil {
				m.CheckpointFromLog(&stored.Stored)
			}
		}
	}
	s.copying = true
	s.w.log.afterSync(func() {
		e.shared.Jobs.Push(func() {
			err := e.log.wal.Scan(found.fold(func(id shard.ID) bool { return wanted[id] }, math.MaxInt64))
			s.w.inbox.post(func() { finish(err) })
		})
	})
}
