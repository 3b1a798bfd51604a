package host_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

// briefly is a context for a call that is expected to wait in vain.
func (c *faultCluster) briefly() context.Context {
	ctx, cancel := context.WithTimeout(c.ctx, 5*time.Second)
	c.t.Cleanup(cancel)
	return ctx
}

func (c *faultCluster) crashAll(names string) {
	for _, name := range names {
		c.Crash(string(name))
	}
}

func (c *faultCluster) restartAll(names string) {
	for _, name := range names {
		c.Restart(string(name))
	}
}

func TestRemoveSucceedsOnlyWhenNoQuorumIsLeft(t *testing.T) {
	hold := func(c *faultCluster) {
		c.must(c.Host("a").Shard(1).Change(c.ctx, shard.Change{Voters: c.on("def"), Hold: true}))
	}
	leaveBehind := func(c *faultCluster) {
		c.Crash("a")
		c.must(c.Host("g").Shard(1).Change(c.ctx, shard.Change{Voters: c.on("def")}))
		c.within(5*time.Second, "b and c have left", func() bool { return c.count("b", nil)+c.count("c", nil) == 0 })
		c.crashAll("def")
		c.Restart("a")
	}
	for name, test := range map[string]struct {
		prepare func(*faultCluster)
		down    string
		waits   string
	}{
		"a minority is down":               {down: "cdef"},
		"a majority is down":               {down: "bc", waits: "b, c"},
		"every member is down":             {down: "abc", waits: "a, b, c"},
		"a minority of each side is down":  {prepare: hold, down: "af"},
		"most of the new side is down":     {prepare: hold, down: "ef", waits: "e, f"},
		"only a stale replica is in reach": {prepare: leaveBehind, down: "def", waits: "d, e, f"},
	} {
		t.Run(name, func(t *testing.T) {
			withFaults(t, "abcdefg", nil, func(t *testing.T, c *faultCluster) {
				c.create(1, 1, testmachine.Memory, 0, "abc")
				if c.write("g", 1); test.prepare != nil {
					test.prepare(c)
				}
				c.crashAll(test.down)
				// The second call finds the data gone, and must come to the same answer.
				for range 2 {
					err := c.Host("g").Remove(c.briefly(), 1)
					if test.waits == "" {
						c.must(err)
					} else if !errors.Is(err, shard.ErrOutcomeUnknown) || !strings.Contains(err.Error(), "hosts "+test.waits+":") {
						t.Fatalf("got %v, want a wait for %s", err, test.waits)
					}
				}
				if test.waits == "" {
					for _, name := range c.Names() {
						c.Crash(name)
					}
					c.restartAll(test.down)
					if _, err := c.Host(test.down[:1]).Shard(1).Write(c.briefly(), nil); err == nil {
						t.Fatal("the removed shard took a write")
					}
					return
				}
				c.Restart("g")
				c.restartAll(test.down)
				for _, name := range c.Names() {
					c.within(5*time.Second, "the removal has reached "+name, func() bool { return c.count(name, nil) == 0 })
				}
			})
		})
	}
}

// At level 1 hosts cannot report what they held, so only all of them are proof.
func TestRemoveNeedsEveryHostAtLevelOne(t *testing.T) {
	withJournal(t, hosttest.Config{Configure: atLevelOne}, func(t *testing.T, f apiFixture) {
		f.Crash("c")
		err := f.Host("a").Remove(f.within(5*time.Second), 1)
		if !errors.Is(err, shard.ErrOutcomeUnknown) || !strings.Contains(err.Error(), "hosts c:") {
			t.Fatalf("got %v, want a wait for c", err)
		}
		f.Restart("c")
		f.ok(f.Host("a").Remove(f.ctx, 1))
	})
}
