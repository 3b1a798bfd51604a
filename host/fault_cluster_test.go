package host_test

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

// A faultCluster is hosts whose disks and state machines the test can reach.
type faultCluster struct {
	*hosttest.Cluster
	t        *testing.T
	ctx      context.Context
	disks    map[string]*memfs.FS
	machines map[string]*testmachine.Machines
}

// withFaults runs a test on the fake clock, with a host for each letter of names.
func withFaults(t *testing.T, names string, tune func(*host.Config), test func(*testing.T, *faultCluster)) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
		defer cancel()
		c := &faultCluster{t: t, ctx: ctx, disks: map[string]*memfs.FS{}, machines: map[string]*testmachine.Machines{}}
		c.Cluster = hosttest.New(t, hosttest.Config{Hosts: strings.Split(names, ""), Configure: func(config *host.Config) {
			if c.disks[config.Name] == nil {
				disk := vfs.For(config.Dir).(*memfs.FS)
				c.disks[config.Name], c.machines[config.Name] = disk, &testmachine.Machines{FS: disk}
			}
			config.Machines, config.Logger = c.machines[config.Name].Factories(), slog.New(slog.DiscardHandler)
			if tune != nil {
				tune(config)
			}
		}})
		test(t, c)
	})
}

func (c *faultCluster) must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

// on returns the identities of the hosts named by the letters.
func (c *faultCluster) on(names string) []shard.HostID { return c.IDs(strings.Split(names, "")...) }

func (c *faultCluster) create(first, last shard.ID, kind string, padding int, voters string) {
	c.t.Helper()
	var specs []host.Spec
	for id := first; id <= last; id++ {
		specs = append(specs, host.Spec{ID: id, Kind: kind, Params: testmachine.Padding(padding), Voters: c.on(voters)})
	}
	c.must(c.Host("a").Create(c.ctx, specs...))
}

func (c *faultCluster) write(name string, id shard.ID) uint64 {
	c.t.Helper()
	result, err := c.Host(name).Shard(id).Write(c.ctx, nil)
	c.must(err)
	return testmachine.Parse(result).Count
}

// count returns how many of a host's replicas pass a test.
func (c *faultCluster) count(name string, test func(shard.Status) bool) (n int) {
	c.t.Helper()
	replicas, err := c.Host(name).Replicas(c.ctx)
	c.must(err)
	for _, s := range replicas {
		if test == nil || test(s) {
			n++
		}
	}
	return n
}

func (c *faultCluster) leaders(name string) int {
	c.t.Helper()
	return c.count(name, func(s shard.Status) bool { return s.Leader == s.Host })
}

// within waits for a condition, for a time on the fake clock.
func (c *faultCluster) within(limit time.Duration, what string, holds func() bool) {
	c.t.Helper()
	for start := time.Now(); !holds(); time.Sleep(100 * time.Millisecond) {
		if time.Since(start) >= limit {
			c.t.Fatalf("after %v it is not yet so that %s", limit, what)
		}
	}
}

// agree checks that all of a shard's replicas have one hash.
func (c *faultCluster) agree(id shard.ID, replicas int) {
	c.t.Helper()
	sums, err := c.Host("a").Shard(id).Checksums(c.ctx)
	c.must(err)
	if len(sums) != replicas || slices.ContainsFunc(sums, func(s host.Checksum) bool { return s.Err != nil || s.Sum != sums[0].Sum }) {
		c.t.Fatalf("shard %d should have %d equal hashes: %v", id, replicas, sums)
	}
}

// onFiles has a hook see one kind of operation, on the files whose names end in a suffix.
func (c *faultCluster) onFiles(name string, kind memfs.OpKind, suffix string, hook func() error) {
	c.disks[name].SetHook(func(op memfs.Op) error {
		if op.Kind == kind && strings.HasSuffix(op.Name, suffix) {
			return hook()
		}
		return nil
	})
}

// keepWriting writes to shards in turn until stop is called, which returns how
// many writes each took. A write that fails, fails the test.
func (c *faultCluster) keepWriting(name string, pause time.Duration, size int, ids ...shard.ID) (stop func() uint64) {
	h := c.Host(name)
	var stopped atomic.Bool
	var rounds uint64
	var wg sync.WaitGroup
	wg.Go(func() {
		for ; !stopped.Load(); rounds++ {
			var pending []*host.Pending
			for _, id := range ids {
				pending = append(pending, h.Shard(id).Submit(c.ctx, make([]byte, size)))
			}
			for _, p := range pending {
				if _, err := p.Wait(); err != nil {
					c.t.Errorf("a write through %s failed: %v", name, err)
					return
				}
			}
			time.Sleep(pause)
		}
	})
	stop = func() uint64 {
		stopped.Store(true)
		wg.Wait()
		return rounds
	}
	c.t.Cleanup(func() { stop() })
	return stop
}

func shardRange(first, last shard.ID) (ids []shard.ID) {
	for id := first; id <= last; id++ {
		ids = append(ids, id)
	}
	return ids
}
