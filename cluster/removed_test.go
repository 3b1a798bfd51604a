package cluster

import (
	"slices"
	"testing"

	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/shard"
)

// restsOn reports whether shard 1 is at rest, with just these members, as a sees it.
func (f fakeFleet) restsOn(names string) bool {
	shards, err := f.hosts["a"].Shards(f.t.Context())
	f.ok(err)
	m := shards[0].Status.Membership
	return m.Phase == shard.Stable && m.Committed && sets.Equal(slices.Concat(m.Voters, m.Learners), f.on(names))
}

func TestAMoveToAHostThatIsThenExpelledIsGivenUp(t *testing.T) {
	withFakeFleet(t, func(t *testing.T, f fakeFleet) {
		a := f.hosts["a"]
		f.Stop("d")
		f.ok(a.StartMove(t.Context(), shard.Change{Voters: f.on("abd")}, 1))
		f.until("d is expelled", func() bool { return a.Expel(t.Context(), f.on("d")[0]) == nil })
		f.until("the move is given up", func() bool { return f.restsOn("abc") })
	})
}

func TestALearnerAndAVoterThatAreExpelledTogetherAreDropped(t *testing.T) {
	withFakeFleet(t, func(t *testing.T, f fakeFleet) {
		a := f.hosts["a"]
		f.ok(a.Move(t.Context(), shard.Change{Voters: f.on("abcd"), Learners: f.on("e")}, 1))
		f.ok(a.Drain(t.Context(), f.on("f")[0]))
		f.Stop("d")
		f.Stop("e")
		f.ok(a.Host().Expel(f.on("d")[0]))
		f.ok(a.Host().Expel(f.on("e")[0]))
		f.until("both are dropped", func() bool { return f.restsOn("abc") })
	})
}
