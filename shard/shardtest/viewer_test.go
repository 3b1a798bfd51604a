package shardtest_test

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/shard/shardtest"
)

type viewedTally struct {
	*tally
	sharesItsMap bool
}

func (viewedTally) IsLong([]byte) bool { return true }

func (m viewedTally) View() (shard.View, error) {
	if m.sharesItsMap {
		return tallyView(m.counts), nil
	}
	return tallyView(maps.Clone(m.counts)), nil
}

type tallyView map[string]int

func (v tallyView) Query(_ context.Context, word []byte) ([]byte, error) {
	return fmt.Append(nil, v[string(word)]), nil
}

func (tallyView) Close() error { return nil }

func TestAViewMustNotFollowLaterCommands(t *testing.T) {
	word := func(r *rand.Rand) ([]byte, error) { return fmt.Append(nil, r.IntN(4)), nil }
	for _, shares := range []bool{false, true} {
		err := shardtest.Check(shardtest.Config{Command: word, Query: word, Open: func(string) (shard.StateMachine, error) {
			return viewedTally{&tally{counts: map[string]int{}}, shares}, nil
		}})
		if (err != nil) != shares || shares && !strings.Contains(err.Error(), "otherwise than Query did") {
			t.Errorf("sharing the map is %v, and the check gave: %v", shares, err)
		}
	}
}
