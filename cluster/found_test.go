package cluster

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

func founded(t *testing.T, hosts, shards, replicas int) *directorypb.Directory {
	founders := make([]shard.HostID, hosts)
	for i := range founders {
		founders[i] = shard.HostID(i + 1)
	}
	space := Space{Kind: "k"}
	for i := 1; i < shards; i++ {
		space.Splits = append(space.Splits, string(rune(i)))
	}
	d := firstDirectory(Config{Spaces: []Space{space}, Replicas: replicas}, founders)
	command, err := proto.Marshal(&directorypb.Command{Kind: &directorypb.Command_Found{Found: d}})
	machine, opened := directory.NewMachine(shard.Info{})
	applied := machine.Apply([]shard.Command{{Data: command}})
	state, queried := machine.Query(nil)
	if err := errors.Join(err, opened, applied, queried, proto.Unmarshal(state, d)); err != nil {
		t.Fatal(err)
	}
	return d
}

func TestFoundingSpreadsReplicasAndLeaders(t *testing.T) {
	for hosts := 1; hosts <= 9; hosts++ {
		for _, replicas := range []int{1, 3, 5} {
			for _, shards := range []int{16, 100} {
				held, led := map[uint64]int{}, map[uint64]int{}
				for _, s := range founded(t, hosts, shards, replicas).Spaces[0].Shards {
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

func TestBadConfigurationIsNamed(t *testing.T) {
	for want, cfg := range map[string]Config{
		"needs a Kind":     {Spaces: []Space{{Machine: directory.NewMachine}}},
		"no state machine": {Spaces: []Space{{Kind: "k"}}},
		"used twice":       {Spaces: []Space{{Kind: "k", Machine: directory.NewMachine}}, Host: host.Config{Machines: map[string]shard.Factory{"k": directory.NewMachine}}},
		"must rise":        {Spaces: []Space{{Kind: "k", Machine: directory.NewMachine, Splits: []string{"b", "a"}}}},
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
