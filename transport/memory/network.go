package memory

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/rafthost/raft-host/transport"
)

// backlog bounds the connections that wait for Accept.
const backlog = 128

// A Network joins the transports that listen on it. Its methods are safe for
// concurrent use.
type Network struct {
	mu        sync.Mutex // taken before any pipe's
	listeners map[string]*Transport
	cut       map[route]bool
}

type route struct{ from, to string }

// NewNetwork returns a network with no listeners and no cuts.
func NewNetwork() *Network {
	return &Network{listeners: map[string]*Transport{}, cut: map[route]bool{}}
}

// Listen returns a transport at addr, which may be any string but the empty
// one. The address is free again once the transport is closed.
func (n *Network) Listen(addr string) (*Transport, error) {
	if addr == "" {
		return nil, errors.New("listen: empty address")
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.listeners[addr] != nil {
		return nil, fmt.Errorf("listen on %s: address already in use", addr)
	}
	t := &Transport{
		network:  n,
		addr:     addr,
		incoming: make(chan *conn, backlog),
		closed:   make(chan struct{}),
		conns:    map[*conn]struct{}{},
	}
	n.listeners[addr] = t
	return t, nil
}

// Cut silently holds back everything that travels from one address to another
// until Heal. Open connections still carry bytes the other way. Dials fail in
// both directions, since a handshake needs both. A cut outlasts a listener.
func (n *Network) Cut(from, to string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.cut[route{from, to}] = true
	n.applyCuts()
}

// Heal undoes Cut for one direction, and delivers what was held back.
func (n *Network) Heal(from, to string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.cut, route{from, to})
	n.applyCuts()
}

// HealAll undoes every Cut.
func (n *Network) HealAll() {
	n.mu.Lock()
	defer n.mu.Unlock()
	clear(n.cut)
	n.applyCuts()
}

func (n *Network) applyCuts() {
	for _, t := range n.listeners {
		for c := range t.conns {
			c.hold(n.cut[route{c.remote, t.addr}])
		}
	}
}

// A Transport is one address on a [Network].
type Transport struct {
	network  *Network
	addr     string
	incoming chan *conn
	closed   chan struct{}      // closed under network.mu
	conns    map[*conn]struct{} // guarded by network.mu
}

var _ transport.Transport = (*Transport)(nil)

// Dial implements [transport.Transport]. It fails at once if nothing listens
// at addr or the link is cut.
func (t *Transport) Dial(ctx context.Context, addr string, lane transport.Lane) (transport.Conn, error) {
	n := t.network
	n.mu.Lock()
	defer n.mu.Unlock()
	peer := n.listeners[addr]
	switch {
	case t.isClosed():
		return nil, transport.ErrClosed
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case lane > transport.Bulk:
		return nil, fmt.Errorf("dial %s: unknown %v", addr, lane)
	case n.cut[route{t.addr, addr}] || n.cut[route{addr, t.addr}]:
		return nil, fmt.Errorf("dial %s: the link is cut", addr)
	case peer == nil:
		return nil, fmt.Errorf("dial %s: connection refused", addr)
	}
	out, in := newPipe(), newPipe()
	ours := &conn{owner: t, remote: addr, lane: lane, in: in, out: out}
	theirs := &conn{owner: peer, remote: t.addr, lane: lane, in: out, out: in}
	select {
	case peer.incoming <- theirs:
	default:
		return nil, fmt.Errorf("dial %s: too many connections wait to be accepted", addr)
	}
	t.conns[ours] = struct{}{}
	peer.conns[theirs] = struct{}{}
	return ours, nil
}

// Accept implements [transport.Transport].
func (t *Transport) Accept(ctx context.Context) (transport.Conn, error) {
	if t.isClosed() {
		return nil, transport.ErrClosed
	}
	select {
	case c := <-t.incoming:
		return c, nil
	case <-t.closed:
		return nil, transport.ErrClosed
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Addr implements [transport.Transport].
func (t *Transport) Addr() string { return t.addr }

// Close implements [transport.Transport].
func (t *Transport) Close() error {
	t.network.mu.Lock()
	defer t.network.mu.Unlock()
	if t.isClosed() {
		return nil
	}
	close(t.closed)
	delete(t.network.listeners, t.addr)
	for c := range t.conns {
		c.closeLocked()
	}
	return nil
}

func (t *Transport) isClosed() bool {
	select {
	case <-t.closed:
		return true
	default:
		return false
	}
}
