package replica

import (
	"github.com/rafthost/raft-host/internal/base/prefetch"
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// An Applier is one goroutine of the apply pool, with the buffers that it lends to each machine.
type Applier struct {
	queue     *runq.Taker[*Machine]
	unapplied Account
	// monitor is known to the watchdog from the first machine until Rest.
	monitor callMonitor
	watched bool

	decoded  []codec.Command
	verdicts []verdict
	batch    []shard.Command
	replies  []codec.Reply
	// journal is the changes to the table of results since the last commit.
	journal, mark []byte
}

// NewApplier returns the nth applier of a host.
func NewApplier(shared *Shared, n int) *Applier {
	return &Applier{queue: shared.Apply.Taker(n), unapplied: shared.Unapplied.Account()}
}

// Run gives one machine a turn. If none has work, it rests and reports false.
func (a *Applier) Run() bool {
	m, next, ok := a.queue.Pop()
	if !ok {
		a.Rest()
		return false
	}
	prefetch.Value(next)
	m.run(a)
	return true
}

// Rest must come before the goroutine ends.
func (a *Applier) Rest() {
	a.unapplied.Settle()
	if a.watched {
		a.monitor.end()
		a.watched = false
	}
}

// watch returns the monitor for a machine's turn.
func (a *Applier) watch(m *Machine) *callMonitor {
	if a.watched {
		a.monitor.machine.Store(m)
		return &a.monitor
	}
	a.watched = true
	return m.beginMonitor(&a.monitor, ApplyPool)
}
