package quic

import (
	"errors"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/testing/harness/netns"
	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
)

// overLink returns two transports in network namespaces that a link joins.
func overLink(t *testing.T, link netns.Link) (network *netns.Network, a, b *Transport) {
	t.Helper()
	network, err := netns.New(2)
	if err == nil {
		t.Cleanup(network.Close)
		err = network.SetLink(link)
	}
	if errors.Is(err, netns.ErrUnavailable) {
		t.Skip(err)
	}
	must(t, err)
	key := identity.GenerateKey()
	var ends [2]*Transport
	for i, m := range network.Machines {
		must(t, m.Do(func() error {
			ends[i] = listen(t, m.IP+":7600", key)
			return nil
		}))
	}
	return network, ends[0], ends[1]
}

func TestAPathWithASmallMTU(t *testing.T) {
	t.Parallel()
	for name, first := range map[string]int{"from the start": 1280, "after a fall": 1500} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			network, a, b := overLink(t, netns.Link{MTU: first})
			x, y := connect(t, a, b, transport.Log)
			for range 10 { // enough round trips to discover an MTU
				pass(t, x, y, 50_000)
				pass(t, y, x, 50_000)
			}
			must(t, network.SetLink(netns.Link{MTU: 1280}))
			pass(t, x, y, 200_000)
			pass(t, y, x, 200_000)
			if counts := network.LinkCounts(); counts.Passed == 0 || counts.Dropped > 0 {
				t.Errorf("the packets: %+v", counts)
			}
		})
	}
}

func TestABulkStreamOnALossyLongLinkSpreadsOut(t *testing.T) {
	t.Parallel()
	_, a, b := overLink(t, netns.Link{RTT: 20 * time.Millisecond, Loss: 0.02})
	x, y := connect(t, a, b, transport.Bulk)
	await(t, "stripes", func() bool {
		pass(t, x, y, 200_000)
		return y.(*mergeConn).stripeCount() > 1
	})
	pass(t, x, y, 500_000)
}
