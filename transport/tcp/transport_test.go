package tcp_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
	"github.com/rafthost/raft-host/transport/tcp"
	"github.com/rafthost/raft-host/transport/transporttest"
)

// A plainConn has only the methods of net.Conn, and cannot be a map's key.
type plainConn struct {
	net.Conn
	_ []byte
}

type plainListener struct{ net.Listener }

func (l plainListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	return plainConn{Conn: c}, err
}

// A unixDialer reaches addresses that the default dialer cannot.
type unixDialer struct{}

func (unixDialer) DialContext(ctx context.Context, _, path string) (net.Conn, error) {
	c, err := new(net.Dialer).DialContext(ctx, "unix", path)
	return plainConn{Conn: c}, err
}

func TestOwnDialerAndListener(t *testing.T) {
	id, err := identity.FromKey(identity.GenerateKey())
	if err != nil {
		t.Fatal(err)
	}
	dir, sockets := t.TempDir(), 0
	transporttest.Run(t, func(path string) (transport.Transport, error) {
		if sockets++; path == "" {
			path = filepath.Join(dir, strconv.Itoa(sockets))
		}
		listener, err := net.Listen("unix", path)
		if err != nil {
			return nil, err
		}
		return tcp.Config{Dialer: unixDialer{}, Logger: slog.New(slog.DiscardHandler)}.Open(plainListener{listener}, id)
	})
}

func TestAFailedOpenClosesTheListener(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	if _, err := (tcp.Config{}).Open(listener, nil); err == nil {
		t.Fatal("a transport opened without an identity")
	}
	if err := listener.Close(); !errors.Is(err, net.ErrClosed) {
		t.Fatalf("closing the listener again gave %v", err)
	}
}
