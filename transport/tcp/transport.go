package tcp

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/oslimit"
	"github.com/rafthost/raft-host/internal/net/peerlink"
	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
)

// acceptPause is the wait after a failure to accept, such as a lack of file descriptors.
const acceptPause = 50 * time.Millisecond

// Config holds a transport's options. The zero value is ready to use.
type Config struct {
	// Logger is told about refused peers and about credentials that cannot be
	// reloaded. The default is slog.Default.
	Logger *slog.Logger
	// Dialer opens the connections to peers, for example through a proxy or from one
	// local address. The default is a zero [net.Dialer].
	Dialer Dialer
}

// A Dialer opens a byte stream, over which the transport runs its own TLS. The network is
// always "tcp", and the address is a peer's advertised one. The connection must honour
// deadlines, and should have a method CloseWrite() error, as [net.TCPConn] does.
type Dialer interface {
	DialContext(ctx context.Context, network, address string) (net.Conn, error)
}

// A Transport carries lanes over TCP.
type Transport struct {
	endpoint   *peerlink.Endpoint
	listener   net.Listener
	dialer     Dialer
	handshakes chan struct{} // incoming, until queued for Accept
	tasks      sync.WaitGroup
	close      func() error

	mu    sync.Mutex
	conns map[*conn]struct{}
}

var _ transport.Transport = (*Transport)(nil)

// Listen opens a transport with default options on a TCP address, such as
// "10.0.0.1:7600" or ":7600". Port 0 picks a free port.
func Listen(addr string, id *identity.Identity) (*Transport, error) {
	return Config{}.Listen(addr, id)
}

// Listen is like the function [Listen], with options.
func (c Config) Listen(addr string, id *identity.Identity) (*Transport, error) {
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, err
	}
	return c.Open(listener, id)
}

// Open is like [Config.Listen], with a listener of the caller's own, whose connections
// must be as a [Dialer]'s. The transport closes the listener, even if Open fails.
func (c Config) Open(listener net.Listener, id *identity.Identity) (*Transport, error) {
	if listener == nil {
		return nil, errors.New("a TCP transport needs a listener")
	}
	endpoint, err := peerlink.NewEndpoint(id, c.Logger)
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	// Records of full size from the start save system calls; peers read whole frames anyway.
	endpoint.TLS.DynamicRecordSizingDisabled = true
	if c.Dialer == nil {
		c.Dialer = new(net.Dialer)
	}
	t := &Transport{
		endpoint:   endpoint,
		listener:   listener,
		dialer:     c.Dialer,
		handshakes: make(chan struct{}, min(peerlink.MaxHandshakes, oslimit.HandshakeFiles())),
		conns:      map[*conn]struct{}{},
	}
	t.close = sync.OnceValue(t.shutDown)
	t.tasks.Go(t.acceptSockets)
	return t, nil
}

// Dial implements [transport.Transport]. It returns only once the peer has
// answered, and gives up after five seconds.
func (t *Transport) Dial(ctx context.Context, addr string, lane transport.Lane) (transport.Conn, error) {
	return t.endpoint.Dial(ctx, addr, lane, func(ctx context.Context) (transport.Conn, error) {
		socket, err := t.dialer.DialContext(ctx, "tcp", addr)
		if err != nil {
			return nil, err
		}
		c := t.newConn(socket, tls.Client)
		c.lane = lane
		stop := context.AfterFunc(ctx, c.release)
		err = peerlink.RequestLane(c.tls, lane)
		if !stop() {
			return nil, ctx.Err()
		}
		if err != nil {
			_ = c.Close()
			return nil, err
		}
		return c, nil
	})
}

func (t *Transport) acceptSockets() {
	for t.endpoint.Life.Err() == nil {
		socket, err := t.listener.Accept()
		if err != nil {
			t.endpoint.ReportAccept(err)
			backoff.Sleep(t.endpoint.Life, acceptPause)
			continue
		}
		select {
		case t.handshakes <- struct{}{}:
			t.tasks.Go(func() {
				defer func() { <-t.handshakes }()
				t.grant(socket)
			})
		default:
			_ = t.endpoint.Report(socket.RemoteAddr().String(), peerlink.ErrBusy)
			_ = socket.Close()
		}
	}
}

func (t *Transport) grant(socket net.Conn) {
	c := t.newConn(socket, tls.Server)
	_ = socket.SetDeadline(time.Now().Add(peerlink.HandshakeTimeout))
	var err error
	if c.lane, err = peerlink.GrantLane(c.tls); err != nil {
		_ = t.endpoint.Report(c.RemoteAddr(), err)
		// Draining under the handshake's deadline and slot lets our alert
		// arrive, yet gives a stranger nothing more to hold.
		c.drain()
		return
	}
	_ = socket.SetDeadline(time.Time{})
	t.endpoint.Deliver(c)
}

// Accept implements [transport.Transport].
func (t *Transport) Accept(ctx context.Context) (transport.Conn, error) {
	return t.endpoint.Accept(ctx)
}

// Addr implements [transport.Transport].
func (t *Transport) Addr() string { return t.listener.Addr().String() }

// Close implements [transport.Transport]. It frees the port.
func (t *Transport) Close() error { return t.close() }

func (t *Transport) shutDown() error {
	t.mu.Lock()
	t.endpoint.End()
	for c := range t.conns {
		_ = c.socket.Close()
	}
	clear(t.conns)
	t.mu.Unlock()
	err := t.listener.Close()
	t.tasks.Wait()
	return err
}
