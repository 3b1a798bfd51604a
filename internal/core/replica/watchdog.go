package replica

import (
	"sync"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// A Pool is one of the sets of goroutines that run the application's code.
type Pool uint8

// The pools, which take their work from the queues of [Shared].
const (
	JobPool Pool = iota
	ApplyPool
	SendPool
	ReadPool
	Pools // how many there are
)

// A call is stuck when it has made no progress for one of these times. Calls whose
// length depends on the size of the state get the longer one. A mistake costs a
// change of leader, and never safety.
const (
	StuckTicks     = 3 * raft.ElectionTicks
	longStuckTicks = 30 * raft.ElectionTicks
)

// A method is a kind of call into the application.
type method uint8

const (
	noMethod method = iota // the host's own code is running
	methodApply
	methodQuery
	methodCommit
	methodSnapshot
	methodOpen
	methodRestore
	methodSplit
	methodDestroy
	methodClose
	methodSync
	methodWriteSnapshot
	methodCloseSnapshot
	methodView
	methodQueryView
	methodCloseView
)

var methods = [...]struct {
	name       string
	stuckTicks int
	// concurrent is set for the calls beside which the machine goes on.
	concurrent bool
}{
	methodApply:         {"Apply", StuckTicks, false},
	methodQuery:         {"Query", StuckTicks, false},
	methodCommit:        {"Commit", StuckTicks, false},
	methodSnapshot:      {"Snapshot", StuckTicks, false},
	methodOpen:          {"its factory or Reserve", StuckTicks, false},
	methodRestore:       {"Restore", longStuckTicks, false},
	methodSplit:         {"Split", longStuckTicks, false},
	methodDestroy:       {"Destroy", longStuckTicks, false},
	methodClose:         {"Close", longStuckTicks, false},
	methodSync:          {"Sync", longStuckTicks, true},
	methodWriteSnapshot: {"a snapshot's WriteTo", longStuckTicks, true},
	methodCloseSnapshot: {"a snapshot's Close", longStuckTicks, true},
	methodView:          {"View", StuckTicks, false},
	methodQueryView:     {"a view's Query", longStuckTicks, true},
	methodCloseView:     {"a view's Close", longStuckTicks, true},
}

// heldTicks is how long a call keeps a pool's goroutine without progress before the
// pool should make up for it. Jobs and sends are expected to be slow, and their
// number bounds the memory in use, so they are given longer.
var heldTicks = [Pools]int{
	ApplyPool: raft.ElectionTicks, ReadPool: raft.ElectionTicks, JobPool: 10 * raft.ElectionTicks, SendPool: 10 * raft.ElectionTicks,
}

// maxSpares bounds what a pool grows by. A call that waits for a stalled disk holds a
// thread, and Go ends a process that has 10,000 of those.
const maxSpares = 2048

// A callMonitor shows the watchdog what one goroutine is doing in a state machine.
type callMonitor struct {
	machine atomic.Pointer[Machine]
	pool    Pool
	// state is the method in the low byte, and above it a count that rises with
	// each sign of progress.
	state atomic.Uint64
	// query is the token of the query that is running, if its caller is on this host.
	query atomic.Uint64

	// The watchdog's mutex guards the rest.
	position int
	seen     uint64
	ticks    int // for which state has equalled seen
}

// enter notes that a call begins. A nil monitor ignores it.
func (w *callMonitor) enter(m method) {
	if w != nil {
		w.state.Store((w.state.Load()>>8+1)<<8 | uint64(m))
	}
}

// A monitoredReader counts each read as progress.
type monitoredReader struct {
	byteReader
	monitor *callMonitor
}

func (r monitoredReader) Read(p []byte) (int, error) {
	r.monitor.state.Add(1 << 8)
	return r.byteReader.Read(p)
}

func (r monitoredReader) ReadByte() (byte, error) {
	r.monitor.state.Add(1 << 8)
	return r.byteReader.ReadByte()
}

// A Watchdog finds the calls into state machines that do not return. It knows only
// the goroutines that are in one now, so an idle shard costs it nothing.
type Watchdog struct {
	mu       sync.Mutex
	monitors []*callMonitor
}

func (m *Machine) beginMonitor(w *callMonitor, pool Pool) *callMonitor {
	d := &m.shared.Watchdog
	d.mu.Lock()
	defer d.mu.Unlock()
	w.machine.Store(m)
	w.pool, w.position, w.ticks = pool, len(d.monitors), 0
	d.monitors = append(d.monitors, w)
	return w
}

func (w *callMonitor) end() {
	w.enter(noMethod)
	d := &w.machine.Load().shared.Watchdog
	d.mu.Lock()
	defer d.mu.Unlock()
	n := len(d.monitors) - 1
	last := d.monitors[n]
	last.position, d.monitors[w.position] = w.position, last
	d.monitors[n] = nil
	d.monitors = d.monitors[:n]
	w.machine.Store(nil)
}

// monitored runs one call under a monitor of its own.
func (m *Machine) monitored(pool Pool, method method, call func() error) error {
	w := m.beginMonitor(new(callMonitor), pool)
	defer w.end()
	w.enter(method)
	return call()
}

// A Hang is a call into a state machine that is stuck.
type Hang struct {
	Shard  shard.ID
	Method string
	// Blocking is set unless the machine goes on applying entries beside the call.
	Blocking bool
	// Query is the token of the attempt whose query it is, if this host made that.
	Query uint64
	// New is set the first time that the call is reported.
	New bool

	machine *Machine
}

// Tick returns the calls that are stuck, and how many goroutines each pool should
// have beyond its usual number. A call that is stuck counts twice, so that a pool
// grows quickly when many state machines hang one after another.
func (d *Watchdog) Tick() (hangs []Hang, spares [Pools]int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, w := range d.monitors {
		// If the state is still the one seen a tick ago, so was the machine just before.
		machine, state := w.machine.Load(), w.state.Load()
		in := method(state)
		if state != w.seen || in == noMethod {
			w.seen, w.ticks = state, 0
			continue
		}
		if w.ticks++; w.ticks >= heldTicks[w.pool] {
			spares[w.pool]++
		}
		if m := methods[in]; w.ticks >= m.stuckTicks {
			spares[w.pool]++
			h := Hang{Shard: machine.info.ID, Method: m.name, Blocking: !m.concurrent, New: w.ticks == m.stuckTicks, machine: machine}
			if in == methodQuery {
				h.Query = w.query.Load()
			}
			hangs = append(hangs, h)
		}
	}
	for pool := range spares {
		spares[pool] = min(spares[pool], maxSpares)
	}
	return hangs, spares
}

// ExcuseBacklogs keeps what waits for stuck state machines from counting against the
// other shards, until the next call.
func (s *Shared) ExcuseBacklogs(hangs []Hang) {
	var bytes int64
	for _, h := range hangs {
		if h.Blocking {
			bytes += h.machine.backlog.Load()
		}
	}
	s.Unapplied.stuck.Store(min(bytes, s.Unapplied.Limit))
}
