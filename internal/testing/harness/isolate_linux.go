package harness

import (
	"errors"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness/netns"
)

// Isolate adds a host for each name, on the machines of a new network in the same
// order, and skips the test if there can be no such network. The test still
// reaches each host's API on loopback, by a way that no fault touches.
func (c *Cluster) Isolate(names ...string) *netns.Network {
	c.t.Helper()
	network, err := netns.New(len(names))
	if errors.Is(err, netns.ErrUnavailable) {
		c.t.Skip(err)
	} else if err != nil {
		c.t.Fatal(err)
	}
	c.t.Cleanup(network.Close)
	for i, m := range network.Machines {
		h := c.Add(names[i])
		h.Peer, h.enter = net.JoinHostPort(m.IP, "7600"), m.Do
		h.SetFlag("--listen", h.Peer)
		relay(c.t, h.API, m.Namespace)
	}
	return network
}

// relay passes connections to a loopback address on to the same address inside a
// namespace.
func relay(t testing.TB, addr string, ns *netns.Namespace) {
	t.Helper()
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	// Connections end with the host, whose cleanup comes first.
	var tasks sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		tasks.Wait()
	})
	pipe := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		_ = to.Close()
	}
	tasks.Go(func() {
		for {
			outside, err := listener.Accept()
			if err != nil {
				return
			}
			var inside net.Conn
			if err := ns.Do(func() (err error) {
				inside, err = net.Dial("tcp", addr)
				return err
			}); err != nil {
				_ = outside.Close()
				continue
			}
			tasks.Go(func() { pipe(inside, outside) })
			tasks.Go(func() { pipe(outside, inside) })
		}
	})
}
