package host_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

var accept = host.ForceOptions{AcceptDataLoss: true}

func (c *faultCluster) force(name string, o host.ForceOptions) (host.ForcePlan, error) {
	return c.Host(name).Shard(1).Force(c.ctx, o)
}

func (c *faultCluster) sameHosts(what string, got []shard.HostID, want string) {
	c.t.Helper()
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(c.on(want)))) {
		c.t.Fatalf("%s are %v, want %q: %v", what, got, want, c.on(want))
	}
}

func (c *faultCluster) nextWriteIs(name string, want uint64) {
	c.t.Helper()
	if got := c.write(name, 1); got != want {
		c.t.Fatalf("the write through %s is number %d, want %d", name, got, want)
	}
}

func TestForcingKeepsTheMostCompleteSurvivor(t *testing.T) {
	for _, kind := range []string{testmachine.Memory, testmachine.Disk} {
		for behind, ahead := range map[string]string{"a": "b", "b": "a"} {
			withFaults(t, "abcdef", nil, func(t *testing.T, c *faultCluster) {
				c.create(1, 1, kind, 0, "abcde")
				c.must(c.Host("c").Shard(1).TransferLeadership(c.ctx, c.on("c")[0]))
				c.write("c", 1)
				c.Stop(behind)
				c.write("c", 1)
				time.Sleep(time.Second)
				_, err := c.force("f", accept)
				c.refused(err, shard.ErrInvalidChange)
				c.Stop(ahead)
				c.write("c", 1) // only the lost hosts have this one
				for _, name := range []string{"c", "d", "e"} {
					c.Crash(name)
				}
				c.Restart("a")
				c.Restart("b")

				plan, err := c.force("f", host.ForceOptions{})
				c.refused(err, shard.ErrDataLoss)
				c.sameHosts("the survivor", []shard.HostID{plan.Survivor}, ahead)
				c.sameHosts("the voters", plan.Voters, "ab")
				c.sameHosts("the expelled", plan.Expelled, "cde")
				if _, err := c.Host("a").Lookup("c"); err != nil {
					t.Fatalf("a mere plan expelled a host: %v", err)
				}
				_, err = c.force("f", accept)
				c.must(err)
				c.nextWriteIs("f", 3)
				_, err = c.force("f", accept)
				c.refused(err, shard.ErrInvalidChange)

				// The lost hosts are a majority of the old group, and have the longer log.
				for _, name := range []string{"c", "d", "e"} {
					back := c.Restart(name)
					if _, err := back.Shard(1).Write(c.upTo(5*time.Second), nil); err == nil || back.Err() == nil {
						t.Fatalf("host %s came back: its write gave %v, and its fault is %v", name, err, back.Err())
					}
				}
				c.Crash(ahead)
				c.Restart(ahead)
				c.must(c.Host("a").Shard(1).Change(c.ctx, shard.Change{Voters: c.on("abf")}))
				c.nextWriteIs(behind, 4)
				c.agree(1, 3)
				c.create(2, 2, kind, 0, "abf") // the hosts can agree on IDs again
			})
		}
	}
}

func TestForcingRefusesWhileAHostMayNotBeLost(t *testing.T) {
	withFaults(t, "abcde", nil, func(t *testing.T, c *faultCluster) {
		c.create(1, 1, testmachine.Memory, 0, "abc")
		c.write("a", 1)
		for _, name := range []string{"b", "c"} {
			c.Cut("a", name)
			c.Cut(name, "a")
		}
		_, err := c.force("a", accept)
		c.refused(err, shard.ErrInvalidChange) // d and e still hear them
		c.HealAll()
		time.Sleep(3 * time.Second)
		for _, name := range []string{"b", "c", "e"} {
			c.Crash(name)
		}
		for _, lost := range [][]shard.HostID{nil, c.on("de")} {
			_, err = c.force("a", host.ForceOptions{AcceptDataLoss: true, Lost: lost})
			c.refused(err, shard.ErrInvalidChange)
		}
		_, err = c.Host("a").Shard(9).Force(c.ctx, accept)
		c.refused(err, shard.ErrNotFound)
		plan, err := c.force("d", host.ForceOptions{AcceptDataLoss: true, Lost: c.on("e")})
		c.must(err)
		c.sameHosts("the expelled", plan.Expelled, "bce")
		c.nextWriteIs("d", 2)
	})
	withFaults(t, "a", func(c *host.Config) { c.MaxLevel = 1 }, func(_ *testing.T, c *faultCluster) {
		_, err := c.force("a", accept)
		c.refused(err, shard.ErrNeedsUpgrade)
	})
}

func TestForcingDeletesFailedReplicasOfLiveHosts(t *testing.T) {
	withFaults(t, "abc", nil, func(t *testing.T, c *faultCluster) {
		c.create(1, 1, testmachine.Disk, 0, "abc")
		c.must(c.Host("a").Shard(1).TransferLeadership(c.ctx, c.on("a")[0]))
		for _, name := range []string{"b", "c"} {
			c.machines[name].OnApply(func(shard.ID) error { return errors.New("broken") })
		}
		c.write("a", 1)
		time.Sleep(3 * time.Second)
		plan, err := c.force("b", accept)
		c.must(err)
		c.sameHosts("the deleted", plan.Deleted, "bc")
		c.nextWriteIs("a", 2)

		// Mended, and cut off from the survivor, they must not become a group.
		c.Partition("a")
		for _, name := range []string{"b", "c"} {
			c.machines[name].BeforeApply.Store(nil)
			c.Crash(name)
			c.Restart(name)
		}
		if _, err := c.Host("b").Shard(1).Write(c.upTo(5*time.Second), nil); err == nil {
			t.Fatal("the deleted replicas took a write")
		}
		c.HealAll()
		c.must(c.Host("a").Shard(1).Change(c.ctx, shard.Change{Voters: c.on("abc")}))
		c.nextWriteIs("c", 3)
		c.agree(1, 3)
	})
}

func TestForcingAJointShard(t *testing.T) {
	for lost, voters := range map[string]string{"de": "abc", "bc": "ade"} {
		withFaults(t, "abcde", nil, func(t *testing.T, c *faultCluster) {
			c.create(1, 1, testmachine.Memory, 0, "abc")
			c.must(c.Host("a").Shard(1).Change(c.ctx, shard.Change{Voters: c.on("ade"), Hold: true}))
			c.write("a", 1)
			c.Crash(lost[:1])
			c.Crash(lost[1:])
			_, err := c.force("a", accept)
			c.must(err)
			c.nextWriteIs("a", 2)
			status, err := c.Host("a").Shard(1).Status(c.ctx)
			c.must(err)
			c.sameHosts("the voters", status.Membership.Voters, voters)
			c.agree(1, 3)
		})
	}
}
