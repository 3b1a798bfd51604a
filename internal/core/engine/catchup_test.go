package engine_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

const catchUpBytes = 4 << 20

func keepLog(c *engine.Config) { c.CatchUpBytes = catchUpBytes }

// fill writes so many bytes to each of some shards, with time for collections, and
// returns how many writes each took.
func (h *host) fill(bytes int, ids ...shard.ID) (writes uint64) {
	const size = 16 << 10
	for ; int(writes)*size < bytes; writes++ {
		for _, id := range ids {
			h.cluster.result(h.startWrite(id, size))
		}
		h.cluster.tick(1)
	}
	return writes
}

// withOneDown makes three shards, and stops c.
func withOneDown(t *testing.T, f flavour, tune ...func(*engine.Config)) (cl *cluster, a, b, c *host) {
	cl = newCluster(t, 3, append([]func(*engine.Config){smallMemory, keepLog}, tune...)...)
	a, b, c = cl.abc()
	cl.create(f, 1, 3, a, b, c)
	c.crash()
	return cl, a, b, c
}

func TestAFollowerCatchesUpFromTheLogOnDisk(t *testing.T) {
	cl, a, b, c := withOneDown(t, onDisk)
	writes := a.fill(512<<10, 1, 2, 3)
	// The entries on disk are of several terms, and one changes the members.
	cl.result(a.submit(1, codec.OpTransfer, nil, &engine.Detail{Index: uint64(b.id)}))
	a.change(2, []*host{a, b}, c)
	writes += a.fill(512<<10, 1, 2, 3)
	if used := a.Usage(); used.Retained > a.config.MemoryBytes || used.Log < 3<<20 {
		t.Fatalf("the log should be on disk and not in memory: %+v", used)
	}
	c.start()
	for id := range shard.ID(3) {
		cl.agree(id+1, writes, a, b, c)
	}
	if n := c.saw(replica.SnapshotInstalled); n > 0 {
		t.Errorf("c took %d snapshots", n)
	}
	cl.within(10*timeout, "the kept log is released", func() bool {
		return max(a.Usage().Log, b.Usage().Log) < 2*a.config.LogBytes && a.Usage().Retained == 0
	})
}

func TestTheLogForAFollowerGivesWay(t *testing.T) {
	for name, c := range map[string]struct {
		flavour    flavour
		free, kept int64
	}{
		"to its bound":          {onDisk, 1 << 40, catchUpBytes},
		"to a full disk":        {onDisk, 2 << 20, 512 << 10},
		"to a cheaper snapshot": {plain, 1 << 40, 0},
	} {
		t.Run(name, func(t *testing.T) {
			cl, a, b, late := withOneDown(t, c.flavour, func(config *engine.Config) {
				config.FreeBytes = func() (int64, error) { return c.free, nil }
			})
			cl.watch = func() {
				if got := a.Usage().Log; got > c.kept+2*a.config.LogBytes {
					t.Fatalf("the log has %d bytes", got)
				}
			}
			writes := a.fill(int(c.kept)+1<<20, 1)
			late.start()
			cl.agree(1, writes, a, b, late)
			if n := late.saw(replica.SnapshotInstalled); n != 1 {
				t.Errorf("the follower took %d snapshots", n)
			}
		})
	}
}

func TestALogThatCannotBeReadBackIsReported(t *testing.T) {
	var log bytes.Buffer
	cl, a, b, c := withOneDown(t, onDisk, func(c *engine.Config) { c.Logger = slog.New(slog.NewTextHandler(&log, nil)) })
	writes := a.fill(1<<20, 1)
	a.fs.SetHook(func(op memfs.Op) error {
		if op.Kind == memfs.OpRead && strings.Contains(op.Name, engine.LogDir) {
			return errors.New("bad sector")
		}
		return nil
	})
	c.start()
	cl.agree(1, writes, a, b, c)
	if n := c.saw(replica.SnapshotInstalled); n != 1 || strings.Count(log.String(), "bad sector") != 1 {
		t.Errorf("the follower took %d snapshots, and the hosts logged:\n%s", n, &log)
	}
}

// slowStream lets time pass, and a shard be written to, while a snapshot is on its way.
type slowStream struct {
	io.WriteCloser
	meanwhile func()
}

func (s slowStream) Close() error {
	s.meanwhile()
	return s.WriteCloser.Close()
}

// whileCopying has a run a function in the middle of each snapshot that it sends.
func whileCopying(a *host, meanwhile func()) {
	a.config.OpenStream = func(ctx context.Context, to shard.HostID, header []byte) (replica.Stream, error) {
		s, err := a.openStream(ctx, to, header)
		return slowStream{s, meanwhile}, err
	}
	a.restart()
}

func TestOneSnapshotIsEnoughThoughMoreIsWrittenMeanwhileThanFitsInMemory(t *testing.T) {
	for _, kind := range []string{testmachine.Memory, testmachine.Disk} {
		cl := newCluster(t, 3, smallMemory, keepLog)
		a, b, c := cl.abc()
		var writes uint64
		whileCopying(a, func() { writes += a.fill(1<<20, 1) })
		cl.create(flavour{kind, 5000}, 1, 1, a)
		a.change(1, []*host{a}, b)
		a.change(1, []*host{a, b, c})
		cl.agree(1, writes, a, b, c)
		if b.saw(replica.SnapshotInstalled) != 1 || c.saw(replica.SnapshotInstalled) != 1 {
			t.Errorf("%s: b took %d snapshots, and c %d", kind, b.saw(replica.SnapshotInstalled), c.saw(replica.SnapshotInstalled))
		}
	}
}

func TestACopyThatIsSlowerThanTheWritesIsReported(t *testing.T) {
	var log bytes.Buffer
	cl := newCluster(t, 2, smallMemory, keepLog, func(c *engine.Config) { c.Logger = slog.New(slog.NewTextHandler(&log, nil)) })
	a, b := cl.hosts[0], cl.hosts[1]
	outpaced := func() bool { return a.status(1).Members[1].Outpaced }
	var duringCopy bool
	whileCopying(a, func() {
		a.fill(1<<20, 1)
		duringCopy = outpaced()
	})
	cl.create(flavour{testmachine.Disk, 5000}, 1, 1, a)
	a.change(1, []*host{a, b})
	if n := strings.Count(log.String(), "cannot catch up"); n != 1 || !duringCopy {
		t.Errorf("the log has %d warnings, and the status said %t", n, duringCopy)
	}
	cl.within(timeout, "the report ends", func() bool { return !outpaced() })
}

func TestARestartLeavesTheLogOnDisk(t *testing.T) {
	for _, f := range []flavour{plain, onDisk} {
		cl := newCluster(t, 2, smallMemory, func(c *engine.Config) { c.LogBytes = 64 << 20 })
		a, b := cl.hosts[0], cl.hosts[1]
		cl.create(f, 1, 1, a)
		writes := a.fill(1<<20, 1)
		a.change(1, []*host{a, b})
		if f == plain {
			cl.result(a.startSplit(f))
		}
		b.restart()
		writes += a.fill(3<<20, 1)
		want := a.read(1)

		b.crash()
		a.restart()
		if held := a.replica(1).Log().BytesAfter(0); held > a.config.MemoryBytes/2 {
			t.Errorf("%s: the start holds %d bytes of a log of %d", f.kind, held, a.Usage().Log)
		}
		cl.watch = func() {
			if got := a.Usage().Unapplied; got > 2<<20 {
				t.Fatalf("%s: %d bytes wait for the state machine", f.kind, got)
			}
		}
		b.start()
		cl.agree(1, writes, a, b)
		if got := a.holds(1); got != want || a.saw(replica.SnapshotInstalled) > 0 {
			t.Errorf("%s: a holds %v after %d snapshots, want %v", f.kind, got, a.saw(replica.SnapshotInstalled), want)
		}
	}
}

// A checkpoint's record holds all that was written while its state machine was syncing,
// which may be more than a frame can. Those entries also overspend the budget for the log
// in memory, which giving up the log on disk would not mend.
func TestALargeRecordIsSentInSeveralAppends(t *testing.T) {
	cl, a, b, c := withOneDown(t, onDisk, func(c *engine.Config) { c.CatchUpBytes = 64 << 20 })
	cl.result(a.submit(1, codec.OpTransfer, nil, &engine.Detail{Index: uint64(a.id)}))
	a.stalled["job"] = true
	writes := a.fill(3<<20, 1)
	clear(a.stalled)
	cl.tick(timeout)

	cl.lose = func(m *codec.Message) bool {
		var size int64
		for _, e := range m.Entries {
			size += e.Size()
		}
		if size > 2<<20 {
			t.Fatalf("one append has %d bytes", size)
		}
		return false
	}
	c.start()
	cl.agree(1, writes, a, b, c)
	if n := c.saw(replica.SnapshotInstalled); n > 0 {
		t.Errorf("c took %d snapshots", n)
	}
}

func TestALongReplayKeepsNeitherItsLogNorNewEntriesInMemory(t *testing.T) {
	cl := newCluster(t, 3, keepLog, func(c *engine.Config) { c.MemoryBytes, c.LogBytes = 16<<20, 64<<20 })
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	cl.result(a.submit(1, codec.OpTransfer, nil, &engine.Detail{Index: uint64(a.id)}))
	const writes = 40
	fill := func() {
		for range writes {
			cl.result(a.startWrite(1, 256<<10))
		}
	}
	fill()
	c.config.LogBytes = 1 << 20
	c.restart()
	c.stalled["apply"] = true
	cl.watch = func() {
		if used := c.Usage(); used.Unapplied > 7<<20 || c.stalled["apply"] && used.Retained > 6<<20 {
			t.Fatalf("c uses %+v", used)
		}
	}
	fill()
	cl.tick(40 * timeout) // long enough for a collection to give up on a state machine
	clear(c.stalled)
	cl.agree(1, 2*writes, a, c)
}

func TestASnapshotOvertakesAReplay(t *testing.T) {
	cl := newCluster(t, 3, smallMemory, func(c *engine.Config) { c.LogBytes = 64 << 20 })
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	writes := a.fill(256<<10, 1)
	c.restart()
	c.stalled["job"] = true // so its first read of the log is under way
	cl.sever(c)
	writes += a.outrun(1)
	cl.heal()
	cl.within(10*timeout, "c has the snapshot", func() bool { return c.replica(1).Log().Compacted() > writes })
	clear(c.stalled)
	writes += a.fill(32<<10, 1)
	cl.agree(1, writes, a, c)
}

func TestARestartLeavesOnDiskNoEntryThatMayBeOverwritten(t *testing.T) {
	eachFlavour(t, func(t *testing.T, f flavour) {
		cl := newCluster(t, 3, smallMemory, func(c *engine.Config) { c.LogBytes = 64 << 20 })
		a, b, c := cl.abc()
		cl.create(f, 1, 1, a, b, c)
		writes := a.fill(128<<10, 1)
		cl.sever(a)
		a.startWrite(1, 128<<10) // more than a restart keeps in memory
		cl.tick(1)
		committed := a.status(1).Commit
		a.restart()
		if log := a.replica(1).Log(); log.Last() <= committed || log.Evicted() == 0 || log.Evicted() > committed {
			t.Fatalf("of %d entries, %d are committed and %d were left on disk", log.Last(), committed, log.Evicted())
		}
		b.write(1)
		cl.heal()
		cl.agree(1, writes+1, b, c, a)
	})
}
