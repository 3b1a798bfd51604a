package host_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"runtime"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

// slowQueries holds up the queries "long" and "slow" until release is closed. Only the
// first kind goes to a view.
type slowQueries struct {
	release        chan struct{}
	ran, openViews atomic.Int32
	// closed counts the state machines that were closed.
	closed atomic.Int32
}

type viewedCounter struct {
	*slowQueries
	n int
}

func (m *viewedCounter) Apply(commands []shard.Command) error { m.n += len(commands); return nil }
func (m *viewedCounter) Close() error                         { m.closed.Add(1); return nil }
func (m *viewedCounter) IsLong(query []byte) bool             { return string(query) == "long" }

func (m *viewedCounter) Query(query []byte) ([]byte, error) {
	if m.ran.Add(1); string(query) != "quick" {
		<-m.release
	}
	return []byte(strconv.Itoa(m.n)), nil
}

type counterImage struct{ *bytes.Reader }

func (counterImage) Close() error { return nil }

func (m *viewedCounter) Snapshot() (shard.Snapshot, error) {
	return counterImage{bytes.NewReader([]byte(strconv.Itoa(m.n)))}, nil
}

func (m *viewedCounter) Restore(r io.Reader) error {
	_, err := fmt.Fscan(r, &m.n)
	return err
}

func (m *viewedCounter) View() (shard.View, error) {
	m.openViews.Add(1)
	return counterView{*m}, nil
}

type counterView struct{ m viewedCounter }

func (v counterView) Query(_ context.Context, query []byte) ([]byte, error) {
	return v.m.Query(query)
}

func (v counterView) Close() error { v.m.openViews.Add(-1); return nil }

func withSlowQueries(t *testing.T, test func(*testing.T, apiFixture, *slowQueries, host.Shard)) {
	q := new(slowQueries)
	open := func(shard.Info) (shard.StateMachine, error) { return &viewedCounter{slowQueries: q}, nil }
	withJournal(t, hosttest.Config{Machines: map[string]shard.Factory{"viewed": open}}, func(t *testing.T, f apiFixture) {
		q.release = make(chan struct{})
		f.create(2, "viewed")
		test(t, f, q, f.Host("a").Shard(2))
		if synctest.Wait(); q.openViews.Load() != 0 {
			t.Errorf("%d views were left open", q.openViews.Load())
		}
	})
}

func TestLongReadsRunBesideWritesAndSeeEarlierOnes(t *testing.T) {
	withSlowQueries(t, func(t *testing.T, f apiFixture, q *slowQueries, s host.Shard) {
		var reads []*host.Pending
		for range 50 {
			reads = append(reads, s.SubmitRead(f.ctx, []byte("long")))
			synctest.Wait()
			_, err := s.Write(f.ctx, nil)
			f.ok(err)
		}
		if got, err := s.Read(f.ctx, []byte("quick")); err != nil || string(got) != "50" || q.openViews.Load() != 1 {
			t.Errorf("a short read gave %q, %v, beside %d views", got, err, q.openViews.Load())
		}
		close(q.release)
		for writes, read := range reads {
			got, err := read.Wait()
			if n, _ := strconv.Atoi(string(got)); err != nil || n < writes {
				t.Errorf("the read that followed %d writes gave %q, %v", writes, got, err)
			}
		}
	})
}

func TestQueriesAreDroppedWhenTheirCallersLeave(t *testing.T) {
	for _, query := range []string{"long", "slow"} {
		withSlowQueries(t, func(t *testing.T, f apiFixture, q *slowQueries, s host.Shard) {
			_, err := s.Write(f.ctx, nil)
			f.ok(err)
			ctx, leave := context.WithCancel(f.ctx)
			for range 100 {
				s.SubmitRead(ctx, []byte(query))
				synctest.Wait()
			}
			leave()
			close(q.release)
			_, err = s.Read(f.ctx, []byte(query))
			if f.ok(err); q.ran.Load() != 2 {
				t.Errorf("%d %s queries ran, want the one that had begun and the last", q.ran.Load(), query)
			}
		})
	}
}

func TestARemovedReplicaIsClosedOnlyAfterItsView(t *testing.T) {
	withSlowQueries(t, func(t *testing.T, f apiFixture, q *slowQueries, s host.Shard) {
		_, err := s.Write(f.ctx, nil)
		f.ok(err)
		s.SubmitRead(f.ctx, []byte("long"))
		synctest.Wait()
		before, removed := q.closed.Load(), make(chan error)
		go func() { removed <- f.Host("b").Remove(f.ctx, 2) }()
		time.Sleep(time.Second) // simulated
		if closed := q.closed.Load() - before; closed != 2 || q.openViews.Load() != 1 {
			t.Errorf("%d of 3 state machines were closed beside %d open views", closed, q.openViews.Load())
		}
		close(q.release)
		f.ok(<-removed)
		if synctest.Wait(); q.closed.Load()-before != 3 {
			t.Error("the last state machine was not closed after its view")
		}
	})
}

func TestARefusedWriteDoesNotKeepItsCommand(t *testing.T) {
	small := hosttest.Config{Configure: func(c *host.Config) { c.MemoryBytes = 64 << 10 }}
	withJournal(t, small, func(t *testing.T, f apiFixture) {
		f.Partition("a")
		heap := func() int64 {
			var stats runtime.MemStats
			runtime.GC()
			runtime.ReadMemStats(&stats)
			return int64(stats.HeapAlloc)
		}
		before, command, writes := heap(), make([]byte, 1<<20), make([]*host.Pending, 128)
		for i := range writes {
			writes[i] = f.Host("a").Shard(1).Submit(f.ctx, command)
		}
		synctest.Wait()
		if grown := heap() - before; grown > 64<<20 {
			t.Errorf("%d refused writes of 1 MiB hold %d MiB", len(writes), grown>>20)
		}
		runtime.KeepAlive(writes)
	})
}
