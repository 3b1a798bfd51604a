package engine

import (
	"slices"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
)

const (
	// A stuck leader waits this long before it hands over. Its followers apply an
	// entry later than it does, and this gives them time to say if they hang too.
	handOverDelayTicks = raft.ElectionTicks
	// handOverRestTicks is the time between attempts, since one that fails stops
	// writes for an election timeout.
	handOverRestTicks = 4 * raft.ElectionTicks
	// noticeTicks is how often a stuck or failed replica tells the other members, and
	// noticeRounds for how many such intervals they believe it.
	noticeTicks, noticeRounds = raft.ElectionTicks, 3
	// failureNoticesPerTick lengthens the interval when very many replicas have failed.
	failureNoticesPerTick = 256
)

// hangs is what the engine keeps of the watchdog's findings between ticks.
type hangs struct {
	// found is set if the last tick found any. It belongs to Tick.
	found bool
	// spares is how many goroutines each pool should have beyond its usual number.
	spares [replica.Pools]atomic.Int32
}

// tickWatchdog tells each worker which of its state machines are stuck.
func (e *Engine) tickWatchdog() {
	all, spares := e.shared.Watchdog.Tick()
	e.shared.ExcuseBacklogs(all)
	for pool, n := range spares {
		e.hangs.spares[pool].Store(int32(n))
	}
	if len(all) > 0 || e.hangs.found {
		e.tellWorkers(func(w *worker) { w.health.noteHangs(all) })
	}
	e.hangs.found = len(all) > 0
}

// HangsWhileStopping returns the calls into state machines that are stuck. Once the
// engine has stopped, it takes the place of Tick, and must be called as often.
func (e *Engine) HangsWhileStopping() []replica.Hang {
	all, _ := e.shared.Watchdog.Tick()
	return all
}

// health is a worker's replicas whose state machines are stuck or have failed.
type health struct {
	w *worker
	// stuck also holds those that have lately recovered.
	stuck  []*stuckReplica
	failed []*managedReplica
	// nextFailed is the first of failed that has yet to send a notice in this round,
	// which may end at the tick nextRound.
	nextFailed int
	nextRound  uint64
}

type stuckReplica struct {
	*managedReplica
	recovered bool
	// These are the ticks at which each step is next due.
	notify, handOver, rejoin uint64
}

// noteHangs takes all of the host's hangs, and acts on those of this worker's shards.
func (h *health) noteHangs(all []replica.Hang) {
	current := make(map[*managedReplica]*replica.Hang)
	for i := range all {
		hang := &all[i]
		if h.w.engine.workerFor(hang.Shard) != h.w {
			continue
		}
		h.w.sends.reclaim(hang)
		m := h.w.replicas.loaded[hang.Shard]
		if m == nil || !m.Owns(hang) || !m.Running() {
			m = nil
			if hang.New {
				h.w.engine.config.Logger.Error("the state machine of a stopped replica is stuck", "shard", hang.Shard, "in", hang.Method)
			}
		} else if current[m] == nil || hang.Blocking {
			current[m] = hang
		}
		if hang.Blocking && (m == nil || !m.Leading()) {
			h.w.router.recallFromMachine(hang)
		}
	}
	h.stuck = slices.DeleteFunc(h.stuck, func(s *stuckReplica) bool {
		switch hang := current[s.managedReplica]; {
		case s.recovered:
			return hang != nil // it starts afresh below
		case hang == nil:
			s.recovered, s.rejoin = true, h.w.ticks+(noticeRounds+1)*noticeTicks
			s.SetHang(nil)
		}
		return false
	})
	for i := range all {
		m := h.w.replicas.loaded[all[i].Shard]
		if current[m] != &all[i] {
			continue
		}
		if m.Health(h.w.self) == codec.Healthy {
			h.stuck = append(h.stuck, &stuckReplica{managedReplica: m, handOver: h.w.ticks + handOverDelayTicks})
		}
		m.SetHang(&all[i])
	}
}

func (h *health) tick() {
	h.stuck = slices.DeleteFunc(h.stuck, func(s *stuckReplica) bool { return !s.tick(h.w) })
	if h.nextFailed == len(h.failed) && h.w.ticks >= h.nextRound {
		h.failed = slices.DeleteFunc(h.failed, func(m *managedReplica) bool { return m.gone })
		h.nextFailed, h.nextRound = 0, h.w.ticks+noticeTicks
	}
	round := noticeTicks + len(h.failed)/failureNoticesPerTick
	for end := min(h.nextFailed+failureNoticesPerTick, len(h.failed)); h.nextFailed < end; h.nextFailed++ {
		if m := h.failed[h.nextFailed]; !m.gone {
			m.SendHealth(noticeRounds * round)
		}
	}
}

// tick reports whether the member needs more ticks.
func (s *stuckReplica) tick(w *worker) bool {
	if s.recovered {
		// By then its notices have expired. Its leader may be asleep, and must wake to
		// see that it can hand leadership back.
		if w.ticks >= s.rejoin && w.replicas.has(s.id) {
			w.waker.wake(w.replicas.get(s.id))
		}
		return w.ticks < s.rejoin
	}
	if !s.Running() {
		return false
	}
	if w.ticks >= s.notify {
		s.notify = w.ticks + noticeTicks
		s.SendHealth(noticeRounds * noticeTicks)
	}
	if w.ticks >= s.handOver && s.HandOver(0) {
		s.handOver = w.ticks + handOverRestTicks
		w.touch(s.managedReplica)
	}
	return true
}

// recallFromMachine sends elsewhere this host's calls that wait behind a hang. Calls
// from other hosts follow the new leader, or time out and are tried again.
//
// The query that is itself the hang is left to wait. It may only be slow, and if it
// never returns it would stop each replica that it was sent to.
func (r *router) recallFromMachine(hang *replica.Hang) {
	rt := r.byShard[hang.Shard]
	if rt == nil {
		return
	}
	rt.each(func(c *Call) {
		if c.target == r.w.self && c.attemptOp.NeedsMachine() && r.attempts.token(c.slot) != hang.Query {
			r.recallAttempt(c)
		}
	})
}
