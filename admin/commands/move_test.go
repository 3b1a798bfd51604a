package commands_test

import (
	"testing"

	"github.com/rafthost/raft-host/admin"
)

func TestHoldReportsOnlyTheShardsThatAreHeld(t *testing.T) {
	t.Parallel()
	a := start(t, admin.Config{}, nil, "a", "b", "c")
	a.write("there", "x")
	a.write("moving", "x")
	a.run(0, "1 shard now on a,b", "shard", "move", "note/there", "--to", "a,b")

	got := a.run(0, "", "shard", "move", "note/there", "note/moving", "--to", "a,b", "--hold")
	if want := "1 shard held on the way to a,b\n1 shard now on a,b\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	a.run(0, "move finished", "shard", "finish", "note/moving")
}

func TestARefusalNamesItsShardOnce(t *testing.T) {
	t.Parallel()
	a := start(t, admin.Config{}, nil, "a")
	for _, command := range []string{"finish", "cancel"} {
		a.run(1, "notes admin: shard 1: wrong phase", "shard", command, "1")
	}
}
