package observe

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/core/explain"
	"github.com/rafthost/raft-host/internal/testing/harness"
)

func TestWhyBlamesTheHostWhoseLinkLosesPackets(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for lost packets")
	}
	t.Parallel()
	c := harness.New(t, "quic", "--shards", "1", "--election-timeout", "1500ms")
	network := c.Isolate("a", "b", "c")
	c.Found("a", "b", "c")
	leadOnC := func() { c.Must("shard", "lead", fmt.Sprint(c.Shards()[0].ID), "--to", "c") }
	a, b, lossy, kv := network.Machines[0], network.Machines[1], network.Machines[2], c.Client()
	expectFirst(t, c, explain.Finding{Cause: "link", Host: "c"}, leadOnC, func() {
		check(t, errors.Join(a.Drop(30, lossy), b.Drop(30, lossy), lossy.Drop(30, a, b)))
		for began := time.Now(); time.Since(began) < 6*time.Second; { // for enough heartbeats to be lost too
			_, err := kv.Put(t.Context(), []byte("k"), nil)
			check(t, err)
		}
		check(t, network.Lose(0))
	})
}
