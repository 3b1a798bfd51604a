package host_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

// submit writes through a, and returns the write's index.
func (f apiFixture) submit(n int) uint64 {
	f.t.Helper()
	write := f.journal("a").Submit(f.ctx, n)
	_, err := write.Wait()
	f.ok(err)
	return write.Index()
}

// waitApplied starts a wait, and fails the test if it ends within a second.
func (f apiFixture) waitApplied(name string, id shard.ID, index uint64) <-chan error {
	f.t.Helper()
	ended, s := make(chan error, 1), f.Host(name).Shard(id)
	go func() { ended <- s.WaitApplied(f.ctx, index) }()
	if time.Sleep(time.Second); len(ended) > 0 {
		f.t.Fatalf("the wait for index %d ended early, with %v", index, <-ended)
	}
	return ended
}

func TestWaitAppliedShowsAWriteOnEveryReplicaWithoutAHeartbeat(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		f.submit(0)
		time.Sleep(time.Second)
		for n := 1; n < 20; n++ {
			index, name := f.submit(n), f.Names()[n%3]
			f.ok(f.Host(name).Shard(1).WaitApplied(f.within(time.Millisecond), index))
			got, err := f.journal(name).ReadStale(f.ctx, struct{}{})
			if f.ok(err); !slices.Contains(got, n) {
				t.Fatalf("%s has only %v after write %d", name, got, n)
			}
		}
	})
}

func TestWaitAppliedWaitsForALaggingReplica(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		old := f.submit(1)
		f.ok(f.Host("c").Shard(1).WaitApplied(f.ctx, old))
		f.Partition("c")
		index := f.submit(2)
		never, soon := f.waitApplied("c", 1, index+1000), f.waitApplied("c", 1, index)
		f.ok(f.Host("c").Shard(1).WaitApplied(f.ctx, old))
		f.fails(f.Host("c").Shard(1).WaitApplied(f.within(time.Second), index), context.DeadlineExceeded, false)
		f.HealAll()
		f.ok(<-soon)
		f.Stop("c")
		f.fails(<-never, shard.ErrClosed, false)
		f.ok(f.Restart("c").Shard(1).WaitApplied(f.ctx, index))
	})
}

func TestWaitAppliedEndsWithTheReplica(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		f.fails(f.Host("a").Shard(2).WaitApplied(f.ctx, 1), shard.ErrNotFound, false)
		ended := f.waitApplied("b", 1, 1000)
		f.ok(f.Host("a").Remove(f.ctx, 1))
		f.fails(<-ended, shard.ErrNotFound, false)
	})
}

// A gate's Apply returns what it is sent.
type gate struct {
	shard.StateMachine
	outcome <-chan error
}

func (g gate) Apply([]shard.Command) error { return <-g.outcome }

func TestWaitAppliedWaitsForTheStateMachine(t *testing.T) {
	var outcome chan error
	config := hosttest.Config{Configure: func(c *host.Config) {
		open := journalKind.Open
		if c.Name == "c" {
			outcome = make(chan error)
			open = func(info shard.Info) (shard.StateMachine, error) {
				m, err := journalKind.Open(info)
				return gate{m, outcome}, err
			}
		}
		c.Machines = map[string]shard.Factory{"journal": open}
	}}
	withJournal(t, config, func(t *testing.T, f apiFixture) {
		ended := f.waitApplied("c", 1, f.submit(1))
		outcome <- nil
		f.ok(<-ended)
		index := f.submit(2)
		ended = f.waitApplied("c", 1, index)
		outcome <- errors.New("broken")
		f.fails(<-ended, shard.ErrReplicaFailed, false)
		f.fails(f.Host("c").Shard(1).WaitApplied(f.ctx, index), shard.ErrReplicaFailed, false)
	})
}

func TestDoneIsClosedWhenWaitWouldReturn(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		closed := func(done <-chan struct{}) bool {
			synctest.Wait()
			select {
			case <-done:
				return true
			default:
				return false
			}
		}
		f.write("a", 1)
		f.Partition("a")
		ctx, cancel := context.WithCancel(f.ctx)
		kept, dropped := f.journal("a").Submit(f.ctx, 2), f.journal("a").Submit(ctx, 3)
		keptDone, droppedDone := kept.Done(), dropped.Done()
		if closed(keptDone) || closed(droppedDone) {
			t.Fatal("a write without a quorum is done")
		}
		if cancel(); closed(keptDone) || !closed(droppedDone) {
			t.Fatal("the end of a context must end its own write, and no other")
		}
		_, err := dropped.Wait()
		f.fails(err, context.Canceled, true)

		f.HealAll()
		<-keptDone
		if length, err := kept.Wait(); length != 2 || err != nil || !closed(kept.Done()) {
			t.Fatalf("the write gave %d, %v", length, err)
		}
		refused := f.Host("a").Shard(1).SubmitOnce(f.ctx, shard.RequestID{}, nil)
		unencoded := host.Bind(shard.InMemory("bad", (*unencodable)(nil)), f.Host("a").Shard(1)).Submit(f.ctx, 1)
		if !closed(refused.Done()) || !closed(unencoded.Done()) {
			t.Fatal("a write that never started is not done")
		}
	})
}

type unencodable struct {
	journal
	C chan int
}
