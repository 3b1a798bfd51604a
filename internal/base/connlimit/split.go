package connlimit

import (
	"net"
	"sync"
)

// Split gives a listener's connections to first while that has fewer than limit open, and
// otherwise to rest. Both must be accepted from, and closing either closes both.
func Split(inner net.Listener, limit int) (first, rest net.Listener) {
	closed := make(chan struct{})
	both := shared{inner, sync.OnceValue(func() error {
		close(closed)
		return inner.Close()
	})}
	o := overflow{both, make(chan net.Conn), closed}
	return &listener{Listener: both, limit: int64(limit), turnAway: o.take}, o
}

// A shared listener is closed only once.
type shared struct {
	net.Listener
	closeOnce func() error
}

func (s shared) Close() error { return s.closeOnce() }

// An overflow accepts the connections that the first listener turns away.
type overflow struct {
	shared
	sockets chan net.Conn
	closed  chan struct{}
}

func (o overflow) take(socket net.Conn) {
	select {
	case o.sockets <- socket:
	case <-o.closed:
		_ = socket.Close() // it was never served
	}
}

func (o overflow) Accept() (net.Conn, error) {
	select {
	case socket := <-o.sockets:
		return socket, nil
	case <-o.closed:
		return nil, net.ErrClosed
	}
}
