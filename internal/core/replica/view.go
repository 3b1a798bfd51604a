package replica

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/results"
	"github.com/rafthost/raft-host/shard"
)

// A view is the state machine and the table of results at one index. It is
// written out on another goroutine while the machine goes on.
type view struct {
	machine  *Machine
	meta     raft.SnapshotMeta
	table    []byte
	claim    []byte
	snapshot shard.Snapshot
	pool     Pool // that writes it out
}

// errFailed stands in for an error that has already stopped the replica.
var errFailed = errors.New("the replica has failed")

// withView takes a view after the steps now queued, and passes it to a job on
// the given pool. The view is nil if the machine has failed.
func (m *Machine) withView(pool *runq.Queue[func()], job func(*view)) {
	m.enqueueFunc(func() { m.takeView(pool, job) })
}

func (m *Machine) takeView(pool *runq.Queue[func()], job func(*view)) {
	writer := JobPool
	if pool == m.shared.Sends {
		writer = SendPool
	}
	v := m.openView(writer, &m.table)
	pool.Push(func() {
		defer v.close()
		job(v)
	})
}

// openView returns nil if the machine has failed. The view must be closed.
func (m *Machine) openView(writer Pool, table *results.Table) *view {
	v := &view{machine: m, meta: m.reached, pool: writer}
	m.monitor.enter(methodSnapshot)
	if !m.guard(func() (err error) {
		v.claim = m.claim()
		v.snapshot, err = m.state.Snapshot()
		return wrap("taking a snapshot", err)
	}) {
		return nil
	}
	v.table = codec.AppendSized(nil, table.Append(nil))
	m.beginUse()
	return v
}

func (v *view) close() {
	if v == nil {
		return
	}
	m := v.machine
	defer m.endUse()
	err := protect(func() error { return m.monitored(v.pool, methodCloseSnapshot, v.snapshot.Close) })
	m.guard(func() error { return wrap("closing a snapshot", err) })
}

func wrap(doing string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", doing, err)
}

// writeTo writes the view's image. An error of the state machine's own stops
// the replica, and one of the writer's does not.
func (v *view) writeTo(ctx context.Context, w io.Writer) error {
	if v == nil {
		return errFailed
	}
	out := &monitoredWriter{ctx: ctx, w: w, monitor: v.machine.beginMonitor(new(callMonitor), v.pool)}
	defer out.monitor.end()
	if _, err := out.Write(v.table); err != nil {
		return err
	}
	ok := v.machine.guard(func() error {
		if _, err := v.snapshot.WriteTo(out); err != nil && out.err == nil {
			return wrap("writing a snapshot", err)
		}
		return nil
	})
	if !ok {
		return errFailed
	}
	return out.err
}

// A monitoredWriter remembers its first error, and fails once its context ends. Each
// write counts as progress, and the time spent in one is not the state machine's.
type monitoredWriter struct {
	ctx     context.Context
	w       io.Writer
	monitor *callMonitor
	err     error
}

func (w *monitoredWriter) Write(p []byte) (n int, err error) {
	w.monitor.enter(noMethod)
	defer w.monitor.enter(methodWriteSnapshot)
	if w.err == nil {
		w.err = w.ctx.Err()
	}
	if w.err == nil {
		n, w.err = w.w.Write(p)
	}
	return n, w.err
}

// A spillWriter gathers an image in memory, and turns to another writer if it
// outgrows a limit.
type spillWriter struct {
	limit  int
	open   func() (io.Writer, error)
	inline []byte
	out    *bufio.Writer // nil until it has spilled
}

const bufferBytes = 64 << 10

func (s *spillWriter) Write(p []byte) (int, error) {
	if s.out == nil {
		if len(s.inline)+len(p) <= s.limit {
			s.inline = append(s.inline, p...)
			return len(p), nil
		}
		w, err := s.open()
		if err != nil {
			return 0, err
		}
		s.out = bufio.NewWriterSize(w, min(bufferBytes, s.limit+1))
		if _, err := s.out.Write(s.inline); err != nil {
			return 0, err
		}
		s.inline = nil
	}
	return s.out.Write(p)
}

// fill writes a view through the writer.
func (s *spillWriter) fill(ctx context.Context, v *view) error {
	if err := v.writeTo(ctx, s); err != nil || s.out == nil {
		return err
	}
	return s.out.Flush()
}
