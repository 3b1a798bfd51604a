package cluster

import (
	"bytes"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

func founded(hosts, shards, replicas int) *directory {
	founders := make([]shard.HostID, hosts)
	for i := range founders {
		founders[i] = shard.HostID(i + 1)
	}
	space := Space{Kind: "k"}
	for i := 1; i < shards; i++ {
		space.Splits = append(space.Splits, string(rune(i)))
	}
	d := &directory{&directorypb.Directory{}}
	d.found(plan(Config{Spaces: []Space{space}, Replicas: replicas}, founders))
	return d
}

func TestFoundingSpreadsReplicasAndLeaders(t *testing.T) {
	for hosts := 1; hosts <= 9; hosts++ {
		for _, replicas := range []int{1, 3, 5} {
			for _, shards := range []int{16, 100} {
				held, led := map[uint64]int{}, map[uint64]int{}
				for _, s := range founded(hosts, shards, replicas).state.Spaces[0].Shards {
					voters := s.Placement.Voters
					led[voters[s.Id%uint64(len(voters))]]++
					for _, v := range slices.Compact(slices.Sorted(slices.Values(voters))) {
						held[v]++
					}
				}
				for total, counts := range map[int]map[uint64]int{shards * min(replicas, hosts): held, shards: led} {
					if n := slices.Collect(maps.Values(counts)); len(n) != hosts || slices.Min(n) != total/hosts || slices.Max(n) > (total+hosts-1)/hosts {
						t.Errorf("%d shards of %d on %d hosts: %v", shards, replicas, hosts, counts)
					}
				}
			}
		}
	}
}

func TestFirstFoundingHolds(t *testing.T) {
	d := founded(3, 4, 3)
	d.found(founded(3, 9, 1).state)
	if len(d.state.Spaces[0].Shards) != 4 || d.state.Replicas != 3 || d.state.NextShard != 5 {
		t.Errorf("got %v", d.state)
	}
}

func TestUndoSparesALaterAssignment(t *testing.T) {
	d := founded(1, 2, 1)
	undo := d.assign(&directorypb.Assignments{List: slices.Concat(pins([]shard.HostID{7}, nil, []shard.ID{1}), pins([]shard.HostID{7}, nil, []shard.ID{2}))})
	d.assign(&directorypb.Assignments{List: pins([]shard.HostID{8}, nil, []shard.ID{2})})
	d.assign(undo)
	first, second := d.state.Spaces[0].Shards[0].Placement, d.state.Spaces[0].Shards[1].Placement
	if first.Voters[0] != 1 || first.Pinned || second.Voters[0] != 8 || !second.Pinned {
		t.Errorf("got %v and %v", first, second)
	}
}

func TestDirectorySurvivesSnapshotAndMapFile(t *testing.T) {
	d, restored := founded(3, 4, 3), founded(5, 9, 1)
	s, err := d.Snapshot()
	var b bytes.Buffer
	if err == nil {
		_, err = s.WriteTo(&b)
	}
	if err != nil || restored.Restore(&b) != nil || !proto.Equal(d.state, restored.state) {
		t.Errorf("restored %v, %v", restored.state, err)
	}

	path := filepath.Join(t.TempDir(), "map")
	if err := writeMap(path, d.state); err != nil {
		t.Fatal(err)
	}
	if got, err := readMap(path); err != nil || !proto.Equal(got, d.state) {
		t.Errorf("read %v, %v", got, err)
	}
	data, _ := os.ReadFile(path)
	for i := range data {
		damaged := slices.Clone(data)
		damaged[i] ^= 1
		for _, content := range [][]byte{damaged, data[:i]} {
			if err := os.WriteFile(path, content, 0o600); err != nil {
				t.Fatal(err)
			}
			if _, err := readMap(path); err == nil {
				t.Fatalf("damage at byte %d went unnoticed", i)
			}
		}
	}
}

func TestBadConfigurationIsNamed(t *testing.T) {
	for want, cfg := range map[string]Config{
		"needs a Kind":     {Spaces: []Space{{Machine: newDirectory}}},
		"no state machine": {Spaces: []Space{{Kind: "k"}}},
		"used twice":       {Spaces: []Space{{Kind: "k", Machine: newDirectory}}, Host: host.Config{Machines: map[string]shard.Factory{"k": newDirectory}}},
		"must rise":        {Spaces: []Space{{Kind: "k", Machine: newDirectory, Splits: []string{"b", "a"}}}},
		"-1 replicas":      {Replicas: -1},
	} {
		if _, err := Open(cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestDifferingNamesTheMinority(t *testing.T) {
	for sums, want := range map[string][]shard.HostID{"aaa": nil, "aba": {1}, "ab": {0, 1}, "a-a": nil, "abcbb": {0, 2}, "abba": {0, 1, 2, 3}} {
		var list []host.Checksum
		for i, sum := range []byte(sums) {
			list = append(list, host.Checksum{Host: shard.HostID(i), Sum: [32]byte{sum}})
			if sum == '-' {
				list[i].Err = shard.ErrClosed
			}
		}
		v := Verdict{Checksums: list, Differing: differing(list)}
		if !slices.Equal(v.Differing, want) || v.OK() != (sums == "aaa") {
			t.Errorf("%s: got %v, OK %v", sums, v.Differing, v.OK())
		}
	}
}
