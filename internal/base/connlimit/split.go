package connlimit

import (
	"net"
	"sync"
	"sync/atomic"
)

// Split gives a listener's connections to first while that has fewer than limit open, and
// otherwise to rest. Both must be accepted from, and closing either closes both.
func Split(inner net.Listener, limit int) (first, rest net.Listener) {
	closed := make(chan struct{})
	closeBoth := sync.OnceValue(func() error {
		close(closed)
		return inner.Close()
	})
	overflow := make(chan net.Conn)
	return &firstListener{part: part{inner, overflow, closed, closeBoth}, limit: int64(limit)}, part{inner, overflow, closed, closeBoth}
}

// A part accepts the connections that the first listener passes on.
type part struct {
	net.Listener
	overflow  chan net.Conn
	closed    chan struct{}
	closeBoth func() error
}

func (p part) Close() error { return p.closeBoth() }

func (p part) Accept() (net.Conn, error) {
	select {
	case socket := <-p.overflow:
		return socket, nil
	case <-p.closed:
		return nil, net.ErrClosed
	}
}

type firstListener struct {
	part
	limit int64
	open  atomic.Int64
}

func (l *firstListener) Accept() (net.Conn, error) {
	for {
		socket, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if l.open.Add(1) <= l.limit {
			return &conn{socket, sync.OnceFunc(func() { l.open.Add(-1) })}, nil
		}
		l.open.Add(-1)
		select {
		case l.overflow <- socket:
		case <-l.closed:
			_ = socket.Close() // it was never served
		}
	}
}
