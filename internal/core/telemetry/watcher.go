package telemetry

import (
	"iter"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/shard"
)

const (
	// watchPeriod is the time between the watcher's looks.
	watchPeriod = 10 * time.Millisecond
	// idleLooks is how many looks without a request or a sync send it to sleep.
	idleLooks = 100
	// looksPerUsage is how many looks share one system call for the process's use of processors.
	looksPerUsage = 10
	// longestCall is where the record of a state machine that never rests is cut.
	longestCall = time.Second
	// maxCalls bounds the state machines that it follows at once.
	maxCalls = 64
)

// A MachineCall is a goroutine that is in a state machine now.
type MachineCall struct {
	Shard  shard.ID
	Method string
	// Number differs from one call of the goroutine to the next.
	Number uint64
}

// The watcher looks at the process a hundred times a second while it has requests. It
// notes when it is itself late, and which state machines it finds at work twice in a row.
// So pauses and slow calls cost the requests no reading of the clock.
type watcher struct {
	recorder *Recorder
	signal   runq.Signal
	// stirred is set by work, and cleared by the watcher before it sleeps.
	stirred, awake atomic.Bool
	lastTick       time.Time // belongs to tick

	mu    sync.Mutex
	calls map[shard.ID]*watchedCall
}

type watchedCall struct {
	journal.Call
	looks int
	// The same call was found in the last streak looks, and Method in the longest streak.
	number          uint64
	streak, longest int
}

func (w *watcher) stir() {
	if !w.stirred.Load() {
		w.stirred.Store(true)
		w.signal.Notify()
	}
}

// tick finds the long pauses of a host whose watcher sleeps.
func (w *watcher) tick() {
	r := w.recorder
	now := r.clock()
	if late := now.Sub(w.lastTick) - r.config.Heartbeat; !w.lastTick.IsZero() && late >= r.config.Slow && !w.awake.Load() {
		r.journal.AddPause(journal.Pause{Interval: journal.Interval{Start: now.UnixNano() - Instant(late), End: now.UnixNano()}, Load: -1})
	}
	w.lastTick = now
	r.journal.Expire(now.UnixNano())
}

func (w *watcher) run(machines iter.Seq[MachineCall], stop <-chan struct{}) {
	for {
		select {
		case <-w.signal:
		case <-stop:
			return
		}
		w.awake.Store(true)
		for w.stirred.Swap(false) || w.following() {
			if !w.watch(machines, stop) {
				return
			}
		}
		w.awake.Store(false)
	}
}

// watch makes idleLooks looks, and reports false if it was stopped.
func (w *watcher) watch(machines iter.Seq[MachineCall], stop <-chan struct{}) bool {
	r := w.recorder
	last := r.clock()
	usage := usageSince{last, processTime()}
	timer := time.NewTimer(watchPeriod)
	defer timer.Stop()
	for look := range idleLooks {
		select {
		case <-timer.C:
		case <-stop:
			return false
		}
		timer.Reset(watchPeriod)
		now := r.clock()
		if late := now.Sub(last) - watchPeriod; late >= r.journal.Notable() {
			r.journal.AddPause(journal.Pause{Interval: journal.Interval{Start: now.UnixNano() - Instant(late), End: now.UnixNano()}, Load: usage.load(now)})
		} else if look%looksPerUsage == looksPerUsage-1 {
			usage.load(now)
		}
		last = now
		w.look(machines, now.UnixNano())
	}
	return true
}

// A usageSince is the processor time that the process had used at some moment.
type usageSince struct {
	at   time.Time
	used time.Duration
}

// load returns a [journal.Pause]'s Load since that moment, and moves the moment to now.
func (u *usageSince) load(now time.Time) float32 {
	before := *u
	if *u = (usageSince{now, processTime()}); u.used < 0 {
		return -1
	}
	return float32(u.used-before.used) / float32(max(1, now.Sub(before.at))) / float32(runtime.GOMAXPROCS(0))
}

func (w *watcher) look(machines iter.Seq[MachineCall], now Instant) {
	w.mu.Lock()
	defer w.mu.Unlock()
	// A call began and ended, on average, half a period from the looks that found it.
	from, until := now-Instant(watchPeriod/2), now+Instant(watchPeriod/2)
	for m := range machines {
		c := w.calls[m.Shard]
		if c == nil && len(w.calls) < maxCalls {
			c = &watchedCall{Call: journal.Call{Interval: journal.Interval{Start: from}, Shard: m.Shard}}
			w.calls[m.Shard] = c
		}
		if c == nil || c.End == until {
			continue
		}
		if c.End, c.looks = until, c.looks+1; c.number != m.Number {
			c.number, c.streak = m.Number, 0
		}
		if c.streak++; c.streak > c.longest {
			c.Method, c.longest = m.Method, c.streak
		}
	}
	for id, c := range w.calls {
		switch {
		case c.End != until:
			if delete(w.calls, id); c.looks > 1 {
				w.recorder.journal.AddCall(c.Call)
			}
		case c.Duration() >= longestCall:
			w.recorder.journal.AddCall(c.Call)
			c.Start, c.looks, c.streak, c.longest = until, 1, 0, 0
		}
	}
}

func (w *watcher) following() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.calls) > 0
}

// appendCalls appends the calls that have yet to end.
func (w *watcher) appendCalls(list []journal.Call) []journal.Call {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, c := range w.calls {
		if c.looks > 1 {
			list = append(list, c.Call)
		}
	}
	return list
}
