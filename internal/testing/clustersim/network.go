package clustersim

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/memory"
)

// A network is the memory transport's, with delays.
type network struct {
	*memory.Network
	latency time.Duration

	mu   sync.Mutex
	r    *rand.Rand
	slow map[link]time.Duration
}

// A link is one lane into an address.
type link struct {
	to   string
	lane transport.Lane
}

func newNetwork(s *schedule) *network {
	return &network{Network: memory.NewNetwork(), latency: s.latency, r: s.source(1), slow: map[link]time.Duration{}}
}

func (n *network) slowDown(l link, by time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.slow[l] = by
}

func (n *network) delay(l link) time.Duration {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.latency/2 + upTo(n.r, 2*n.latency+n.slow[l])
}

// An endpoint is one host's transport.
type endpoint struct {
	transport.Transport
	network *network

	mu    sync.Mutex
	conns []transport.Conn
}

func (e *endpoint) Dial(ctx context.Context, addr string, lane transport.Lane) (transport.Conn, error) {
	return e.adopt(e.Transport.Dial(ctx, addr, lane))
}

func (e *endpoint) Accept(ctx context.Context) (transport.Conn, error) {
	return e.adopt(e.Transport.Accept(ctx))
}

func (e *endpoint) adopt(c transport.Conn, err error) (transport.Conn, error) {
	if err != nil {
		return nil, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.conns = append(e.conns, c)
	return delayedConn{c, e}, nil
}

// reset closes about half of the connections, which loses what was on its way here.
func (e *endpoint) reset(r *rand.Rand) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, c := range e.conns {
		if r.IntN(2) == 0 {
			_ = c.Close() // it may be closed already
		}
	}
}

// A delayedConn delays its reader, since a writer may hold a mutex.
type delayedConn struct {
	transport.Conn
	endpoint *endpoint
}

func (c delayedConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if n > 0 {
		time.Sleep(c.endpoint.network.delay(link{c.endpoint.Addr(), c.Lane()}))
	}
	return n, err
}
