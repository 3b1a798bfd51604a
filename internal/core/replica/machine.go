package replica

import (
	"context"
	"errors"
	"fmt"
	"io"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/base/kinds"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/results"
	"github.com/rafthost/raft-host/shard"
)

// A Machine is the half of a replica that runs the application's code: a queue
// of steps, which one goroutine at a time works through.
type Machine struct {
	machineQueue
	shared    *Shared
	info      shard.Info
	self      raft.ReplicaID
	onFailure func(error) // runs on the worker

	applied atomic.Uint64
	failed  atomic.Bool

	// uses counts the views and syncs that use the state machine from other goroutines.
	// whenUnused is a job that waits for them all. The queue's mutex guards both.
	uses       int
	whenUnused func()

	// The rest belongs to whoever runs the machine.
	current              steps
	nextStep, nextCaller int
	state                shard.StateMachine // nil until opened, and once closed
	durable              shard.Durable      // the same, if it is on disk
	viewer               shard.Viewer       // the same, if it has views
	long                 *longReads         // nil unless a view is open
	table                results.Table
	reached              raft.SnapshotMeta // the last entry that was applied
	marks                marks
	monitor              *callMonitor // of the turn or job in progress
	// reopenable is set if the open state machine may be closed while its shard sleeps,
	// and closed once it has been.
	reopenable, closed bool
}

// A machineQueue is the part of a machine that the worker uses for each entry.
type machineQueue struct {
	worker  Scheduler
	backlog atomic.Int64 // the bytes of the steps that are queued
	// link is nil until the state machine has been opened.
	link atomic.Pointer[kinds.Link]
	// lastFilled belongs to the worker. It is where incoming was, to prefetch.
	lastFilled steps

	mu        sync.Mutex
	incoming  steps
	scheduled bool // it is in the run queue, running or paused
}

type steps struct {
	list    []step
	callers []codec.Caller
}

type step struct {
	kind stepKind
	// callers is how many of the queue's callers are this step's.
	callers int32
	// entry is what to apply. A query uses only its Data.
	entry raft.Entry
	run   func()
	// ctx ends when the caller of a query has left.
	ctx context.Context
}

type stepKind uint8

const (
	stepEntry stepKind = iota
	stepQuery
	stepFunc
	stepPause
)

// turnBytes is how much a machine works through before others get a turn. It counts
// answers and staged changes too, since a small request can make a large one.
const turnBytes = 1 << 20

func newMachine(shared *Shared, w Scheduler, id shard.ID, self raft.ReplicaID, c codec.ShardSpec) *Machine {
	return &Machine{
		machineQueue: machineQueue{worker: w}, shared: shared, self: self, table: *results.New(c),
		info: shard.Info{ID: id, Kind: c.Kind, Params: c.Params},
	}
}

// enqueueEntry takes a caller for each of the entry's commands, or none.
func (m *Machine) enqueueEntry(e raft.Entry, callers []codec.Caller) {
	m.enqueue(step{kind: stepEntry, entry: e}, callers...)
}

func (m *Machine) enqueueQuery(ctx context.Context, query []byte, caller codec.Caller) {
	m.enqueue(step{kind: stepQuery, entry: raft.Entry{Data: query}, ctx: ctx}, caller)
}

// enqueueFunc runs fn once every step before it is taken and committed.
func (m *Machine) enqueueFunc(fn func()) { m.enqueue(step{kind: stepFunc, run: fn}) }

// enqueuePause is enqueueFunc, but the machine then takes no step until resume is
// called, which start must see to.
func (m *Machine) enqueuePause(start func()) { m.enqueue(step{kind: stepPause, run: start}) }

// enqueue is called by the worker.
func (m *Machine) enqueue(s step, callers ...codec.Caller) {
	s.callers = int32(len(callers))
	m.backlog.Add(s.entry.Size())
	m.worker.Accounts().Unapplied.Add(s.entry.Size())
	m.mu.Lock()
	m.incoming.list = append(m.incoming.list, s)
	m.incoming.callers = append(m.incoming.callers, callers...)
	idle := !m.scheduled
	m.lastFilled = m.incoming
	m.scheduled = true
	m.mu.Unlock()
	if idle {
		m.worker.Schedule(m)
	}
}

func (m *Machine) shrink() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.scheduled {
		m.lastFilled, m.incoming, m.current, m.nextStep, m.nextCaller = steps{}, steps{}, steps{}, 0, 0
	}
}

// run takes one turn.
func (m *Machine) run(a *Applier) {
	if m.nextStep == len(m.current.list) {
		m.mu.Lock()
		m.current, m.incoming = m.incoming, steps{m.current.list[:0], m.current.callers[:0]}
		m.mu.Unlock()
		m.nextStep, m.nextCaller = 0, 0
	}
	m.prefetchTurn()
	m.monitor = a.watch(m)
	var done, produced int64
	var pause func()
	for pause == nil && done+produced < turnBytes && m.nextStep < len(m.current.list) {
		s := &m.current.list[m.nextStep]
		callers := m.current.callers[m.nextCaller:][:s.callers]
		m.nextStep, m.nextCaller = m.nextStep+1, m.nextCaller+len(callers)
		if m.closed {
			m.openAgain()
		}
		if s.kind == stepPause {
			pause = s.run
		} else {
			produced += m.take(s, callers, a)
		}
		done += s.entry.Size()
		*s = step{}
	}
	m.commit(a)
	m.publish()
	m.monitor.enter(noMethod)
	m.monitor = nil
	m.backlog.Add(-done)
	a.unapplied.Add(-done)
	if len(a.replies) > 0 {
		m.worker.PostReplies(a.replies)
		clear(a.replies)
		a.replies = a.replies[:0]
	}
	if pause != nil {
		pause()
	} else {
		m.resume()
	}
}

// take returns about how many bytes the step produced.
func (m *Machine) take(s *step, callers []codec.Caller, a *Applier) (produced int64) {
	answered := len(a.replies)
	code := codec.CodeUnknown
	switch s.kind {
	case stepEntry:
		m.monitor.enter(methodApply)
		m.guard(func() error { return m.apply(&s.entry, callers, a) })
		if m.stagedMuch() {
			produced = turnBytes
		}
	case stepQuery:
		m.commit(a)
		if m.takeQuery(s, callers[0], a) {
			return 0
		}
		code = codec.CodeNotHere
	default:
		m.commit(a)
		m.monitor.enter(methodOpen) // unless the step says otherwise
		s.run()
	}
	// Callers are left over only if the state machine has failed.
	for _, c := range callers[len(a.replies)-answered:] {
		a.replies = append(a.replies, codec.Reply{Shard: m.info.ID, Caller: c, Code: code})
	}
	for i := answered; i < len(a.replies); i++ {
		produced += int64(len(a.replies[i].Data))
	}
	return produced
}

// stagedMuch asks a state machine whose small commands can stage large changes.
func (m *Machine) stagedMuch() (much bool) {
	if staging, ok := m.durable.(interface{ Staged() int }); ok {
		m.guard(func() error { much = staging.Staged() >= turnBytes; return nil })
	}
	return much
}

// resume ends a turn or a pause.
func (m *Machine) resume() {
	m.mu.Lock()
	more := m.nextStep < len(m.current.list) || len(m.incoming.list) > 0
	if m.scheduled = more; !more {
		// The next steps reuse these arrays, so that a machine which is seldom behind keeps only one pair.
		m.current, m.incoming = m.incoming, steps{m.current.list[:0], m.current.callers[:0]}
		m.nextStep, m.nextCaller = 0, 0
	}
	m.mu.Unlock()
	if more {
		m.worker.Resume(m)
	}
}

// asJob returns the start of a pause during which job runs on the job pool.
func (m *Machine) asJob(job func()) (start func()) {
	return func() {
		m.shared.Jobs.Push(func() {
			m.monitor = m.beginMonitor(new(callMonitor), JobPool)
			job()
			m.endMonitor()
			m.resume()
		})
	}
}

func (m *Machine) endMonitor() {
	m.monitor.end()
	m.monitor = nil
}

// guard runs application code, unless the machine has failed. An error or a
// panic fails it. It reports success.
func (m *Machine) guard(fn func() error) bool {
	if m.failed.Load() {
		return false
	}
	err := protect(fn)
	if err != nil && !m.failed.Swap(true) && m.shared.Context.Err() == nil {
		m.worker.Post(func() { m.onFailure(err) })
	}
	return err == nil
}

func protect(fn func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("the state machine panicked: %v\n%s", p, debug.Stack())
		}
	}()
	return fn()
}

func (m *Machine) open() error {
	if m.state != nil {
		return nil
	}
	factory := m.shared.Factories[m.info.Kind]
	if factory == nil {
		return fmt.Errorf("this host has no state machine of kind %q", m.info.Kind)
	}
	state, err := m.callFactory(factory)
	if err == nil && state == nil {
		err = errors.New("the factory returned nil")
	}
	if err != nil {
		return fmt.Errorf("opening the state machine: %w", err)
	}
	m.setState(state)
	closing, ok := m.durable.(interface{ ClosesWhileAsleep() bool })
	m.reopenable = ok && closing.ClosesWhileAsleep()
	return nil
}

func (m *Machine) setState(state shard.StateMachine) {
	m.state, m.reopenable = state, false
	m.durable, _ = state.(shard.Durable)
	m.viewer, _ = state.(shard.Viewer)
}

// begin opens the state machine of a new shard.
func (m *Machine) begin(meta raft.SnapshotMeta) error {
	if err := m.open(); err != nil {
		return err
	}
	if index, err := m.loadMarks(); err != nil || index != 0 {
		return errors.Join(errors.New("the state machine of a new replica already holds data"), err)
	}
	m.moveTo(meta)
	return m.mustReserve(m.claim())
}

func (m *Machine) moveTo(meta raft.SnapshotMeta) {
	m.reached = meta
	m.applied.Store(meta.Index)
}

func (m *Machine) beginUse() {
	m.mu.Lock()
	m.uses++
	m.mu.Unlock()
}

func (m *Machine) endUse() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.uses--; m.uses == 0 && m.whenUnused != nil {
		m.whenUnused()
		m.whenUnused = nil
	}
}

// destroy deletes the state machine's data, once nothing else uses it.
func (m *Machine) destroy(done func(error)) {
	job := m.asJob(func() {
		m.failed.Store(true)
		m.monitor.enter(methodDestroy)
		err := protect(func() error {
			if err := m.open(); err != nil || m.durable == nil {
				return err
			}
			return m.durable.Destroy()
		})
		err = errors.Join(err, m.close())
		m.worker.Post(func() { done(err) })
	})
	m.enqueuePause(func() {
		m.beginUse()
		m.mu.Lock()
		m.whenUnused = job
		m.mu.Unlock()
		m.endUse()
	})
}

func (m *Machine) close() error {
	closer, ok := m.state.(io.Closer)
	m.setState(nil)
	if !ok {
		return nil
	}
	pool := JobPool
	if m.monitor != nil {
		pool = m.monitor.pool // which must make up for this goroutine if Close hangs
	}
	m.monitor.enter(noMethod)
	return m.monitored(pool, methodClose, func() error { return protect(closer.Close) })
}
