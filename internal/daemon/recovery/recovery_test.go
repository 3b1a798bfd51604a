package recovery

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/wal"
	"github.com/rafthost/raft-host/internal/datadir"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport/memory"
)

const keys = 40

var quiet = slog.New(slog.DiscardHandler)

// A world is hosts on real disk and a network in memory.
type world struct {
	t       *testing.T
	ctx     context.Context
	root    string
	network *memory.Network
	hosts   map[string]*member
}

type member struct {
	*kv.Store
	cluster *cluster.Cluster
	db      *kv.DB
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

// newWorld founds a cluster of two shards with three replicas, and fills it.
func newWorld(t *testing.T) *world {
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	w := &world{t, ctx, t.TempDir(), memory.NewNetwork(), map[string]*member{}}
	t.Cleanup(w.stopAll)
	founders := map[string]string{"a": "a", "b": "b", "c": "c"}
	for name := range founders {
		w.start(name, founders)
	}
	for _, m := range w.hosts {
		w.must(m.cluster.Ready(ctx))
	}
	w.must(w.hosts["a"].cluster.SetBalance(ctx, false))
	w.put("a", "first")
	return w
}

func (w *world) dir(name string) string { return filepath.Join(w.root, name) }

func (w *world) start(name string, founders map[string]string) *member {
	w.t.Helper()
	db, err := kv.OpenDB(filepath.Join(w.dir(name), datadir.Store), kv.Config{Logger: quiet})
	w.must(err)
	space, err := db.Space(2)
	w.must(err)
	peers, err := w.network.Listen(name)
	w.must(err)
	c, err := cluster.Open(cluster.Config{Spaces: []cluster.Space{space}, Host: host.Config{
		Name: name, Dir: w.dir(name), Transport: peers, Founders: founders, ElectionTimeout: 200 * time.Millisecond, Logger: quiet,
	}})
	w.must(err)
	w.hosts[name] = &member{kv.NewStore(c, db), c, db}
	return w.hosts[name]
}

func (w *world) stop(name string) {
	m := w.hosts[name]
	delete(w.hosts, name)
	w.must(errors.Join(m.Close(), m.cluster.Close(), m.db.Close()))
}

func (w *world) stopAll() {
	for name := range w.hosts {
		w.stop(name)
	}
}

func (w *world) ids(names ...string) (ids []shard.HostID) {
	for _, name := range names {
		ids = append(ids, w.hosts[name].cluster.Host().ID())
	}
	return ids
}

func key(i int) []byte { return fmt.Append(nil, "key", i) }

// put sets every key, and returns the highest version.
func (w *world) put(name, value string) (highest uint64) {
	w.t.Helper()
	for i := range keys {
		version, err := w.hosts[name].Put(w.ctx, key(i), []byte(value))
		w.must(err)
		highest = max(highest, version)
	}
	return highest
}

// level waits until every live replica of some shards has applied all of them.
func (w *world) level(ids ...shard.ID) {
	for _, id := range ids {
		_, err := w.hosts["a"].cluster.Host().Shard(id).Checksums(w.ctx)
		w.must(err)
	}
}

// recover stops every host, and starts one again alone.
func (w *world) recover(name string) *Report {
	w.t.Helper()
	w.stopAll()
	plan, err := Run(w.ctx, w.dir(name), false, quiet)
	w.must(err)
	done, err := Run(w.ctx, w.dir(name), true, quiet)
	w.must(err)
	if plan.Kept = done.Kept; fmt.Sprint(plan) != fmt.Sprint(done) || done.Kept == "" {
		w.t.Errorf("the plan was %+v, and the outcome %+v", plan, done)
	}
	w.start(name, nil)
	return done
}

// want requires the report's shards, and a value in the keys of all that are not lost.
func (w *world) want(name string, r *Report, shards, value string) {
	w.t.Helper()
	var got []string
	for _, s := range r.Shards {
		got = append(got, fmt.Sprint(s.Slots, map[bool]string{true: "lost"}[s.Lost]))
	}
	if strings.Join(got, " ") != shards {
		w.t.Errorf("the shards are %q, want %q", got, shards)
	}
	for i := range keys {
		slot, want := ops.Slot(key(i)), value
		if slices.ContainsFunc(r.Shards, func(s Shard) bool { return s.Lost && s.Slots[0] <= slot && slot <= s.Slots[1] }) {
			want = ""
		}
		if got, err := w.hosts[name].Get(w.ctx, key(i)); err != nil && !errors.Is(err, ops.ErrNotFound) || string(got.Value) != want {
			w.t.Errorf("%s = %q, %v; want %q", key(i), got.Value, err, want)
		}
	}
	w.put(name, "after")
}

func TestASurvivorThatMissedASplitKeepsTheParentWhole(t *testing.T) {
	w := newWorld(t)
	w.level(1, 2)
	w.stop("c")
	_, err := w.hosts["a"].Split(w.ctx, 4000)
	w.must(err)
	lostVersion := w.put("a", "missed")
	// Its map may well be newer than its shards.
	w.stopAll()
	w.must(os.Rename(filepath.Join(w.dir("a"), datadir.Map), filepath.Join(w.dir("c"), datadir.Map)))

	r := w.recover("c")
	if version, err := w.hosts["c"].Put(w.ctx, []byte("new"), nil); err != nil || version <= lostVersion {
		t.Errorf("a write got version %d, %v, and a lost one had %d", version, err, lostVersion)
	}
	w.want("c", r, "[0 8191] [8192 16383]", "first")
	_, err = w.hosts["c"].Split(w.ctx, 4000)
	w.must(err)
}

// receive adds an entry to a stopped host's log, as from a leader that died
// before it said more.
func (w *world) receive(name string, id shard.ID, kind raft.EntryKind, data []byte) {
	stored, err := datadir.Check(w.dir(name), name)
	w.must(err)
	var s replica.Stored
	log, err := wal.Open(vfs.OS, filepath.Join(w.dir(name), datadir.Log), wal.Options{Identity: uint64(stored.Self.ID)}, func(_ wal.Batch, batch []byte) error {
		return codec.DecodeBatch(batch, func(r *codec.Record) error {
			if r.Shard != id {
				return nil
			}
			return s.Fold(r, wal.Part{})
		})
	})
	w.must(err)
	entry := raft.Entry{Index: s.Snapshot.Meta.Index + uint64(len(s.Entries)) + 1, Term: s.State.Term, Kind: kind, Data: data}
	w.must(log.Write(codec.AppendRecord(nil, &codec.Record{Shard: id, Replica: s.Replica, State: s.State, Entries: []raft.Entry{entry}})))
	w.must(log.Close())
}

func TestSplitsThatOnlyTheLogKnowsTakeEffect(t *testing.T) {
	w := newWorld(t)
	w.level(1, 2)
	w.stopAll()
	// The parameters are a range's start, end and generation, in protobuf.
	w.receive("c", 1, raft.EntrySplit, codec.EncodeSplit(3, []byte("\x0a\x03"+ops.SlotKey(4000)+"\x12\x03"+ops.SlotKey(8192)+"\x18\x02")))
	w.receive("c", 1, raft.EntrySplit, codec.EncodeSplit(4, []byte("\x0a\x03"+ops.SlotKey(2000)+"\x12\x03"+ops.SlotKey(4000)+"\x18\x03")))
	r := w.recover("c")
	w.want("c", r, "[0 1999] [2000 3999] [4000 8191] [8192 16383]", "first")
	if r.Shards[0].Unconfirmed < 2 {
		t.Errorf("%d entries are reported as unconfirmed", r.Shards[0].Unconfirmed)
	}
}

func TestAJointShardAndOneThatMovedAway(t *testing.T) {
	w := newWorld(t)
	h := w.hosts["a"].cluster.Host()
	_, err := w.hosts["a"].Split(w.ctx, 4000)
	w.must(err)
	w.must(h.Shard(1).Change(w.ctx, shard.Change{Voters: w.ids("a", "b"), Hold: true}))
	for _, id := range []shard.ID{3, cluster.DirectoryID} {
		w.must(h.Shard(id).Change(w.ctx, shard.Change{Voters: w.ids("a", "b")}))
	}
	for {
		replicas, err := w.hosts["c"].cluster.Host().Replicas(w.ctx)
		if w.must(err); len(replicas) == 2 {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	w.level(1, 2)
	w.stopAll()
	w.must(os.Remove(filepath.Join(w.dir("c"), datadir.Map)))
	r := w.recover("c")
	w.want("c", r, "[0 3999] [4000 8191]lost [8192 16383]", "first")
	if got := fmt.Sprint(r.LeftBehind, r.Shards[0].Voters, r.Replicas); got != "[a b] [a b c] 3" {
		t.Errorf("the report has %s", got)
	}
}

func TestAReplicaThatCannotRunIsReportedLost(t *testing.T) {
	w := newWorld(t)
	w.level(1, 2)
	w.stopAll()
	w.receive("c", 2, raft.EntryCommands, []byte("malformed"))
	r := w.recover("c")
	w.want("c", r, "[0 8191] [8192 16383]lost", "first")
	if len(r.Failures) != 1 || !strings.Contains(r.Failures[0], "shard 2") {
		t.Errorf("the failures are %q", r.Failures)
	}
}

var errCrash = errors.New("crash")

// crashing stops changing anything after so many changes.
type crashing struct {
	vfs.FS
	left *int
}

func (c crashing) do(change func() error) error {
	if *c.left--; *c.left < 0 {
		return errCrash
	}
	return change()
}

func (c crashing) Rename(from, to string) error {
	return c.do(func() error { return c.FS.Rename(from, to) })
}
func (c crashing) Remove(name string) error { return c.do(func() error { return c.FS.Remove(name) }) }

func TestACrashAtAnyStepOfTheExchangeIsFinishedByRunningAgain(t *testing.T) {
	t.Parallel()
	w := &world{t: t}
	for steps := 1; ; steps++ {
		dir := t.TempDir()
		fresh := filepath.Join(dir, scratchName, newName)
		w.must(os.MkdirAll(fresh, 0o700))
		for _, part := range parts {
			w.must(os.WriteFile(filepath.Join(dir, part), []byte("old"), 0o600))
			w.must(os.WriteFile(filepath.Join(fresh, part), []byte("new"), 0o600))
		}
		left := steps
		kept, err := exchange(crashing{vfs.OS, &left}, dir)
		crashed := errors.Is(err, errCrash)
		if crashed {
			if _, err := datadir.Check(dir, ""); err == nil || !strings.Contains(err.Error(), "interrupted") {
				t.Fatalf("after %d steps a host would start with %v", steps, err)
			}
			r, err := Run(t.Context(), dir, true, quiet)
			w.must(err)
			kept = r.Kept
		}
		for _, part := range parts {
			now, _ := os.ReadFile(filepath.Join(dir, part))
			before, _ := os.ReadFile(filepath.Join(kept, part))
			if string(now) != "new" || string(before) != "old" || datadir.Has(dir, datadir.Recovering) {
				t.Fatalf("after %d steps, %s is %q and its copy %q", steps, part, now, before)
			}
		}
		if !crashed {
			if w.must(err); steps < 2*len(parts) {
				t.Errorf("only %d steps were tried", steps)
			}
			return
		}
	}
}

func TestWhatCannotBeRecoveredIsLeftAsItIs(t *testing.T) {
	w := newWorld(t)
	w.level(1, 2)
	w.stopAll()
	refused := func(dir, words string) {
		t.Helper()
		_, err := Run(w.ctx, dir, true, quiet)
		if err == nil || !strings.Contains(err.Error(), words) || datadir.Has(dir, scratchName) || datadir.Has(dir, keptPrefix+"1") {
			t.Errorf("got %v, want %q", err, words)
		}
	}
	refused(w.dir("none"), "not a host's data directory")
	if datadir.Has(w.root, "none") {
		t.Error("a directory was made")
	}
	w.must(os.WriteFile(filepath.Join(w.dir("a"), datadir.Log, "manifest"), nil, 0o600))
	refused(w.dir("a"), "log is damaged")
	w.must(os.RemoveAll(filepath.Join(w.dir("b"), datadir.Store)))
	refused(w.dir("b"), "lost its store")
	w.must(os.Rename(filepath.Join(w.dir("a"), datadir.Store), filepath.Join(w.dir("b"), datadir.Store)))
	refused(w.dir("b"), "no sound replica")

	// A crash while the new directory is built leaves only this behind.
	w.must(os.CopyFS(filepath.Join(w.dir("c"), scratchName, newName), os.DirFS(w.dir("b"))))
	w.want("c", w.recover("c"), "[0 8191] [8192 16383]", "first")
}
