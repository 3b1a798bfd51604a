// These tests compare the arithmetic of majorities with that of etcd. They are in
// this module because they need its library.
package quorum_test

import (
	"math/rand/v2"
	"testing"

	etcd "go.etcd.io/raft/v3/quorum"

	"github.com/rafthost/raft-host/internal/core/quorum"
)

// members gives each member its sides and a value, which serves as its mark
// and, modulo three, as its vote.
type members struct {
	sides  []quorum.Sides
	values []uint64
}

func (m members) AckedIndex(id uint64) (etcd.Index, bool) { return etcd.Index(m.values[id]), true }

var etcdVerdicts = map[etcd.VoteResult]quorum.Verdict{
	etcd.VotePending: quorum.Pending, etcd.VoteLost: quorum.Lost, etcd.VoteWon: quorum.Won,
}

func etcdConfig(sides []quorum.Sides) etcd.JointConfig {
	config := etcd.JointConfig{{}, {}}
	for id, s := range sides {
		for half, side := range []quorum.Sides{quorum.New, quorum.Old} {
			if s&side != 0 {
				config[half][uint64(id)] = struct{}{}
			}
		}
	}
	return config
}

func (m members) checkVote(t *testing.T, config etcd.JointConfig) {
	var tally quorum.Tally
	votes := map[uint64]bool{}
	for id, s := range m.sides {
		v := quorum.Verdict(m.values[id] % 3)
		tally.Add(s, v)
		if v != quorum.Pending {
			votes[uint64(id)] = v == quorum.Won
		}
	}
	if got, want := tally.Verdict(), etcdVerdicts[config.VoteResult(votes)]; got != want {
		t.Fatalf("%v with votes %v: verdict %d, etcd's is %d", config, votes, got, want)
	}
}

func (m members) checkMarks(t *testing.T, config etcd.JointConfig) {
	var marks quorum.Indexes
	for id, s := range m.sides {
		marks.Add(s, m.values[id])
	}
	if got, want := marks.Reached(), uint64(config.CommittedIndex(m)); got != want {
		t.Fatalf("%v with marks %v: reached %d, etcd's is %d", config, m.values, got, want)
	}
}

// everyTuple calls visit with each tuple of size numbers below base.
func everyTuple[T ~uint8 | ~uint64](size int, base T, visit func([]T)) {
	tuple := make([]T, size)
	for {
		visit(tuple)
		i := 0
		for ; i < size && tuple[i] == base-1; i++ {
			tuple[i] = 0
		}
		if i == size {
			return
		}
		tuple[i]++
	}
}

// A member on no side stands for one that is absent, so five members cover the
// smaller configurations too. Five marks cover every order, ties included.
func TestAgreesWithEtcdOnAllConfigurationsOfUpToFive(t *testing.T) {
	const size = 5
	configs := 0
	everyTuple(size, quorum.Old|quorum.New+1, func(sides []quorum.Sides) {
		configs++
		config := etcdConfig(sides)
		everyTuple(size, 3, func(votes []uint64) { members{sides, votes}.checkVote(t, config) })
		everyTuple(size, size, func(marks []uint64) { members{sides, marks}.checkMarks(t, config) })
	})
	if configs != 1024 {
		t.Fatalf("tried %d configurations, want 4 to the power of 5", configs)
	}
}

func TestAgreesWithEtcdOnRandomLargerConfigurations(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 20_000 {
		size := 6 + random.IntN(2*quorum.MaxVoters-5)
		m := members{make([]quorum.Sides, size), make([]uint64, size)}
		for _, side := range []quorum.Sides{quorum.Old, quorum.New} {
			for _, id := range random.Perm(size)[:random.IntN(min(size, quorum.MaxVoters)+1)] {
				m.sides[id] |= side
			}
		}
		limit := uint64(3) << random.IntN(62)
		for id := range m.values {
			m.values[id] = random.Uint64N(limit)
		}
		config := etcdConfig(m.sides)
		m.checkVote(t, config)
		m.checkMarks(t, config)
	}
}
