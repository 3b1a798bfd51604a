package shardtest_test

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/shard/shardtest"
)

// An account refuses to be overdrawn. A careless one notices too late.
type account struct {
	Balance  int
	Careless bool
}

func (a *account) Apply(add int, _ shard.Stamp) (int, error) {
	next := a.Balance + add
	if next >= 0 || a.Careless {
		a.Balance = next
	}
	if next < 0 {
		return 0, shard.Rejection("overdrawn")
	}
	return next, nil
}

func (a *account) Query(struct{}) (int, error) { return a.Balance, nil }

func TestCommandThatWritesAndThenRejectsIsCaught(t *testing.T) {
	for _, careless := range []bool{false, true} {
		kind := shard.InMemory("account", &account{Careless: careless})
		err := shardtest.Check(shardtest.Config{
			Open:    func(string) (shard.StateMachine, error) { return kind.Open(shard.Info{}) },
			Command: func(r *rand.Rand) ([]byte, error) { return kind.EncodeCommand(r.IntN(20) - 12) },
		})
		if (err != nil) != careless || careless && !strings.Contains(err.Error(), "was rejected, but changed the state") {
			t.Errorf("careless is %v, and Check gave %v", careless, err)
		}
	}
}

func TestRawMachineSaysWhichResultsAreRejections(t *testing.T) {
	err := shardtest.Check(shardtest.Config{
		Open:     func(string) (shard.StateMachine, error) { return &tally{counts: map[string]int{}}, nil },
		Command:  word,
		Rejected: func(result []byte) bool { return string(result) == "3" },
	})
	if err == nil || !strings.Contains(err.Error(), "was rejected, but changed the state") {
		t.Errorf("got %v", err)
	}
}
