package integration

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

// wantWords requires a command's exit status, and some words in its output.
func wantWords(t *testing.T, r harness.Result, status int, words ...string) {
	t.Helper()
	if r.Status != status || slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(r.Stdout+r.Stderr, w) }) {
		t.Fatalf("want exit status %d and %q, got %v", status, words, r)
	}
}

func TestRecoverBringsBackServiceFromOneHostOfThree(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "quic", "--shards", "3", "--election-timeout", "300ms")
	c.Found("a", "b", "c")
	a, oldB, survivor := c.Hosts[0], c.Hosts[1], c.Hosts[2]
	kv := c.Client()
	load := harness.StartCounters(t, kv, 16, 2)
	load.AwaitProgress(2)
	c.Must("shard", "split", "1")
	load.AwaitProgress(2)
	load.Stop()
	c.Must("verify") // so the survivor has every write
	wantWords(t, c.Run("recover", "--dir", survivor.Dir, "--accept-data-loss"), 1, "in use")
	survivor.Kill()
	c.Must("put", "late", "acknowledged without the survivor")
	a.Kill()
	oldB.Kill()
	if err := os.RemoveAll(a.Dir); err != nil {
		t.Fatal(err)
	}

	before := hashFiles(t, survivor.Dir)
	wantWords(t, c.Run("recover", "--dir", survivor.Dir), 0, "never rejoin: a,b", "What may be lost", "Nothing was changed")
	if !maps.Equal(before, hashFiles(t, survivor.Dir)) {
		t.Error("printing the plan changed the directory")
	}
	kept := filepath.Join(survivor.Dir, "before-recovery-1")
	r := c.Run("recover", "--dir", survivor.Dir, "--accept-data-loss")
	wantWords(t, r, 0, "Recovered", kept)
	t.Log(r.Stdout)
	wantWords(t, c.Run("recover", "--dir", survivor.Dir, "--accept-data-loss"), 0, "Nothing to recover")

	c.Start(survivor)
	// The client of the old cluster goes on with the new one.
	load.Check(t.Context(), kv)
	wantWords(t, c.Run("get", "late"), 1, "not found")
	c.Must("put", "after", "recovery")
	c.Must("shard", "split", "2") // which needs the directory

	for range 2 {
		oldB.Spawn()
		if status := oldB.Wait(); status != 1 || !strings.Contains(oldB.Output(), "left behind") {
			t.Fatalf("the old host ended with status %d", status)
		}
	}
	survivor.AwaitOutput("was left behind when its cluster was recovered")

	c.Join("a", "b")
	harness.Eventually(t, func() error {
		for _, s := range c.Shards() {
			if len(s.Voters) != 3 || s.Phase != "stable" {
				return fmt.Errorf("shard %d has voters %v, and is %s", s.ID, s.Voters, s.Phase)
			}
		}
		if s := c.Shards(fmt.Sprint(1 << 52)); len(s[0].Voters) != 3 || s[0].Phase != "stable" {
			return fmt.Errorf("the directory has voters %v", s[0].Voters)
		}
		return nil
	})
	c.Must("verify")
	survivor.Kill()
	kv = c.Client() // with the new hosts' addresses
	load.Check(t.Context(), kv)
	wantWords(t, c.Run("get", "after"), 0, "recovery")
	c.Must("shard", "split", "3")
	if !maps.Equal(before, hashFiles(t, kept)) {
		t.Error("the copy that was kept is not the old directory")
	}
}
