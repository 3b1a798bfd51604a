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

func TestAnyHostWritesAndReadsEvenWithoutAReplica(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		f.Add("d")
		var want []int
		for i, writer := range f.Names() {
			f.write(writer, i)
			want = append(want, i)
			for _, reader := range f.Names() {
				f.expect(reader, want...)
			}
		}
		if got, err := f.journal("d").SubmitRead(f.ctx, struct{}{}).Wait(); err != nil || !slices.Equal(got, want) {
			t.Errorf("a pipelined read gave %v, %v", got, err)
		}
	})
}

func TestOnlyAStaleReadIsAnsweredWithoutAQuorum(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		f.write("a", 1)
		f.Partition("a")
		f.write("b", 2)
		_, err := f.journal("a").Read(f.within(5*time.Second), struct{}{})
		f.fails(err, context.DeadlineExceeded, false)
		if got, err := f.journal("a").ReadStale(f.ctx, struct{}{}); err != nil || !slices.Equal(got, []int{1}) {
			t.Errorf("a stale read gave %v, %v", got, err)
		}
		f.HealAll()
		f.expect("a", 1, 2)
	})
}

func TestPipelinedWritesKeepTheirOrderAcrossALeadersCrash(t *testing.T) {
	for name, midway := range map[string]func(apiFixture){
		"requests are lost": func(f apiFixture) { f.Cut("b", "a") },
		"replies are lost":  func(f apiFixture) { f.Cut("a", "b") },
		"nothing commits":   func(f apiFixture) { f.Cut("a", "b"); f.Cut("c", "a") },
	} {
		t.Run(name, func(t *testing.T) {
			withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
				var want []int
				var futures []host.Future[int]
				submit := func() {
					for range 100 {
						futures = append(futures, f.journal("b").Submit(f.ctx, len(want)))
						want = append(want, len(want))
					}
					synctest.Wait()
				}
				submit()
				midway(f)
				submit()
				f.Crash("a")
				submit()
				for i, future := range futures {
					if length, err := future.Wait(); err != nil || length != i+1 {
						t.Fatalf("write %d gave %d, %v", i, length, err)
					}
				}
				f.HealAll()
				f.Restart("a")
				f.expect("a", want...)
			})
		})
	}
}

func TestBatchGivesEachCommandItsOutcome(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		outcomes, err := f.journal("b").WriteBatch(f.ctx, []int{7, -1, 8})
		f.fails(err, errNegative, true)
		f.fails(outcomes[1].Err, errNegative, false)
		if outcomes[0] != (host.Outcome[int]{Result: 1}) || outcomes[2] != (host.Outcome[int]{Result: 2}) {
			t.Errorf("got %v", outcomes)
		}
		_, err = f.journal("b").WriteBatch(f.ctx, []int{-1, -2})
		f.fails(err, errNegative, false)
		_, err = f.Host("b").Shard(1).WriteBatch(f.ctx, [][]byte{{9}, make([]byte, shard.MaxCommandBytes+1)})
		f.fails(err, shard.ErrTooLarge, false)
		f.expect("c", 7, 8)
	})
}

func TestUndecodableCommandStopsNoReplica(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		reply, err := f.Host("b").Shard(1).Write(f.ctx, []byte("not a number"))
		f.ok(err)
		_, err = journalKind.DecodeResult(reply)
		f.fails(err, shard.ErrUndecodable, false)
		f.write("c", 1)
		sums, err := f.Host("a").Shard(1).Checksums(f.ctx)
		if f.ok(err); len(sums) != 3 || slices.ContainsFunc(sums, func(s host.Checksum) bool { return s.Err != nil || s.Sum != sums[0].Sum }) {
			t.Errorf("the replicas give %v", sums)
		}
	})
}

func TestAReplicaWhoseTailIsOverwrittenAfterARestartGivesItsHash(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		f.write("a", 1)
		old := f.Leader(1)
		f.Partition(old)
		for n := range 20 { // each is an entry that only the old leader has
			f.journal(old).Submit(f.ctx, n)
			synctest.Wait()
		}
		f.Stop(old)
		f.write(f.Names()[(slices.Index(f.Names(), old)+1)%3], 2)
		f.HealAll()
		f.Restart(old)
		f.expect(old, 1, 2)
		sums, err := f.Host(old).Shard(1).Checksums(f.ctx)
		if f.ok(err); len(sums) != 3 || slices.ContainsFunc(sums, func(s host.Checksum) bool { return s.Err != nil || s.Sum != sums[0].Sum }) {
			t.Errorf("the replicas give %v", sums)
		}
	})
}

func TestR13CallersOwnRetryCountsOnceAfterACrashAndAMove(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		retry := func(name string) {
			t.Helper()
			future := f.journal(name).SubmitOnce(f.ctx, shard.RequestID{Client: 42, Seq: 1}, 5)
			if length, err := future.Wait(); err != nil || length != 1 || future.Index() == 0 {
				t.Fatalf("through %s it gave %d, %v at index %d", name, length, err, future.Index())
			}
		}
		retry("a")
		f.write("a", 6)
		for _, name := range f.Names() {
			f.Crash(name)
		}
		for _, name := range f.Names() {
			f.Restart(name)
		}
		retry("b")
		f.Add("d")
		f.ok(f.Host("d").Shard(1).Change(f.ctx, shard.Change{Voters: f.IDs("d")}))
		retry("d")
		f.expect("a", 5, 6)
	})
}

func TestDroppedProposalDoesNotWaitForATimeOut(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		// Time passes in a bubble only when everything waits for it.
		start := time.Now()
		f.write("c", 1)
		f.lead(1, "b")
		f.write("c", 2)
		if waited := time.Since(start); waited > 500*time.Millisecond {
			t.Errorf("a write across a change of leader waited %v", waited)
		}

		f.Partition("b")
		overwritten := f.journal("b").Submit(f.ctx, 4)
		f.write("a", 3)
		f.HealAll()
		start = time.Now()
		_, err := overwritten.Wait()
		if f.ok(err); time.Since(start) > 2*time.Second {
			t.Errorf("a write that a new leader overwrote waited %v after the heal", time.Since(start))
		}
		f.expect("c", 1, 2, 3, 4)
	})
}

func TestWritePastTheBoundFailsAtOnce(t *testing.T) {
	small := hosttest.Config{Configure: func(c *host.Config) { c.MemoryBytes = 64 << 10 }}
	withJournal(t, small, func(t *testing.T, f apiFixture) {
		f.Partition("a")
		const writes = 2000
		ended := make(chan error, writes)
		for i := range writes {
			future := f.journal("a").Submit(f.ctx, i)
			go func() { _, err := future.Wait(); ended <- err }()
		}
		synctest.Wait() // no time passes
		if len(ended) == 0 || len(ended) == writes {
			t.Fatalf("%d of %d writes were refused", len(ended), writes)
		}
		for range len(ended) {
			f.fails(<-ended, shard.ErrBusy, false)
		}
	})
}

func TestABatchLongerThanTheBoundSucceedsInOrder(t *testing.T) {
	small := hosttest.Config{Configure: func(c *host.Config) { c.MemoryBytes = 64 << 10 }}
	withJournal(t, small, func(t *testing.T, f apiFixture) {
		commands := make([]int, 1000)
		for i := range commands {
			commands[i] = i
		}
		if _, err := f.journal("b").WriteBatch(f.ctx, commands); err != nil {
			t.Fatal(err)
		}
		f.expect("c", commands...)
	})
}

func TestErrorsSayWhetherTheWriteMayHaveHappened(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		_, err := f.journal("a").Write(f.within(0), 100)
		f.fails(err, context.DeadlineExceeded, false)
		_, err = f.Host("a").Shard(1).Write(f.ctx, make([]byte, shard.MaxCommandBytes+1))
		f.fails(err, shard.ErrTooLarge, false)
		_, err = f.Host("a").Shard(99).Write(f.within(5*time.Second), nil)
		f.fails(err, shard.ErrNotFound, false)

		f.write("b", 1)
		f.Cut("a", "b")
		_, err = f.journal("b").Write(f.within(100*time.Millisecond), 2)
		f.fails(err, context.DeadlineExceeded, true)
		f.expect("a", 1, 2)

		f.Partition("b")
		time.Sleep(10 * time.Second)
		_, err = f.journal("b").Write(f.within(5*time.Second), 101)
		f.fails(err, shard.ErrNoLeader, false)
		f.HealAll()
		f.expect("b", 1, 2)
	})
}

func TestCloseEndsWhateverWaits(t *testing.T) {
	withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
		forever, a, handle := context.WithoutCancel(f.ctx), f.Host("a"), f.journal("a")
		f.write("a", 1)
		lead, _, err := a.Shard(1).Leadership(forever)
		f.ok(err)
		events, waiter := a.Events(forever), make(chan error)
		go func() { _, _, err := a.Shard(99).Leadership(forever); waiter <- err }()
		f.Partition("a")
		write, read := handle.Submit(forever, 2), handle.SubmitRead(forever, struct{}{})
		synctest.Wait()

		f.Stop("a")
		_, err = write.Wait()
		f.fails(err, shard.ErrClosed, true)
		_, err = read.Wait()
		f.fails(err, shard.ErrClosed, false)
		_, err = handle.Write(forever, 3)
		f.fails(err, shard.ErrClosed, false)
		f.fails(<-waiter, shard.ErrClosed, false)
		for range events {
			continue // the stream must end
		}
		if !errors.Is(lead.Err(), context.Canceled) || a.Close() != nil || a.Err() != nil {
			t.Errorf("after Close, leadership has %v and the host %v", lead.Err(), a.Err())
		}
	})
}
