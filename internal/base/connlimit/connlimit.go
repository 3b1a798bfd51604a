// Package connlimit turns away the connections that are past a limit.
package connlimit

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// Listener serves at most limit connections at once. It sends each further one
// the refusal and closes it, so that its client can go to another host at once.
func Listener(inner net.Listener, limit int, refusal string) net.Listener {
	return &listener{Listener: inner, limit: int64(limit), turnAway: func(socket net.Conn) {
		// A new socket has room for it, and a client that has gone needs none.
		_ = socket.SetWriteDeadline(time.Now().Add(time.Second))
		_, _ = io.WriteString(socket, refusal)
		_ = socket.Close()
	}}
}

type listener struct {
	net.Listener
	limit int64
	open  atomic.Int64
	// turnAway takes each connection that is past the limit.
	turnAway func(net.Conn)
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		socket, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if l.open.Add(1) <= l.limit {
			return &conn{socket, sync.OnceFunc(func() { l.open.Add(-1) })}, nil
		}
		l.open.Add(-1)
		l.turnAway(socket)
	}
}

type conn struct {
	net.Conn
	release func()
}

func (c *conn) Close() error {
	defer c.release()
	return c.Conn.Close()
}
