package directory

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
)

// founded returns a directory with one space, whose shards are all on the first hosts.
func founded(hosts, shards, replicas int) *machine {
	voters := []uint64{1, 2, 3, 4, 5}[:min(hosts, replicas)]
	space := &directorypb.Space{Kind: "k"}
	for i := range shards {
		space.Shards = append(space.Shards, &directorypb.Shard{Start: bytes.Repeat([]byte{1}, i), Generation: 1, Placement: &directorypb.Placement{Voters: voters}})
	}
	d := &machine{&directorypb.Directory{}, newTable()}
	d.found(&directorypb.Directory{Replicas: uint32(replicas), Placement: &directorypb.Placement{Voters: voters}, Spaces: []*directorypb.Space{space}})
	return d
}

func pin(voter, id uint64) []*directorypb.Assignment {
	return []*directorypb.Assignment{{Shard: id, Placement: &directorypb.Placement{Voters: []uint64{voter}, Pinned: true}}}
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
	undo := d.assign(&directorypb.Assignments{List: slices.Concat(pin(7, 1), pin(7, 2))})
	d.assign(&directorypb.Assignments{List: pin(8, 2)})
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

func TestTheControllerWaitsForASplitAndTheChildInheritsItsMark(t *testing.T) {
	d := founded(3, 1, 3)
	controller := func(moving bool) bool {
		a := Amended(1, d.state.Spaces[0].Shards[0].Placement, func(p *directorypb.Placement) { p.Moving = moving })
		return len(d.assign(&directorypb.Assignments{List: []*directorypb.Assignment{a}, IfPolicy: new(uint64)}).List) == 1
	}
	marked := controller(true)
	d.split(&directorypb.SplitStep{Kind: "k", Start: []byte("m")})
	during := controller(false)
	d.split(&directorypb.SplitStep{Kind: "k", Start: []byte("m"), Child: 2})
	if after := controller(false); !marked || during || !after || !d.state.Spaces[0].Shards[1].Placement.Moving {
		t.Errorf("the controller wrote before: %v, during: %v, after: %v, and left %v", marked, during, after, d.state)
	}
}

func TestALateLastStepOfASplitDoesNotEndAnother(t *testing.T) {
	for _, refused := range []bool{false, true} {
		d := founded(1, 1, 1)
		d.split(&directorypb.SplitStep{Kind: "k", Start: []byte("m")})
		d.split(&directorypb.SplitStep{Kind: "k", Start: []byte("m"), Child: 2})
		d.split(&directorypb.SplitStep{Kind: "k", Start: []byte("t")})
		want := proto.CloneOf(d.state)
		d.split(&directorypb.SplitStep{Kind: "k", Start: []byte("m"), Child: 2, Refused: refused})
		if !proto.Equal(d.state, want) || want.Spaces[0].Shards[1].Split.GetChild() != 3 {
			t.Errorf("got %v, want %v", d.state, want)
		}
	}
}

func TestAPlanMadeUnderAnEarlierPolicyIsNotRecorded(t *testing.T) {
	d := founded(3, 1, 3)
	for _, change := range []*directorypb.PolicyChange{
		{Kind: &directorypb.PolicyChange_Drain{Drain: 7}},
		{Kind: &directorypb.PolicyChange_Undrain{Undrain: 7}},
		{Kind: &directorypb.PolicyChange_Manual{Manual: true}},
		{Kind: &directorypb.PolicyChange_Replicas{Replicas: 1}},
	} {
		earlier := d.state.Policy.GetVersion()
		if err := d.setPolicy(change); err != nil {
			t.Fatal(err)
		}
		recorded := func(policy uint64) bool {
			return len(d.assign(&directorypb.Assignments{List: pin(7, 1), IfPolicy: &policy}).List) > 0
		}
		if stale, fresh := recorded(earlier), recorded(d.state.Policy.GetVersion()); stale || !fresh {
			t.Errorf("after %v, a stale plan is recorded: %v, and a fresh one: %v", change, stale, fresh)
		}
	}
}

func TestARefusedSplitLeavesTheRangesAndSpendsItsID(t *testing.T) {
	d := founded(1, 1, 1)
	want := proto.CloneOf(d.state.Spaces[0])
	d.split(&directorypb.SplitStep{Kind: "k", Start: []byte("m")})
	d.split(&directorypb.SplitStep{Kind: "k", Start: []byte("m"), Child: 2, Refused: true})
	if !proto.Equal(d.state.Spaces[0], want) || d.state.NextShard != 3 {
		t.Errorf("got %v", d.state)
	}
}

func TestALateFirstStepOfASplitBeginsNoOther(t *testing.T) {
	d := founded(1, 1, 1)
	d.split(&directorypb.SplitStep{Kind: "k", Start: []byte("m")})
	d.split(&directorypb.SplitStep{Kind: "k", Start: []byte("m"), Child: 2})
	want := proto.CloneOf(d.state)
	if d.split(&directorypb.SplitStep{Kind: "k", Start: []byte("m")}); !proto.Equal(d.state, want) {
		t.Errorf("got %v, want %v", d.state, want)
	}
}
