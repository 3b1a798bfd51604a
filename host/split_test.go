package host_test

import (
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

// The parent would give up a second part, and the child, which exists, would not take it.
func TestASplitIntoAUsedIDIsRefused(t *testing.T) {
	withFaults(t, "abcde", nil, func(t *testing.T, c *faultCluster) {
		c.create(1, 1, testmachine.Memory, 0, "abc")
		c.must(c.Host("a").Shard(1).Split(c.ctx, 2, testmachine.Padding(0)))
		refused := func(what string) {
			t.Helper()
			for _, via := range []string{"a", "e"} {
				if err := c.Host(via).Shard(1).Split(c.ctx, 2, testmachine.Padding(1)); !errors.Is(err, shard.ErrIDTaken) {
					t.Errorf("another part for %s, through %s, got %v", what, via, err)
				}
			}
		}
		refused("the same child")
		c.must(c.Host("e").Shard(1).Split(c.ctx, 2, testmachine.Padding(0)))
		c.must(c.Host("a").Remove(c.ctx, 2))
		refused("a removed child")
	})
}

func TestRemoveDuringASplit(t *testing.T) {
	for _, removed := range []shard.ID{1, 2} {
		for delay := time.Duration(0); delay < 80*time.Millisecond; delay += 18 * time.Millisecond {
			t.Run(fmt.Sprintf("shard %d after %v", removed, delay), func(t *testing.T) {
				withFaults(t, "abcd", nil, func(t *testing.T, c *faultCluster) {
					c.create(1, 1, testmachine.Memory, 0, "abc")
					c.write("d", 1)
					// Disks of different speeds have the hosts at different steps of the split.
					for i, name := range c.Names() {
						c.onFiles(name, memfs.OpSync, ".seg", func() error { time.Sleep(time.Duration(i+1) * 3 * time.Millisecond); return nil })
					}
					var wg sync.WaitGroup
					var split error
					ctx := c.briefly()
					wg.Go(func() { split = c.Host("d").Shard(1).Split(ctx, 2, testmachine.Padding(0)) })
					time.Sleep(delay)
					c.Partition("c")
					err := c.Host("d").Remove(c.briefly(), removed)
					wg.Wait()
					if err != nil && !errors.Is(err, shard.ErrOutcomeUnknown) {
						t.Fatal(err)
					}
					c.HealAll()
					for _, name := range c.Names() {
						c.within(5*time.Second, "the removal has reached "+name, func() bool {
							return c.count(name, func(s shard.Status) bool { return s.ID == removed }) == 0
						})
					}
					if other := 3 - removed; other == 1 || split == nil {
						if n := c.write("d", other); n != 2 {
							t.Errorf("the next write to shard %d is number %d", other, n)
						}
					}
				})
			})
		}
	}
}
