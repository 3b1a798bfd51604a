package integration

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/ops"
)

var wholeSrc = flag.Bool("whole-src", false, "store all of the Go toolchain's src, not only src/net")

// forEachSource runs fn, in parallel, on the Go toolchain's files.
func forEachSource(t *testing.T, fn func(key, contents []byte) error) (files int) {
	t.Helper()
	goroot, err := exec.Command("go", "env", "GOROOT").Output()
	if err != nil {
		t.Fatal(err)
	}
	tree, root := os.DirFS(filepath.Clean(strings.TrimSpace(string(goroot)))), "src/net"
	if *wholeSrc {
		root = "src"
	}
	var g errgroup.Group
	g.SetLimit(32)
	err = fs.WalkDir(tree, root, func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.Type().IsRegular() {
			files++
			g.Go(func() error {
				contents, err := fs.ReadFile(tree, path)
				if err != nil {
					return err
				}
				return fn([]byte(path), contents)
			})
		}
		return err
	})
	if err := errors.Join(err, g.Wait()); err != nil || files < 300 {
		t.Fatalf("%d files: %v", files, err)
	}
	return files
}

// snapshotsInstalled returns the shards of which a host logged a snapshot.
func snapshotsInstalled(h *harness.Host) map[uint64]bool {
	shards := map[uint64]bool{}
	for line := range strings.Lines(h.Output()) {
		var record struct {
			Msg   string
			Shard uint64
		}
		if json.Unmarshal([]byte(line), &record) == nil && record.Msg == "snapshot installed" {
			shards[record.Shard] = true
		}
	}
	return shards
}

func TestMoveAllShardsUnderLoadWhileALeaderIsKilled(t *testing.T) {
	t.Parallel()
	harness.EachTransport(t, func(t *testing.T, transport string) {
		// The rate makes the copy last for seconds, so that it can be caught.
		rate := "1"
		if *wholeSrc {
			rate = "16"
		}
		c := harness.New(t, transport, "--snapshot-rate-mib", rate)
		c.Found("a", "b", "c")
		c.Must("balance", "off") // or on a slow machine it would move the shards before the test does
		c.Join("d", "e")
		ctx, kv := t.Context(), c.Client()
		files := forEachSource(t, func(key, contents []byte) error {
			_, err := kv.Put(ctx, key, contents)
			return err
		})
		shards := c.Shards()
		if len(shards) != 16 {
			t.Fatalf("%d shards, want 16", len(shards))
		}
		const counters = 64
		for _, s := range shards {
			written := false
			for i := range counters {
				slot := ops.Slot(harness.CounterKey(i))
				written = written || s.Slots[0] <= slot && slot <= s.Slots[1]
			}
			if !written || strings.Join(s.Voters, ",") != "a,b,c" {
				t.Fatalf("shard %d has voters %v; has a counter: %v", s.ID, s.Voters, written)
			}
		}
		load := harness.StartCounters(t, kv, counters, 8)
		load.AwaitProgress(2)

		move := harness.Spawn(t, "shard move", c.CommandEnv(), "shard", "move", "--all", "--to", "c,d,e")
		victim, copying := awaitCopying(t, c, move)
		victim.Kill()
		// Without a leader the shards stand still for an election timeout, and
		// the lack of one is not waited out here.
		var listed harness.Result
		harness.Eventually(t, func() error { // a stall can use up the time before a host answers
			if listed = c.Run("shard", "list", "--json", "--timeout", "2s"); listed.Status != 0 {
				return errors.New(listed.String())
			}
			return nil
		})
		stranded := slices.DeleteFunc(decode[struct{ Shards []harness.Shard }](t, listed.Stdout).Shards, func(s harness.Shard) bool {
			return !slices.Contains(copying, s.ID) || s.Phase == "stable"
		})
		if len(stranded) == 0 {
			t.Fatalf("the kill came too late: shards %v, which %s was copying, had already moved", copying, victim.Name)
		}
		t.Logf("killed %s with %d of its shards in mid-move", victim.Name, len(stranded))
		if status := move.Wait(); status != 0 {
			t.Fatalf("shard move: exit status %d", status)
		}
		load.AwaitProgress(2)
		c.Start(victim)
		c.Host("a").Stop()
		c.Host("b").Stop()
		load.AwaitProgress(2)
		load.Stop()

		onD, onE := snapshotsInstalled(c.Host("d")), snapshotsInstalled(c.Host("e"))
		fresh := c.Client()
		forEachSource(t, func(key, contents []byte) error {
			entry, err := fresh.Get(ctx, key)
			if err == nil && !bytes.Equal(entry.Value, contents) {
				t.Errorf("%s reads back differently", key)
			}
			return err
		})
		if listed := strings.Count(c.Must("scan", "src/"), "\n"); listed != files {
			t.Errorf("scan lists %d files of %d", listed, files)
		}
		load.Check(ctx, fresh)
		if out := c.Must("verify"); out != "16 of 16 shards verified\n" {
			t.Errorf("verify: %s", out)
		}
		for _, s := range c.Shards() {
			if strings.Join(s.Voters, ",") != "c,d,e" || len(s.Outgoing)+len(s.Learners) > 0 || s.Phase != "stable" {
				t.Errorf("after the move: %+v", s)
			}
			if !onD[s.ID] || !onE[s.ID] {
				t.Errorf("shard %d came by snapshot to d: %v, to e: %v", s.ID, onD[s.ID], onE[s.ID])
			}
		}
	})
}

// awaitCopying returns a leader that is sending snapshots, and of which shards.
func awaitCopying(t *testing.T, c *harness.Cluster, move *harness.Process) (leader *harness.Host, shards []uint64) {
	harness.Eventually(t, func() error {
		if !move.Running() {
			t.Fatal("the move ended before any copy was seen")
		}
		copying, begun := map[string][]uint64{}, map[string]bool{}
		for _, s := range c.Shards() {
			for _, r := range s.Replicas {
				if r.Copying && !slices.Contains(copying[s.Leader], s.ID) {
					copying[s.Leader] = append(copying[s.Leader], s.ID)
				}
				begun[s.Leader] = begun[s.Leader] || r.CopiedBytes > 0
			}
		}
		for name, ids := range copying {
			if begun[name] && len(ids) > len(shards) {
				leader, shards = c.Host(name), ids
			}
		}
		if leader == nil {
			return errors.New("no leader is copying")
		}
		return nil
	})
	return leader, shards
}
