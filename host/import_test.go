package host_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

func (c *faultCluster) export(name string, id shard.ID) []byte {
	c.t.Helper()
	var b bytes.Buffer
	c.must(c.Host(name).Shard(id).Export(c.ctx, &b))
	return b.Bytes()
}

func (c *faultCluster) upTo(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(c.ctx, d)
	c.t.Cleanup(cancel)
	return ctx
}

func (c *faultCluster) refused(err, want error) {
	c.t.Helper()
	if !errors.Is(err, want) {
		c.t.Fatalf("got %v, want %v", err, want)
	}
}

func TestAnExportBecomesAShard(t *testing.T) {
	for _, kind := range []string{testmachine.Memory, testmachine.Disk} {
		for _, padding := range []int{0, 2<<20 + 17} {
			withFaults(t, "abcd", nil, func(t *testing.T, c *faultCluster) {
				c.create(1, 1, kind, padding, "abc")
				for range 5 {
					c.write("a", 1)
				}
				source, err := c.Host("a").Shard(1).Status(c.ctx)
				c.must(err)
				// Host d has no replica of the first shard, and host a none of the second.
				stream, spec := c.export("d", 1), host.Spec{ID: 2, Voters: c.on("bcd")}
				c.must(c.Host("a").Import(c.ctx, spec, bytes.NewReader(stream)))
				if n := c.write("b", 2); n != 6 {
					t.Fatalf("the first write to the copy is number %d", n)
				}
				copied, err := c.Host("a").Shard(2).Status(c.ctx)
				if c.must(err); copied.Last <= source.Last || copied.Term <= source.Term {
					t.Errorf("the copy is at %d in term %d, after %d in term %d", copied.Last, copied.Term, source.Last, source.Term)
				}
				for _, name := range c.Names() {
					c.Crash(name)
					c.Restart(name)
				}
				c.must(c.Host("c").Import(c.ctx, spec, bytes.NewReader(stream)))
				spec.Kind, spec.Params = kind, testmachine.Padding(padding)
				c.must(c.Host("d").Create(c.ctx, spec))
				if n := c.write("b", 2); n != 7 {
					t.Fatalf("after crashes and repeats the next write is number %d", n)
				}
				c.agree(2, 3)
				c.refused(c.Host("a").Import(c.ctx, spec, bytes.NewReader(c.export("b", 2))), shard.ErrIDTaken)
				c.refused(c.Host("a").Import(c.ctx, host.Spec{ID: 1, Voters: c.on("abc")}, bytes.NewReader(stream)), shard.ErrIDTaken)
			})
		}
	}
}

func TestAnExportIsNeverStale(t *testing.T) {
	withFaults(t, "abc", nil, func(t *testing.T, c *faultCluster) {
		c.create(1, 1, testmachine.Memory, 0, "abc")
		c.must(c.Host("c").Shard(1).TransferLeadership(c.ctx, c.on("c")[0]))
		c.Partition("c")
		c.write("a", 1)
		var stale bytes.Buffer
		if err := c.Host("c").Shard(1).Export(c.upTo(5*time.Second), &stale); err == nil || stale.Len() > 0 {
			t.Fatalf("a deposed leader exported %d bytes: %v", stale.Len(), err)
		}
		c.HealAll()
		c.must(c.Host("a").Import(c.ctx, host.Spec{ID: 2}, bytes.NewReader(c.export("c", 1))))
		if n := c.write("a", 2); n != 2 {
			t.Errorf("the export lacks a write: the next is number %d", n)
		}
	})
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestAnExportThatFailsHarmsNothing(t *testing.T) {
	withFaults(t, "abcd", nil, func(t *testing.T, c *faultCluster) {
		c.create(1, 1, testmachine.Memory, 4<<20, "abc")
		full := errors.New("full")
		c.refused(c.Host("d").Shard(1).Export(c.ctx, writerFunc(func([]byte) (int, error) {
			c.write("d", 1) // the shard goes on while the reader is slow
			return 0, full
		})), full)
		leader := c.Leader(1)
		c.within(time.Second, "the view is closed", func() bool { return c.machines[leader].Views.Load() == 0 })

		var partial bytes.Buffer
		err := c.Host("d").Shard(1).Export(c.ctx, writerFunc(func(p []byte) (int, error) {
			c.Partition(leader)
			return partial.Write(p)
		}))
		if err == nil || c.ctx.Err() != nil {
			t.Fatalf("an export from a host that was cut off ended with %v", err)
		}
		c.HealAll()
		c.refused(c.Host("d").Import(c.ctx, host.Spec{ID: 2}, &partial), shard.ErrBadExport)
		c.refused(c.Host("d").ImportSnapshot(c.ctx, host.Spec{ID: 2, Kind: testmachine.Memory}, 0, iotest.ErrReader(full)), full)
		c.create(2, 2, testmachine.Disk, 0, "abc") // neither took the ID
	})
}

// A death at any point of an import leaves no shard or the whole one, and a retry finishes.
func TestAnImportSurvivesADeathMidway(t *testing.T) {
	slow := func(c *host.Config) { c.SnapshotBytesPerSecond = 1 << 20 }
	for _, victim := range []string{"d", "b"} {
		for _, after := range []time.Duration{100 * time.Millisecond, 1500 * time.Millisecond, 3500 * time.Millisecond} {
			withFaults(t, "abcd", slow, func(t *testing.T, c *faultCluster) {
				c.create(1, 1, testmachine.Disk, 3<<19, "abc")
				c.write("a", 1)
				stream, importer := c.export(c.Leader(1), 1), c.Host("d")
				spec := host.Spec{ID: 2, Kind: testmachine.Disk, Params: testmachine.Padding(3 << 19), Voters: c.on("abc")}
				ended := make(chan error)
				go func() { ended <- importer.Import(c.ctx, spec, bytes.NewReader(stream)) }()
				time.Sleep(after)
				c.Crash(victim)
				if err := <-ended; err != nil && victim != "d" {
					t.Fatalf("one voter's death failed the import: %v", err)
				}
				c.Restart(victim)
				_ = c.Host("c").Create(c.upTo(3*time.Second), spec) // it may wait, but must not found
				for _, name := range c.Names() {
					if got, err := c.Host(name).Shard(2).ReadStale(c.upTo(time.Second), nil); err == nil && testmachine.Parse(got).Count != 1 {
						t.Fatalf("%s serves %v", name, testmachine.Parse(got))
					}
				}
				c.must(c.Host("a").Import(c.ctx, spec, bytes.NewReader(stream)))
				if n := c.write("a", 2); n != 2 {
					t.Fatalf("the first write is number %d", n)
				}
				c.agree(2, 3)
			})
		}
	}
}

func TestImportingRawBytes(t *testing.T) {
	var dir string
	withFaults(t, "abc", func(c *host.Config) { dir = c.Dir }, func(t *testing.T, c *faultCluster) {
		state, spec := "\x00\x00\x00\x00\x00\x00\x00\x29"+"hashhash", host.Spec{ID: 1, Kind: testmachine.Memory}
		c.must(c.Host("a").ImportSnapshot(c.ctx, spec, 5000, strings.NewReader(state)))
		p := c.Host("b").Shard(1).Submit(c.ctx, nil)
		got, err := p.Wait()
		if c.must(err); testmachine.Parse(got).Count != 42 || p.Index() <= 5000 {
			t.Errorf("got %v at index %d", testmachine.Parse(got), p.Index())
		}

		spec.ID = 2
		c.refused(c.Host("c").ImportSnapshot(c.ctx, spec, 1<<63, strings.NewReader(state)), shard.ErrTooLarge)
		garbage := io.MultiReader(strings.NewReader(state), bytes.NewReader(make([]byte, 100<<10)))
		c.refused(c.Host("c").ImportSnapshot(c.ctx, spec, 0, garbage), shard.ErrReplicaFailed)
		if got, err := c.Host("a").Shard(2).ReadStale(c.upTo(3*time.Second), nil); err == nil {
			t.Errorf("a shard that could not be restored serves %x", got)
		}
		c.must(c.Host("a").Remove(c.ctx, 2))
		c.within(time.Second, "the images are deleted", func() bool {
			files, err := c.disks["c"].List(filepath.Join(dir, "snapshots"))
			return err == nil && len(files) == 0
		})
	})
}

func TestCopiesNeedTheirVersions(t *testing.T) {
	withFaults(t, "abc", func(c *host.Config) { c.MaxLevel = 1 }, func(t *testing.T, c *faultCluster) {
		c.create(1, 1, testmachine.Memory, 0, "abc")
		c.refused(c.Host("a").Shard(1).Export(c.ctx, io.Discard), shard.ErrNeedsUpgrade)
		c.refused(c.Host("a").ImportSnapshot(c.ctx, host.Spec{ID: 2, Kind: testmachine.Memory}, 0, strings.NewReader("")), shard.ErrNeedsUpgrade)
	})
	var stream []byte
	withFaults(t, "a", func(c *host.Config) { c.AppVersion = 3 }, func(_ *testing.T, c *faultCluster) {
		c.create(1, 1, testmachine.Memory, 0, "a")
		stream = c.export("a", 1)
	})
	withFaults(t, "a", func(c *host.Config) { c.AppVersion = 2 }, func(_ *testing.T, c *faultCluster) {
		c.refused(c.Host("a").Import(c.ctx, host.Spec{ID: 1}, bytes.NewReader(stream)), shard.ErrNeedsUpgrade)
	})
}
