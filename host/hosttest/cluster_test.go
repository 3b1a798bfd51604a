package hosttest_test

import (
	"context"
	"errors"
	"io/fs"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/internal/base/vfs"
)

func TestCutIsOneWayAndPartitionIsBoth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := hosttest.New(t, hosttest.Config{Machines: machines})
		hears := func(name, other string) bool {
			m, err := c.Host(name).Lookup(other)
			return err == nil && m.Live
		}
		time.Sleep(time.Second)
		c.Partition("a")
		time.Sleep(5 * time.Second)
		if hears("a", "b") || hears("c", "a") || !hears("b", "c") {
			t.Error("the partition is not between a and the rest")
		}
		c.HealAll()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if err := errors.Join(c.Host("a").Create(ctx, host.Spec{ID: 1, Kind: "sum"}), c.Host("a").Shard(1).TransferLeadership(ctx, c.IDs("a")[0])); err != nil {
			t.Fatal(err)
		}
		if _, err := host.Bind(sum, c.Host("b").Shard(1)).Write(ctx, 1); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Second)
		c.Cut("a", "b")
		host.Bind(sum, c.Host("b").Shard(1)).Submit(ctx, 1)
		synctest.Wait()
		for name, want := range map[string]int{"a": 2, "b": 1} {
			if got, err := host.Bind(sum, c.Host(name).Shard(1)).ReadStale(ctx, struct{}{}); err != nil || got != want {
				t.Errorf("%s has %d, %v, want %d", name, got, err, want)
			}
		}
	})
}

func TestCrashLosesUnsyncedFilesAndStopDoesNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var disk vfs.FS
		c := hosttest.New(t, hosttest.Config{Hosts: []string{"a"}, Configure: func(c *host.Config) { disk = vfs.For(c.Dir) }})
		id := c.Host("a").ID()
		if err := disk.MkdirAll("other"); err != nil {
			t.Fatal(err)
		}
		const files = 26
		for i := range files {
			f, err := disk.Create("other/" + string(rune('a'+i)))
			if err != nil || f.Close() != nil {
				t.Fatal(err)
			}
		}
		left := func() int {
			names, err := disk.List("other")
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				t.Fatal(err)
			}
			return len(names)
		}
		if c.Restart("a"); left() != files {
			t.Errorf("a restart left %d files", left())
		}
		if c.Crash("a"); c.Host("a") != nil || left() == files {
			t.Errorf("a crash left the host up, or all %d files", left())
		}
		if c.Restart("a").ID() != id {
			t.Error("the host lost its identity")
		}
	})
}
