package replica

import (
	"fmt"

	"github.com/rafthost/raft-host/internal/core/raft"
)

// A state machine on disk may allow the host to close it while its shard sleeps. The next
// step opens it again, and reads the table of results back from its marks.

// idle reports whether the machine has no work, and nothing else uses it. The worker may
// then read and change all of it, until it queues a step.
func (m *Machine) idle() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return !m.scheduled && m.uses == 0 && m.long == nil && !m.failed.Load()
}

// closeWhileAsleep reports whether it has queued the closing of an idle machine.
func (m *Machine) closeWhileAsleep() bool {
	if !m.reopenable {
		return false
	}
	m.enqueueFunc(func() {
		m.guard(func() error { return wrap("closing the state machine", m.close()) })
		m.closed, m.marks = true, marks{}
		m.table.Reset()
		if m.link.Load() != untyped {
			m.link.Store(nil)
		}
	})
	return true
}

// openAgain opens a machine that was closed while it slept.
func (m *Machine) openAgain() {
	m.closed = false
	m.monitor.enter(methodOpen)
	m.guard(func() error {
		if err := m.open(); err != nil {
			return err
		}
		applied, err := m.loadMarks()
		if err == nil && max(applied, raft.Origin.Index) != m.reached.Index {
			err = fmt.Errorf("the state machine was closed at index %d, and opens again at %d: its data was lost or rolled back", m.reached.Index, applied)
		}
		return err
	})
}
