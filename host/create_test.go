package host_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

func (c *faultCluster) spec(id shard.ID, voters string) host.Spec {
	return host.Spec{ID: id, Kind: testmachine.Memory, Params: testmachine.Padding(0), Voters: c.on(voters)}
}

// taken checks that a spec is refused, for certain and with no effect.
func (c *faultCluster) taken(via string, s host.Spec) {
	c.t.Helper()
	if err := c.Host(via).Create(c.briefly(), s); !errors.Is(err, shard.ErrIDTaken) || errors.Is(err, shard.ErrOutcomeUnknown) {
		c.t.Fatalf("a second spec for shard %d, through %s, got %v", s.ID, via, err)
	}
}

// atEachLevel runs a test on a cluster of level 1, and on one of level 2.
func atEachLevel(t *testing.T, names string, test func(*testing.T, *faultCluster)) {
	for _, level := range []uint32{1, 2} {
		t.Run(fmt.Sprint("level ", level), func(t *testing.T) {
			withFaults(t, names, func(c *host.Config) { c.MaxLevel = level }, test)
		})
	}
}

func TestASecondSpecForAnIDIsRefused(t *testing.T) {
	atEachLevel(t, "abcde", func(t *testing.T, c *faultCluster) {
		c.create(1, 2, testmachine.Memory, 0, "abc")
		c.write("a", 1)
		otherKind, otherParams := c.spec(1, "abc"), c.spec(1, "abc")
		otherKind.Kind, otherParams.Params = testmachine.Disk, testmachine.Padding(1)
		c.must(c.Host("a").Remove(c.ctx, 2))
		c.Restart("e")
		for _, via := range []string{"e", "a", "c"} {
			c.taken(via, c.spec(1, "cde"))
			c.taken(via, c.spec(1, "de"))
			c.taken(via, otherKind)
			c.taken(via, c.spec(2, "abc"))
			if err := c.Host(via).Create(c.ctx, otherParams); !errors.Is(err, shard.ErrIDTaken) {
				t.Fatalf("other parameters, through %s, got %v", via, err)
			}
			c.must(c.Host(via).Create(c.ctx, c.spec(1, "abc")))
			c.must(c.Host(via).Create(c.ctx, c.spec(1, "cab")))
		}
		if n := c.write("e", 1); n != 2 || c.count("d", nil)+c.count("e", nil) > 0 {
			t.Errorf("the second write is number %d, or d or e has a replica", n)
		}
		if err := c.Host("a").Create(c.ctx, c.spec(3, "abc"), c.spec(3, "de")); !errors.Is(err, shard.ErrIDTaken) {
			t.Errorf("two specs in one call got %v", err)
		}
	})
}

func TestARepeatedCreateNeedsOnlyTheShardsOwnQuorum(t *testing.T) {
	atEachLevel(t, "abcdefg", func(t *testing.T, c *faultCluster) {
		c.create(1, 1, testmachine.Memory, 0, "abc")
		c.must(c.Host("a").Shard(1).Change(c.ctx, shard.Change{Voters: c.on("def")}))
		c.crashAll("abcf")
		c.restartAll("dg")
		for _, via := range []string{"d", "g"} {
			c.must(c.Host(via).Create(c.briefly(), c.spec(1, "abc")))
		}
		if err := c.Host("d").Create(c.briefly(), c.spec(2, "abd")); !errors.Is(err, shard.ErrOutcomeUnknown) || !strings.Contains(err.Error(), "may exist") {
			t.Errorf("a new shard with its voters down got %v", err)
		}
	})
}

func TestOfRivalsForAnIDExactlyOneWins(t *testing.T) {
	withFaults(t, "abcde", nil, func(t *testing.T, c *faultCluster) {
		// Disks of different speeds interleave the rivals' rounds.
		for i, name := range c.Names() {
			c.onFiles(name, memfs.OpSync, ".seg", func() error { time.Sleep(time.Duration(i+1) * time.Millisecond); return nil })
		}
		c.Crash("e")
		const ids = 40
		var mu sync.Mutex
		var wg sync.WaitGroup
		winners := map[shard.ID][]string{}
		for id := shard.ID(1); id <= ids; id++ {
			for i, via := range []string{"a", "b", "c", "d"} {
				spec := c.spec(id, via)
				wg.Go(func() {
					time.Sleep(time.Duration(int(id)*i%13) * time.Millisecond)
					err := c.Host(via).Create(c.ctx, spec)
					mu.Lock()
					defer mu.Unlock()
					if err == nil {
						winners[id] = append(winners[id], via)
					} else if !errors.Is(err, shard.ErrIDTaken) {
						t.Error(err)
					}
				})
			}
		}
		wg.Wait()
		for id := shard.ID(1); id <= ids; id++ {
			if len(winners[id]) != 1 {
				t.Errorf("shard %d was created by %v", id, winners[id])
			}
		}
		if n := c.count("a", nil) + c.count("b", nil) + c.count("c", nil) + c.count("d", nil); n != ids {
			t.Errorf("there are %d replicas", n)
		}
	})
}

func TestAnIDStaysTakenWhateverHostsComeAndGo(t *testing.T) {
	withFaults(t, "abc", nil, func(t *testing.T, c *faultCluster) {
		c.Crash("c")
		c.create(1, 1, testmachine.Memory, 0, "a")
		// With a and b down, c and those that it admits are a majority, of hosts that never heard of shard 1.
		c.crashAll("ab")
		c.Restart("c")
		c.Add("d")
		c.Add("e")
		err := c.Host("d").Create(c.briefly(), c.spec(1, "cde"))
		if !errors.Is(err, shard.ErrOutcomeUnknown) || !strings.Contains(err.Error(), "do not answer") {
			t.Fatalf("got %v", err)
		}
		c.restartAll("ab")
		c.taken("e", c.spec(1, "cde"))
		c.create(2, 2, testmachine.Memory, 0, "a")

		// Hosts that join later take over from all who agreed.
		for _, name := range []string{"f", "g", "h"} {
			c.Add(name)
		}
		c.crashAll("abcde")
		for _, id := range c.on("abcde") {
			c.must(c.Host("f").Expel(id))
		}
		c.must(c.Host("g").Create(c.ctx, c.spec(3, "fgh")))
		c.crashAll("fgh")
		c.restartAll("fg")
		c.taken("g", c.spec(2, "fgh"))
		c.must(c.Host("g").Create(c.ctx, c.spec(4, "fgh")))
	})
}

func TestAShardFromBeforeTheUpgradeKeepsItsID(t *testing.T) {
	level := uint32(1)
	withFaults(t, "abcde", func(c *host.Config) { c.MaxLevel = level }, func(t *testing.T, c *faultCluster) {
		c.create(1, 2, testmachine.Memory, 0, "a")
		c.must(c.Host("a").Shard(2).Change(c.ctx, shard.Change{Voters: c.on("b")}))
		level = 2
		c.restartAll("abcde")
		c.within(5*time.Second, "the level rises", func() bool { return c.Host("c").FinishUpgrade(c.ctx) == nil })
		c.crashAll("ab")
		c.taken("c", c.spec(1, "cde"))
		c.must(c.Host("c").Create(c.ctx, c.spec(1, "a"), c.spec(3, "cde")))
		// Nobody knows the first voters of shard 2, but it is not founded again.
		c.must(c.Host("c").Create(c.ctx, c.spec(2, "cde")))
		if n := c.count("d", nil); n != 1 {
			t.Errorf("d has %d replicas", n)
		}
	})
}

func TestCreateAndSplitDoNotShareAnID(t *testing.T) {
	withFaults(t, "abcde", nil, func(t *testing.T, c *faultCluster) {
		c.create(1, 2, testmachine.Memory, 0, "ab")
		c.create(3, 3, testmachine.Memory, 0, "de")
		if err := c.Host("a").Shard(1).Split(c.ctx, 3, nil); !errors.Is(err, shard.ErrIDTaken) {
			t.Errorf("a split into another shard's ID got %v", err)
		}
		if err := c.Host("a").Shard(1).Split(c.ctx, 4, testmachine.Padding(0)); errors.Is(err, shard.ErrIDTaken) {
			t.Fatal(err)
		}
		c.crashAll("ab")
		c.taken("c", c.spec(4, "cde"))
		if err := c.Host("c").Shard(3).Split(c.ctx, 4, nil); !errors.Is(err, shard.ErrIDTaken) {
			t.Errorf("a split into another shard's child got %v", err)
		}
	})
}

func TestASpecThatCannotRunDoesNotUseUpItsID(t *testing.T) {
	withFaults(t, "abc", nil, func(t *testing.T, c *faultCluster) {
		if err := c.Host("a").Create(c.ctx, host.Spec{ID: 1, Kind: "misspelt"}); err == nil || errors.Is(err, shard.ErrOutcomeUnknown) {
			t.Fatalf("got %v", err)
		}
		c.create(1, 1, testmachine.Memory, 0, "abc")
	})
}

// A candidate's messages make empty replicas, which cannot elect a leader by themselves.
func TestARepeatedCreateFinishesAfterTheOnlyFounderIsLost(t *testing.T) {
	atEachLevel(t, "abcde", func(t *testing.T, c *faultCluster) {
		c.crashAll("bc")
		if err := c.Host("a").Create(c.briefly(), c.spec(1, "abc")); !errors.Is(err, shard.ErrOutcomeUnknown) {
			t.Fatalf("got %v", err)
		}
		// Host a asks for votes, and dies before it has stored its own.
		c.onFiles("a", memfs.OpSync, ".seg", func() error { time.Sleep(time.Second); return nil })
		c.restartAll("bc")
		c.within(5*time.Second, "b and c have replicas", func() bool { return c.count("b", nil)+c.count("c", nil) == 2 })
		c.Crash("a")
		if c.count("b", func(s shard.Status) bool { return s.Last == 0 }) != 1 {
			t.Fatal("b's replica is not empty")
		}
		c.must(c.Host("d").Create(c.briefly(), c.spec(1, "abc")))
		c.write("d", 1)
	})
}

// The order gives the voters their replica IDs, so founders must not differ on it.
func TestARepeatWithVotersInAnotherOrderFoundsNothing(t *testing.T) {
	withFaults(t, "abcde", nil, func(t *testing.T, c *faultCluster) {
		c.crashAll("bc")
		if err := c.Host("d").Create(c.briefly(), c.spec(1, "abc")); !errors.Is(err, shard.ErrOutcomeUnknown) {
			t.Fatalf("got %v", err)
		}
		c.Crash("a")
		c.restartAll("bc")
		if err := c.Host("d").Create(c.briefly(), c.spec(1, "cba")); !errors.Is(err, shard.ErrOutcomeUnknown) || c.count("b", nil) > 0 {
			t.Fatalf("got %v, and b has %d replicas", err, c.count("b", nil))
		}
		c.must(c.Host("d").Create(c.ctx, c.spec(1, "abc")))
		c.write("d", 1)
	})
}

func TestACreateFromBeforeTheUpgradeCannotArriveAfterIt(t *testing.T) {
	level := uint32(1)
	withFaults(t, "abc", func(c *host.Config) { c.MaxLevel = level }, func(t *testing.T, c *faultCluster) {
		level = 2
		c.restartAll("abc")
		c.Cut("b", "c")
		c.Cut("c", "b")
		c.within(5*time.Second, "c has lost b", func() bool { m, err := c.Host("c").Lookup("b"); return err == nil && !m.Live })
		late := make(chan error, 1)
		go func() { late <- c.Host("c").Create(c.ctx, c.spec(1, "b")) }()
		time.Sleep(2 * time.Second)
		c.within(5*time.Second, "the level rises", func() bool { return c.Host("a").FinishUpgrade(c.ctx) == nil })
		c.create(1, 1, testmachine.Memory, 0, "a")
		c.HealAll()
		if err := <-late; !errors.Is(err, shard.ErrIDTaken) || c.count("b", nil) > 0 {
			t.Errorf("got %v, and b has %d replicas", err, c.count("b", nil))
		}
	})
}
