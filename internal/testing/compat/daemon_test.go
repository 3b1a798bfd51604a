package compat

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// firstDaemon is the only one whose cluster is at level 1, and so has no watch.
const firstDaemon = "release-1.zip"

// An exported is a line of the command export.
type exported struct {
	Key, Value string
	Expires    int64
}

func TestEveryReleasedDaemonsFilesOpenAndUpgrade(t *testing.T) {
	t.Parallel()
	checkEach(t, "testdata/daemon", checkDaemonFixture, firstDaemon, "release-2.zip")
}

// checkDaemonFixture checks what testdata/daemon/make.sh wrote.
func checkDaemonFixture(t *testing.T, path string) {
	w := newWorld(t)
	w.program = storeOnly
	w.extract(path)
	want := readLines[exported](w, "export.jsonl")
	wantKeys := func(through string) {
		t.Helper()
		var got []exported
		for _, e := range w.entries(through) {
			got = append(got, exported{string(e.Key), string(e.Value), e.Expires})
		}
		if len(got) == 0 || !slices.Equal(got, want) {
			t.Errorf("host %s reads\n%v, want\n%v", through, got, want)
		}
	}
	wantLevel := func(want uint32) {
		t.Helper()
		for name, m := range w.hosts {
			if got := m.cluster.Host().Level(); got != want {
				t.Errorf("host %s is at level %d, want %d", name, got, want)
			}
		}
	}

	w.start(host.Config{}, "a", "b", "c", "d")
	w.verify("b")
	wantKeys("c")
	if filepath.Base(path) == firstDaemon {
		wantLevel(level.First)
	} else {
		wantLevel(2)
		w.wantPrintedEvents()
	}
	w.must(w.hosts["a"].cluster.Host().FinishUpgrade(w.ctx))
	w.stopAll()

	w.start(host.Config{}, "a", "b", "c", "d")
	wantLevel(level.Max)
	joint := w.hosts["b"].cluster.Host().Shard(2)
	w.wantMembers(joint, shard.Joint, w.ids("b", "c", "d"), w.ids("a", "b", "c"))
	w.must(joint.FinishChange(w.ctx))
	w.verify("b")
	wantKeys("d")
	w.stopAll()

	w.restoreBackup()
	wantLevel(level.Max)
	wantKeys("restored")
}

// wantPrintedEvents resumes the watch that make.sh ran, from the cursor of its first line.
func (w *world) wantPrintedEvents() {
	type change struct {
		Type, Key, Value string
		Version          uint64
	}
	type line struct {
		change
		Cursor string
	}
	lines := readLines[line](w, "watch.jsonl")
	if len(lines) < 2 {
		w.t.Fatal("the fixture has no event")
	}
	want, got := map[string][]change{}, map[string][]change{}
	for _, l := range lines[1:] {
		want[l.Key] = append(want[l.Key], l.change)
	}
	watch, err := w.hosts["c"].Watch(w.ctx, ops.WatchRequest{After: lines[0].Cursor})
	w.must(err)
	defer watch.Close()
	for _, e := range take(w, watch.Events(w.ctx), len(lines)-1) {
		got[string(e.Key)] = append(got[string(e.Key)], change{e.Type.String(), string(e.Key), string(e.Value), e.Version})
	}
	wantEqual(w, "the events", got, want)
}

func readLines[T any](w *world, name string) (all []T) {
	data, err := os.ReadFile(w.path(name))
	w.must(err)
	for line := range bytes.Lines(data) {
		var value T
		w.must(json.Unmarshal(line, &value))
		all = append(all, value)
	}
	return all
}
