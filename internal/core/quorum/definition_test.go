package quorum_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/rafthost/raft-host/internal/core/quorum"
)

type member struct {
	sides quorum.Sides
	vote  quorum.Verdict
	index uint64
}

// isQuorum is the definition: more than half of each side that has members agrees.
func isQuorum(members []member, agrees func(member) bool) bool {
	for _, side := range []quorum.Sides{quorum.Old, quorum.New} {
		size, agreeing := 0, 0
		for _, m := range members {
			if m.sides&side != 0 {
				size++
				if agrees(m) {
					agreeing++
				}
			}
		}
		if size > 0 && 2*agreeing <= size {
			return false
		}
	}
	return true
}

// integration/quorum compares the same results with etcd's, exhaustively.
func TestAgreesWithTheDefinitionOfAQuorum(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 50_000 {
		members := make([]member, random.IntN(quorum.MaxVoters+1))
		var tally quorum.Tally
		var indexes quorum.Indexes
		for i := range members {
			m := member{quorum.Sides(random.IntN(4)), quorum.Verdict(random.IntN(3)), random.Uint64N(8)}
			members[i] = m
			tally.Add(m.sides, m.vote)
			indexes.Add(m.sides, m.index)
		}

		want := quorum.Lost
		if isQuorum(members, func(m member) bool { return m.vote == quorum.Won }) {
			want = quorum.Won
		} else if isQuorum(members, func(m member) bool { return m.vote != quorum.Lost }) {
			want = quorum.Pending
		}
		if got := tally.Verdict(); got != want {
			t.Fatalf("%v: verdict %d, want %d", members, got, want)
		}

		held := func(index uint64) bool { return isQuorum(members, func(m member) bool { return m.index >= index }) }
		if got := indexes.Reached(); !held(got) || got < math.MaxUint64 && held(got+1) {
			t.Fatalf("%v: %d is not the highest index that a quorum holds", members, got)
		}
	}
}
