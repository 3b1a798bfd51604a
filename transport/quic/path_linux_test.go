package quic

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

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

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func connect(t *testing.T, from, to *Transport, lane transport.Lane) (dialled, accepted transport.Conn) {
	t.Helper()
	dialled, err := from.Dial(t.Context(), to.Addr(), lane)
	must(t, err)
	accepted, err = to.Accept(t.Context())
	must(t, err)
	return dialled, accepted
}

// pass sends random bytes, and requires that they arrive.
func pass(t *testing.T, from, to transport.Conn, size int) {
	t.Helper()
	sent, got := make([]byte, size), make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(sent)
	defer time.AfterFunc(time.Minute, func() { from.Close(); to.Close() }).Stop()
	var writing errgroup.Group
	writing.Go(func() error {
		_, err := from.Write(sent)
		return err
	})
	_, err := io.ReadFull(to, got)
	must(t, errors.Join(err, writing.Wait()))
	if !bytes.Equal(got, sent) {
		t.Fatal("the bytes changed on their way")
	}
}
