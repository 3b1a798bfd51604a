package shardtest_test

import (
	"fmt"
	"math/rand/v2"

	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/shard/shardtest"
)

type Scores struct{ ByPlayer map[int]int }

type Goal struct{ Player, Points int }

func (s *Scores) Apply(g Goal, _ shard.Stamp) (int, error) {
	s.ByPlayer[g.Player] += g.Points
	return s.ByPlayer[g.Player], nil
}

func (s *Scores) Query(player int) (int, error) { return s.ByPlayer[player], nil }

func Example() {
	kind := shard.InMemory("scores", &Scores{ByPlayer: map[int]int{}})
	err := shardtest.Check(shardtest.Config{
		Open:    func(string) (shard.StateMachine, error) { return kind.Open(shard.Info{ID: 1}) },
		Command: func(r *rand.Rand) ([]byte, error) { return kind.EncodeCommand(Goal{r.IntN(20), r.IntN(3)}) },
		Query:   func(r *rand.Rand) ([]byte, error) { return kind.EncodeQuery(r.IntN(20)) },
	})
	fmt.Println(err)
	// Output: <nil>
}
