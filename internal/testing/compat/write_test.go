package compat

import (
	"archive/zip"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/datadir"
	"github.com/rafthost/raft-host/internal/operator/backup"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

var fixtureName = flag.String("write", "", "keep the fixtures that this build writes, as NAME.zip in testdata and testdata/application")

// contents is what a fixture's cluster answered before it stopped. It is stored as
// JSON beside the directories, so it may only gain fields.
type contents struct {
	Entries []ops.Entry
	Pages   map[string]string
	// Shards has the kind, ID and keys of each.
	Shards []string
	// Joint is held on its way from a, b and c to b, c and d.
	Joint shard.ID
	// Counted is the result of the write that counted makes.
	Counted int64
}

const contentsName = "contents.json"

var distant = ops.At(time.Date(2200, 1, 1, 0, 0, 0, 0, time.UTC))

var counted = ops.Txn{
	ID:  shard.RequestID{Client: 7, Seq: 1},
	Ops: []ops.Op{{Kind: ops.Increment, Key: []byte("counted"), N: 5}},
}

// TestWriteFixture checks the fixtures of this build as the stored ones are checked.
func TestWriteFixture(t *testing.T) {
	t.Parallel()
	t.Run("cluster", func(t *testing.T) {
		t.Parallel()
		w := newWorld(t)
		w.writeFixture()
		checkFixture(t, w.pack("testdata"))
	})
	t.Run("application", func(t *testing.T) {
		t.Parallel()
		w := newWorld(t)
		w.writeApplication()
		checkApplication(t, w.pack(applicationFixtures))
	})
}

// pack zips the world's files, into dir if the fixture is to be kept.
func (w *world) pack(dir string) (path string) {
	if path = filepath.Join(dir, *fixtureName+".zip"); *fixtureName == "" {
		path = filepath.Join(w.t.TempDir(), "fixture.zip")
	}
	out, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	w.must(err)
	archive := zip.NewWriter(out)
	w.must(errors.Join(archive.AddFS(os.DirFS(w.root)), archive.Close(), out.Close()))
	return path
}

// keepCopy copies a folder of a stopped host, and returns a function that puts the copy in its place.
func (w *world) keepCopy(parts ...string) (putBack func()) {
	dir, kept := w.path(parts...), w.t.TempDir()
	w.must(os.CopyFS(kept, os.DirFS(dir)))
	return func() { w.must(errors.Join(os.RemoveAll(dir), os.CopyFS(dir, os.DirFS(kept)))) }
}

func (w *world) writeFixture() {
	w.start(host.Config{Founders: map[string]string{"a": "a", "b": "b", "c": "c"}}, "a", "b", "c")
	b := w.hosts["b"]
	w.must(b.cluster.SetBalance(w.ctx, false))
	w.start(host.Config{Join: []string{"a"}}, "d")
	want := contents{Pages: map[string]string{}, Joint: 2}

	// The large page makes the first snapshot of the notebook's child a file.
	w.fill(&want, "before", strings.Repeat("long ", 15_000))
	outcome, err := b.Do(w.ctx, counted)
	w.must(err)
	want.Counted = outcome.Results[0].N
	_, err = b.Split(w.ctx, 4000)
	w.must(err)
	_, err = b.cluster.Keys(notebooks.Name()).Split(w.ctx, "m")
	w.must(err)
	w.must(b.cluster.Move(w.ctx, shard.Change{Voters: w.ids("b", "c", "d"), Hold: true}, want.Joint))

	// Host c is left as a crash leaves it: the last writes are only in its log.
	w.verify("b")
	w.stop("c")
	putBack := w.keepCopy("c", datadir.Store)
	w.start(host.Config{}, "c")
	w.fill(&want, "after", "short")
	w.verify("b")
	w.writeBackup()
	want.Entries, want.Shards = w.entries("b"), w.shards()
	w.stopAll()
	putBack()

	data, err := json.Marshal(want)
	w.must(errors.Join(err, os.WriteFile(w.path(contentsName), data, 0o600)))
}

// fill uses every kind of write, on every shard.
func (w *world) fill(want *contents, round, text string) {
	for i := range 12 {
		key := func(name string) []byte { return fmt.Appendf(nil, "{%d}%s", i, name) }
		_, err := w.hosts["b"].Do(w.ctx, ops.Txn{
			Guards: []ops.Guard{{Key: key(round)}},
			Ops: []ops.Op{
				{Kind: ops.Put, Key: key(round), Value: []byte("\x00\xff" + round), If: ops.IfAbsent},
				{Kind: ops.Put, Key: key("expiring"), Value: []byte(round), Expiry: distant},
				{Kind: ops.Append, Key: key("log"), Value: []byte(round)},
				{Kind: ops.SetRange, Key: key("log"), Value: []byte("!"), N: 1},
				{Kind: ops.Expire, Key: key("log"), Expiry: distant},
				{Kind: ops.Increment, Key: key("count"), N: int64(-i)},
				{Kind: ops.Put, Key: key("gone")},
				{Kind: ops.Delete, Key: key("gone")},
			},
		})
		w.must(err)
	}
	for _, n := range []note{{"apple", round}, {"zebra", text}} {
		want.Pages[n.Title] += n.Text
		w.withNotebook(n.Title, func(s host.Typed[note, int, string, string]) error {
			_, err := s.Write(w.ctx, n)
			return err
		})
	}
}

func (w *world) writeBackup() {
	b := w.hosts["b"]
	_, err := backup.Write(w.path("backup"), "fixture", func(slot int, restart func() (io.Writer, error)) (uint64, uint64, error) {
		id := b.cluster.Keys(kv.Kind).Map().Find(ops.SlotKey(slot)).Shard
		out, err := restart()
		w.must(err)
		index, err := b.Dump(w.ctx, id, out)
		return uint64(id), index, err
	}, func(backup.File) {})
	w.must(err)
}

func (w *world) ids(names ...string) (ids []shard.HostID) {
	for _, name := range names {
		ids = append(ids, w.hosts[name].cluster.Host().ID())
	}
	return ids
}

func (w *world) entries(through string) []ops.Entry { return w.scan(through, ops.Scan{}) }

func (w *world) scan(through string, scan ops.Scan) []ops.Entry {
	page, err := w.hosts[through].Scan(w.ctx, scan)
	if w.must(err); len(page.Next) > 0 {
		w.t.Fatal("the keys do not fit in one page")
	}
	return page.Entries
}

func (w *world) shards() (all []string) {
	listed, err := w.hosts["b"].cluster.Shards(w.ctx)
	w.must(err)
	for _, s := range listed {
		all = append(all, fmt.Sprintf("%s %d %q-%q", s.Kind, s.Range.Shard, s.Range.Start, s.Range.End))
	}
	return all
}
