package host_test

import (
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

// slowShardLedByA makes shard 1 on a, b and c, on disks that take a while to sync.
func (c *faultCluster) slowShardLedByA() {
	c.create(1, 1, testmachine.Memory, 0, "abc")
	c.must(c.Host("a").Shard(1).TransferLeadership(c.ctx, c.on("a")[0]))
	c.write("d", 1)
	for name := range c.disks {
		c.onFiles(name, memfs.OpSync, ".seg", func() error { time.Sleep(50 * time.Millisecond); return nil })
	}
}

// loseAnswer runs a call of d's, cuts d off from a's answer, and returns a
// function that waits for the call's retries to end.
func (c *faultCluster) loseAnswer(call func() error) func() error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	time.Sleep(10 * time.Millisecond)
	c.Cut("a", "d")
	time.Sleep(200 * time.Millisecond)
	return func() error { return <-result }
}

func TestARetryDoesNotReviveACancelledChange(t *testing.T) {
	withFaults(t, "abcde", nil, func(t *testing.T, c *faultCluster) {
		c.slowShardLedByA()
		c.Crash("e")
		wait := c.loseAnswer(func() error { return c.Host("d").Shard(1).StartChange(c.ctx, shard.Change{Voters: c.on("abe")}) })
		s := c.Host("a").Shard(1)
		c.must(s.CancelChange(c.ctx))
		if err := wait(); !errors.Is(err, shard.ErrMembershipChanged) {
			t.Errorf("the retry got %v", err)
		}
		status, err := s.Status(c.ctx)
		if c.must(err); status.Membership.Phase != shard.Stable {
			t.Errorf("after the cancel the shard has %+v", status.Membership)
		}
	})
}

func TestARetriedCancelSucceedsIfItsFirstAttemptDid(t *testing.T) {
	withFaults(t, "abcde", nil, func(_ *testing.T, c *faultCluster) {
		c.slowShardLedByA()
		c.Crash("e")
		c.must(c.Host("a").Shard(1).StartChange(c.ctx, shard.Change{Voters: c.on("abe")}))
		c.must(c.loseAnswer(func() error { return c.Host("d").Shard(1).CancelChange(c.ctx) })())
	})
}

func TestACancelThatCameTooLateForALearnerSaysSo(t *testing.T) {
	withFaults(t, "abcde", nil, func(t *testing.T, c *faultCluster) {
		c.slowShardLedByA()
		var wg sync.WaitGroup
		defer wg.Wait()
		wg.Go(func() {
			if err := c.Host("a").Shard(1).StartChange(c.ctx, shard.Change{Voters: c.on("abc"), Learners: c.on("e")}); err != nil {
				t.Error(err)
			}
		})
		time.Sleep(time.Millisecond)
		// The first attempt is told to wait for the commit, and the next gets no answer.
		wait := c.loseAnswer(func() error { return c.Host("d").Shard(1).CancelChange(c.ctx) })
		err := wait()
		status, statusErr := c.Host("a").Shard(1).Status(c.ctx)
		if c.must(statusErr); len(status.Membership.Learners) != 1 || !errors.Is(err, shard.ErrWrongPhase) {
			t.Errorf("the cancel got %v, and the shard has %+v", err, status.Membership)
		}
	})
}
