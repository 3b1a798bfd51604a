package integration

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

func TestAllHostsMoveAtOnce(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "quic", "--shards", "3", "--election-timeout", "500ms")
	c.Found("a", "b", "c")
	kv := c.Client()
	load := harness.StartCounters(t, kv, 6, 2)
	load.AwaitProgress(1)

	// Each takes a new peer address, and the API address of the next host.
	apis := c.Endpoints()
	var founders []string
	for i, h := range c.Hosts {
		h.Kill()
		h.Peer, h.Spare, h.API = h.Spare, h.Peer, apis[(i+1)%len(apis)]
		h.SetFlag("--listen", h.Peer)
		h.SetFlag("--api", h.API)
		founders = append(founders, h.Name+"="+h.Peer)
	}
	for _, h := range c.Hosts {
		h.SetFlag("--bootstrap", strings.Join(founders, ","))
	}
	c.Start(c.Hosts...)
	load.AwaitProgress(3)
	for _, h := range c.Hosts {
		awaitHostList(t, c, h)
	}

	// Host c moves again, but its founder list still makes it advertise the old address.
	lost := c.Hosts[2]
	lost.Kill()
	lost.SetFlag("--listen", lost.Spare)
	c.Start(lost)
	lost.AwaitOutput("does not reach this host")
	awaitHostList(t, c, c.Hosts[0], "c")
	awaitHostList(t, c, lost, "a", "b", "c")
	load.AwaitProgress(3)
	load.Stop()
	load.Check(t.Context(), kv)
}

// awaitHostList waits until one host lists every host at its present addresses, and
// just the named ones as down.
func awaitHostList(t *testing.T, c *harness.Cluster, through *harness.Host, down ...string) {
	t.Helper()
	type row struct {
		Name, Address, API string
		Live               bool
	}
	var want []row
	for _, h := range c.Hosts {
		want = append(want, row{h.Name, h.Peer, h.API, !slices.Contains(down, h.Name)})
	}
	harness.Eventually(t, func() error {
		var got struct{ Hosts []row }
		result := c.Run("host", "list", "--json", "--endpoints", through.API)
		if err := json.Unmarshal([]byte(result.Stdout), &got); err != nil || !slices.Equal(got.Hosts, want) {
			return fmt.Errorf("host %s lists %v, want %v: %v", through.Name, got.Hosts, want, result)
		}
		return nil
	})
}
