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
	"github.com/rafthost/raft-host/shard"
)

// An exported is a line of the command export.
type exported struct {
	Key, Value string
	Expires    int64
}

func TestEveryReleasedDaemonsFilesOpenAndUpgrade(t *testing.T) {
	t.Parallel()
	paths, err := filepath.Glob(filepath.FromSlash("testdata/daemon/*.zip"))
	if err != nil || len(paths) == 0 {
		t.Fatalf("the fixtures are %q: %v", paths, err)
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) { checkDaemonFixture(t, path) })
	}
}

// checkDaemonFixture checks what testdata/daemon/make.sh wrote.
func checkDaemonFixture(t *testing.T, path string) {
	w := newWorld(t)
	w.storeOnly = true
	w.extract(path)
	data, err := os.ReadFile(w.path("export.jsonl"))
	w.must(err)
	var want []exported
	for line := range bytes.Lines(data) {
		var e exported
		w.must(json.Unmarshal(line, &e))
		want = append(want, e)
	}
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
	wantLevel(level.First)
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
