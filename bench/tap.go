package main

import (
	"context"

	"github.com/rafthost/raft-host/transport"
)

// A tap takes the place of every Write on a transport's connections, above TLS.
type tap func(conn transport.Conn, p []byte) (int, error)

type tappedTransport struct {
	transport.Transport
	tap tap
}

func (t tappedTransport) Dial(ctx context.Context, addr string, lane transport.Lane) (transport.Conn, error) {
	return t.wrap(t.Transport.Dial(ctx, addr, lane))
}

func (t tappedTransport) Accept(ctx context.Context) (transport.Conn, error) {
	return t.wrap(t.Transport.Accept(ctx))
}

func (t tappedTransport) wrap(conn transport.Conn, err error) (transport.Conn, error) {
	if err != nil {
		return nil, err
	}
	return &tappedConn{conn, t.tap}, nil
}

type tappedConn struct {
	transport.Conn
	tap tap
}

func (c *tappedConn) Write(p []byte) (int, error) { return c.tap(c.Conn, p) }
