package placement

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/shard"
)

// layout has the hosts in zones by turns, and the shards dealt out to the first of them.
func layout(hosts, zones, filled, shards, size int) Input {
	in := Input{Replicas: size}
	for i := range hosts {
		h := Host{ID: shard.HostID(i + 1), Live: true}
		if zones > 0 {
			h.Zone = fmt.Sprint("zone", i%zones)
		}
		in.Hosts = append(in.Hosts, h)
	}
	for i := range shards {
		s := Shard{ID: shard.ID(i + 1), Size: size}
		for j := range min(size, filled) {
			s.Voters = append(s.Voters, shard.HostID((i*size+j)%filled+1))
		}
		s.Leader = s.Voters[0]
		in.Shards = append(in.Shards, s)
	}
	return in
}

func zonesOf(in Input, voters []shard.HostID) int {
	var zones []string
	for _, v := range voters {
		if z := in.Hosts[v-1].Zone; z == "" || !slices.Contains(zones, z) {
			zones = append(zones, z)
		}
	}
	return len(zones)
}

// converge takes up to batch steps of each plan, as the controller does, and
// returns how many replicas were copied.
func converge(t *testing.T, in Input, batch, rounds int) (copies int) {
	t.Helper()
	for range rounds {
		steps := Plan(in)
		if len(steps) == 0 {
			return copies
		}
		for _, step := range steps[:min(batch, len(steps))] {
			s := &in.Shards[step.Shard]
			if step.Reason > Resize && zonesOf(in, step.Voters) < zonesOf(in, s.Voters) {
				t.Fatalf("%+v takes %+v to fewer zones", step, s)
			}
			if len(slices.Compact(slices.Sorted(slices.Values(step.Voters)))) != len(step.Voters) {
				t.Fatalf("%+v names a host twice", step)
			}
			for _, v := range step.Voters {
				if !slices.Contains(s.Voters, v) {
					if copies++; !in.Hosts[v-1].Accepts() {
						t.Fatalf("%+v gives a replica to %+v", step, in.Hosts[v-1])
					}
				}
			}
			s.Voters, s.Leader = step.Voters, step.Leader
		}
	}
	t.Fatalf("still %d steps after %d rounds", len(Plan(in)), rounds)
	return 0
}

// loads counts what each host that takes replicas holds and leads.
func loads(in Input) (held, led []int) {
	holds, leads := map[shard.HostID]int{}, map[shard.HostID]int{}
	for _, s := range in.Shards {
		leads[s.Leader]++
		for _, v := range s.Voters {
			holds[v]++
		}
	}
	for _, h := range in.Hosts {
		if h.Accepts() {
			held, led = append(held, holds[h.ID]), append(led, leads[h.ID])
		}
	}
	return held, led
}

func spread(counts []int) int { return slices.Max(counts) - slices.Min(counts) }

func requireEven(t *testing.T, in Input, zones int) {
	t.Helper()
	if held, led := loads(in); spread(held) > 1 || spread(led) > 1 {
		t.Fatalf("replicas differ by %d and leaders by %d", spread(held), spread(led))
	}
	for _, s := range in.Shards {
		if len(s.Voters) != s.Size || zonesOf(in, s.Voters) != zones || !slices.Contains(s.Voters, s.Leader) ||
			slices.ContainsFunc(s.Voters, func(v shard.HostID) bool { return in.Hosts[v-1].Mode >= Evacuate }) {
			t.Fatalf("got %+v", s)
		}
	}
}

func TestAThousandHostsAndAHundredThousandShardsConverge(t *testing.T) {
	in := layout(1000, 5, 500, 100_000, 3)
	// Half of the 300,000 replicas must move, and hardly any more may.
	if copies := converge(t, in, 40_000, 8); copies > 151_500 {
		t.Errorf("doubling the hosts took %d copies", copies)
	}
	requireEven(t, in, 3)
	for i := range 50 {
		in.Hosts[i].Live, in.Hosts[i].Mode = false, Evacuate
	}
	if copies := converge(t, in, 40_000, 4); copies > 16_000 {
		t.Errorf("replacing 15,000 replicas took %d copies", copies)
	}
	requireEven(t, in, 3)
}

func TestRandomClustersConvergeAFewStepsAtATime(t *testing.T) {
	for seed := range uint64(300) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := rand.New(rand.NewPCG(seed, 0))
			zones, size := r.IntN(6), 1+r.IntN(5)
			hosts := max(zones, 1) * (5 + r.IntN(2))
			in := layout(hosts, zones, 1+r.IntN(hosts), 1+r.IntN(40), size)
			if !reflect.DeepEqual(Plan(in), Plan(in)) {
				t.Fatal("one input gave two plans")
			}
			converge(t, in, 1+r.IntN(8), 500)
			if zones == 0 {
				zones = size
			}
			requireEven(t, in, min(zones, size))

			// With hosts and pins at random there is no telling how even it can be, but it must end.
			for i := range in.Hosts {
				in.Hosts[i].Mode, in.Hosts[i].Live = Mode(max(0, r.IntN(9)-5)), r.IntN(8) > 0
			}
			for i := range in.Shards {
				s := &in.Shards[i]
				s.Pinned, s.Frozen, s.Directory = r.IntN(6) == 0, r.IntN(9) == 0, i == 0
				if r.IntN(6) == 0 {
					s.PinnedLeader = s.Voters[0]
				}
			}
			converge(t, in, 1+r.IntN(8), 500)
		})
	}
}

func TestZonesComeBeforeEvenness(t *testing.T) {
	in := layout(6, 0, 3, 12, 3)
	for i, zone := range []string{"x", "x", "x", "x", "y", "z"} {
		in.Hosts[i].Zone = zone
	}
	converge(t, in, 4, 50)
	if held, led := loads(in); !slices.Equal(held, []int{3, 3, 3, 3, 12, 12}) || spread(led) > 0 {
		t.Errorf("held %v, led %v", held, led)
	}
}

func TestPinsGiveWayOnlyToAHostThatSheds(t *testing.T) {
	in := layout(6, 0, 3, 6, 3)
	for i := range in.Shards {
		in.Shards[i].Pinned, in.Shards[i].PinnedLeader, in.Shards[i].Size = true, 1, 5
	}
	if steps := Plan(in); len(steps) != 0 {
		t.Fatalf("got %+v", steps)
	}
	in.Hosts[2].Mode = Evacuate
	converge(t, in, 6, 2)
	if held, led := loads(in); !slices.Equal(held, []int{6, 6, 2, 2, 2}) || led[0] != 6 {
		t.Errorf("held %v, led %v", held, led)
	}
}

func TestWhatEachDutyDoesToAShard(t *testing.T) {
	for name, c := range map[string]struct {
		third, fourth Host
		shedOnly      bool
		want          []shard.HostID
	}{
		"a host that is down keeps its replica": {Host{}, Host{Live: true}, false, []shard.HostID{1, 2, 3}},
		"a dead host is replaced":               {Host{Mode: Evacuate}, Host{Live: true}, false, []shard.HostID{1, 2, 4}},
		"even with balancing off":               {Host{Mode: Evacuate}, Host{Live: true}, true, []shard.HostID{1, 2, 4}},
		"but not by a full host":                {Host{Mode: Evacuate}, Host{Live: true, Mode: Full}, false, []shard.HostID{1, 2, 3}},
		"nor by one that is down":               {Host{Mode: Evacuate, Live: true}, Host{}, false, []shard.HostID{1, 2, 3}},
		"a removed host is dropped regardless":  {Host{Mode: Drop}, Host{}, false, []shard.HostID{1, 2}},
	} {
		in := layout(4, 0, 3, 4, 3)
		c.third.ID, c.fourth.ID = 3, 4
		in.Hosts[2], in.Hosts[3], in.EvacuateOnly = c.third, c.fourth, c.shedOnly
		for _, step := range Plan(in) {
			in.Shards[step.Shard].Voters = step.Voters
		}
		for _, s := range in.Shards {
			if !slices.Equal(s.Voters, c.want) {
				t.Errorf("%s: got %v, want %v", name, s.Voters, c.want)
			}
		}
	}
}

func TestHostsAreEvenWithTheDirectoryAndWithout(t *testing.T) {
	for shards := 1; shards < 30; shards++ {
		in := layout(7, 0, 3, shards+1, 3)
		in.Shards[shards].Directory = true
		converge(t, in, 3, 100)
		with, _ := loads(in)
		in.Shards = in.Shards[:shards]
		if without, _ := loads(in); spread(with) > 1 || spread(without) > 1 {
			t.Errorf("%v with the directory, %v without", with, without)
		}
	}
}

func TestAVoterThatIsDownIsReplacedBeforeOneThatDrains(t *testing.T) {
	for hosts, want := range map[int][]shard.HostID{5: {3, 4, 5}, 4: nil} {
		in := layout(hosts, 0, 4, 1, 4)
		in.Replicas, in.EvacuateOnly = 3, true
		in.Hosts[0].Mode = Evacuate
		in.Hosts[1].Mode, in.Hosts[1].Live = Evacuate, false
		var got []shard.HostID
		for _, step := range Plan(in) {
			got = step.Voters
		}
		if !slices.Equal(got, want) {
			t.Errorf("with %d hosts the shard goes to %v, want %v", hosts, got, want)
		}
	}
}
