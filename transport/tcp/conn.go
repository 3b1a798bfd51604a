package tcp

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/transport"
)

// A closed connection discards input for at most so long and so much.
const (
	lingerTime  = 15 * time.Second
	lingerBytes = 16 << 20
	// shortLingerTime is for a socket that cannot end its half alone, since the peer
	// learns of the end only after it.
	shortLingerTime = 100 * time.Millisecond
)

type conn struct {
	owner  *Transport
	socket net.Conn
	tls    *tls.Conn
	lane   transport.Lane
	closed atomic.Bool
	busy   sync.RWMutex // shared by Read and Write, so that Close can wait them out
}

func (t *Transport) newConn(socket net.Conn, secure func(net.Conn, *tls.Config) *tls.Conn) *conn {
	c := &conn{owner: t, socket: socket, tls: secure(socket, t.endpoint.TLS)}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.endpoint.Life.Err() != nil {
		_ = socket.Close()
	} else {
		t.conns[c] = struct{}{}
	}
	return c
}

func (c *conn) Read(b []byte) (int, error) {
	n, err := c.use(c.tls.Read, b)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		err = io.EOF // the peer's Close interrupted a write within a TLS record
	}
	return n, err
}

func (c *conn) Write(b []byte) (int, error) { return c.use(c.tls.Write, b) }

func (c *conn) use(op func([]byte) (int, error), b []byte) (int, error) {
	c.busy.RLock()
	defer c.busy.RUnlock()
	if c.closed.Load() {
		return 0, net.ErrClosed
	}
	n, err := op(b)
	if err != nil && c.closed.Load() {
		err = net.ErrClosed
	}
	return n, err
}

func (c *conn) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	_ = c.socket.SetDeadline(time.Unix(1, 0))
	c.busy.Lock()
	defer c.busy.Unlock()
	_ = c.socket.SetDeadline(time.Now().Add(lingerTime))
	t := c.owner
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.endpoint.Life.Err() == nil {
		t.tasks.Go(c.drain)
	}
	return nil
}

// drain ends our half and waits for the peer's. Closing a socket that has
// unread input would reset it, and lose output that is still on its way.
func (c *conn) drain() {
	if socket, ok := c.socket.(interface{ CloseWrite() error }); ok {
		_ = socket.CloseWrite()
	} else {
		_ = c.socket.SetDeadline(time.Now().Add(shortLingerTime))
	}
	_, _ = io.CopyN(io.Discard, c.socket, lingerBytes)
	c.release()
}

func (c *conn) release() {
	_ = c.socket.Close()
	c.owner.mu.Lock()
	defer c.owner.mu.Unlock()
	delete(c.owner.conns, c)
}

func (c *conn) Lane() transport.Lane { return c.lane }
func (c *conn) RemoteAddr() string   { return c.socket.RemoteAddr().String() }

func (c *conn) VerifyPeer(name string) error {
	return c.owner.endpoint.Identity.VerifyName(c.tls.ConnectionState(), name)
}
