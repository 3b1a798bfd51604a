package compat

import (
	"archive/zip"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/datadir"
	"github.com/rafthost/raft-host/internal/operator/backup"
	"github.com/rafthost/raft-host/shard"
)

const firstFixture = "testdata/format-1.zip"

func TestEveryReleasesFilesOpenWhole(t *testing.T) {
	t.Parallel()
	checkEach(t, "testdata", checkFixture, "format-1.zip", "format-2.zip")
}

// checkEach checks every fixture of a folder, which must have at least the named ones.
func checkEach(t *testing.T, dir string, check func(t *testing.T, path string), names ...string) {
	paths, err := filepath.Glob(filepath.Join(dir, "*.zip"))
	for _, name := range names {
		if !slices.Contains(paths, filepath.Join(dir, name)) {
			t.Fatalf("the fixtures are %q, without %s: %v", paths, name, err)
		}
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			t.Parallel()
			check(t, path)
		})
	}
}

func (w *world) extract(path string) {
	archive, err := zip.OpenReader(path)
	w.must(err)
	w.must(errors.Join(os.CopyFS(w.root, archive), archive.Close()))
}

func unpack(t *testing.T, path string) (w *world, want contents) {
	w = newWorld(t)
	w.extract(path)
	data, err := os.ReadFile(w.path(contentsName))
	w.must(errors.Join(err, json.Unmarshal(data, &want)))
	return w, want
}

func checkFixture(t *testing.T, path string) {
	w, want := unpack(t, path)
	if files, _ := filepath.Glob(w.path("a", datadir.Snapshots, "*.snap")); len(files) == 0 || len(want.Entries) == 0 {
		t.Fatal("the fixture has no snapshot file, or no key")
	}
	w.start(host.Config{}, "a", "b", "c", "d")
	w.verify("b")
	w.wantEntries("b", want)
	for title, text := range want.Pages {
		w.withNotebook(title, func(s host.Typed[note, int, string, string]) error {
			got, err := s.Read(w.ctx, title)
			if got != text {
				t.Errorf("page %s is %.40q, want %.40q", title, got, text)
			}
			return err
		})
	}
	b := w.hosts["b"]
	if got := w.shards(); !slices.Equal(got, want.Shards) || b.cluster.Balancing() {
		t.Errorf("the shards are %q, want %q; balancing is %v", got, want.Shards, b.cluster.Balancing())
	}
	if outcome, err := b.Do(w.ctx, counted); err != nil || outcome.Results[0].N != want.Counted {
		t.Errorf("a retry got %+v, %v; want the first result, %d", outcome, err, want.Counted)
	}

	joint := b.cluster.Host().Shard(want.Joint)
	w.wantMembers(joint, shard.Joint, w.ids("b", "c", "d"), w.ids("a", "b", "c"))
	w.must(joint.FinishChange(w.ctx))
	w.wantMembers(joint, shard.Stable, w.ids("b", "c", "d"), nil)
	// A split reads and writes the directory, and not only the stored map.
	_, err := b.Split(w.ctx, 12_000)
	w.must(err)
	w.stop("a")
	w.wantEntries("d", want)
	w.stopAll()

	w.restoreBackup()
	w.wantEntries("restored", want)
}

// restoreBackup loads the backup into a new cluster of one host, named restored.
func (w *world) restoreBackup() {
	w.start(host.Config{}, "restored")
	m, err := backup.Check(w.path("backup"))
	w.must(err)
	w.must(m.Read(w.path("backup"), func(part []byte, _ int) error { return w.hosts["restored"].Load(w.ctx, part) }))
}

func (w *world) wantEntries(through string, want contents) {
	w.t.Helper()
	if got := w.entries(through); !reflect.DeepEqual(got, want.Entries) {
		w.t.Errorf("host %s reads\n%v, want\n%v", through, got, want.Entries)
	}
}

func (w *world) wantMembers(s host.Shard, phase shard.Phase, voters, outgoing []shard.HostID) {
	w.t.Helper()
	status, err := s.Status(w.ctx)
	w.must(err)
	same := func(a, b []shard.HostID) bool {
		return slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
	}
	if m := status.Membership; m.Phase != phase || !same(m.Voters, voters) || !same(m.Outgoing, outgoing) {
		w.t.Fatalf("shard %d has %+v, want %v with %v and %v", status.ID, m, phase, voters, outgoing)
	}
}
