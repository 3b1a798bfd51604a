package integration

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/ops"
)

var longLife = flag.Bool("long-life", false, "take a cluster through its life with 64 shards of files, and the default election timeout")

// tally returns the shards, if all are at rest with three voters, and how many each host holds and leads.
func tally(c *harness.Cluster) (shards []harness.Shard, held, led map[string]int, err error) {
	shards, held, led = c.Shards(), map[string]int{}, map[string]int{}
	for _, s := range shards {
		if s.Phase != "stable" || !s.Quorum || len(s.Voters) != 3 || len(s.Learners) > 0 {
			err = fmt.Errorf("not at rest: %+v", s)
		}
		led[s.Leader]++
		for _, v := range s.Voters {
			held[v]++
		}
	}
	return shards, held, led, err
}

// awaitEven waits until the named hosts have everything, within one of even, and no move is planned.
func awaitEven(t *testing.T, c *harness.Cluster, names ...string) {
	t.Helper()
	harness.Eventually(t, func() error {
		if plan := c.Must("balance", "plan"); plan != "nothing to move\n" {
			return errors.New(plan)
		}
		shards, held, led, err := tally(c)
		for total, counts := range map[int]map[string]int{3 * len(shards): held, len(shards): led} {
			var each []int
			for _, name := range names {
				each, total = append(each, counts[name]), total-counts[name]
			}
			if total != 0 || slices.Max(each)-slices.Min(each) > 1 {
				return fmt.Errorf("replicas %v, leaders %v", held, led)
			}
		}
		if voters := c.Shards("directory")[0].Voters; slices.ContainsFunc(voters, func(v string) bool { return !slices.Contains(names, v) }) {
			return fmt.Errorf("the directory is on %v", voters)
		}
		return err
	})
}

func TestGrowDrainReplaceSplitAndRestartUnderLoad(t *testing.T) {
	t.Parallel()
	flags, counters := []string{"--shards", "8", "--election-timeout", "400ms", "--replace-after", "2s"}, 32
	if *longLife {
		flags, counters = []string{"--shards", "64", "--replace-after", "15s"}, 512
	}
	c := harness.New(t, "quic", flags...)
	c.Found("a", "b", "c")
	ctx, kv := t.Context(), c.Client()
	if *longLife {
		forEachSource(t, func(key, contents []byte) error {
			_, err := kv.Put(ctx, key, contents)
			return err
		})
	}
	files := c.Must("export", "--prefix", "src/")
	load := harness.StartCounters(t, kv, counters, 2)
	load.AwaitProgress(1)

	c.Join("d", "e", "f")
	awaitEven(t, c, "a", "b", "c", "d", "e", "f")
	load.AwaitProgress(1)

	c.Must("host", "drain", "a")
	for _, s := range append(c.Shards(), c.Shards("directory")...) {
		if slices.Contains(slices.Concat(s.Voters, s.Outgoing, s.Learners), "a") {
			t.Fatalf("after the drain: %+v", s)
		}
	}
	c.Must("host", "remove", "a", "--endpoints", c.Host("a").API)
	c.Host("a").Wait()
	load.AwaitProgress(1)

	// The controller dies with the directory's leader.
	dead := c.Shards("directory")[0].Leader
	c.Host(dead).Kill()
	left := slices.DeleteFunc([]string{"b", "c", "d", "e", "f"}, func(name string) bool { return name == dead })
	awaitEven(t, c, left...)
	load.AwaitProgress(1)

	before := c.Shards()
	for _, s := range before {
		harness.Eventually(t, func() error { // balancing may be moving it
			if r := c.Run("shard", "split", fmt.Sprint(s.ID)); r.Status != 0 {
				return errors.New(r.String())
			}
			return nil
		})
	}
	if after := c.Shards(); len(after) != 2*len(before) {
		t.Fatalf("%d shards were split into %d", len(before), len(after))
	}

	for _, name := range left {
		c.Host(name).Stop()
		c.Start(c.Host(name))
		load.AwaitProgress(1)
	}
	awaitEven(t, c, left...)
	load.Stop()
	load.Check(ctx, c.Client())
	c.Must("verify")
	if c.Must("export", "--prefix", "src/") != files {
		t.Error("the files have changed")
	}
}

func TestAHostThatLostItsDiskRejoinsUnderItsName(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "tcp", "--shards", "3", "--election-timeout", "400ms")
	c.Found("a", "b", "c")
	c.Must("put", "k", "v")
	for line, want := range map[string]string{
		"host drain c": "add a host", "host remove c": "drain it first", "host drain z": "unknown host", "replicas 4": "there are 3", "replicas 99": "1 to 15",
	} {
		if r := c.Run(strings.Fields(line)...); r.Status != 1 || !strings.Contains(r.Stderr, want) {
			t.Errorf("%s: %v", line, r)
		}
	}
	c.Host("c").Kill()
	c.Join("c")
	awaitEven(t, c, "a", "b", "c")
	c.Must("shard", "repair", "2", "--host", "b")
	if !snapshotsInstalled(c.Host("b"))[2] {
		t.Error("the repair copied nothing")
	}
	c.Must("verify")
	c.Host("a").Kill()
	if got := c.Must("get", "k"); got != "v" {
		t.Errorf("got %q", got)
	}
}

func TestALowDiskRefusesGrowthOnlyWithoutAQuorumThatHasRoom(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "tcp", "--shards", "2", "--election-timeout", "400ms")
	c.Found("a", "b", "c")
	c.Must("put", "spare", "v")
	full := c.Host("c")
	full.Stop()
	full.SetFlag("--min-free-mib", "1073741824")
	c.Start(full)
	for _, h := range c.Hosts {
		harness.Eventually(t, func() error {
			var list struct {
				Hosts []struct {
					LowDisk bool `json:"low_disk"`
				}
			}
			if err := json.Unmarshal([]byte(c.Must("host", "list", "--json", "--endpoints", h.API)), &list); err != nil || !list.Hosts[2].LowDisk {
				return fmt.Errorf("host %s sees %+v, %w", h.Name, list, err)
			}
			return nil
		})
	}
	c.Must("put", "served", "v")
	roomy := c.Host("b")
	roomy.Stop()
	harness.Eventually(t, func() error { // a starved host's warning can lapse
		if _, err := c.Client().Put(t.Context(), []byte("more"), nil); !errors.Is(err, ops.ErrLowDisk) {
			return fmt.Errorf("a put got %w", err)
		}
		return nil
	})
	c.Must("del", "spare")
	if got := c.Must("get", "served"); got != "v" {
		t.Errorf("got %q", got)
	}
	c.Start(roomy)
	full.Stop()
	full.SetFlag("--min-free-mib", "1")
	c.Start(full)
	harness.Eventually(t, func() error {
		_, err := c.Client().Put(t.Context(), []byte("more"), nil)
		return err
	})
}
