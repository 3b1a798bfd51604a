package tcp

import (
	"context"
	"crypto/tls"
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
}

// A Transport carries lanes over TCP.
type Transport struct {
	endpoint   *peerlink.Endpoint
	listener   net.Listener
	handshakes chan struct{} // incoming, until queued for Accept
	tasks      sync.WaitGroup
	close      func() error

	mu      sync.Mutex
	sockets map[*net.TCPConn]struct{}
}

var _ transport.Transport = (*Transport)(nil)

// Listen opens a transport with default options on a TCP address, such as
// "10.0.0.1:7600" or ":7600". Port 0 picks a free port.
func Listen(addr string, id *identity.Identity) (*Transport, error) {
	return Config{}.Listen(addr, id)
}

// Listen is like the function [Listen], with options.
func (c Config) Listen(addr string, id *identity.Identity) (*Transport, error) {
	endpoint, err := peerlink.NewEndpoint(id, c.Logger)
	if err != nil {
		return nil, err
	}
	// Records of full size from the start save system calls; peers read whole frames anyway.
	endpoint.TLS.DynamicRecordSizingDisabled = true
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, err
	}
	t := &Transport{
		endpoint:   endpoint,
		listener:   listener,
		handshakes: make(chan struct{}, min(peerlink.MaxHandshakes, oslimit.HandshakeFiles())),
		sockets:    map[*net.TCPConn]struct{}{},
	}
	t.close = sync.OnceValue(t.shutDown)
	t.tasks.Go(t.acceptSockets)
	return t, nil
}

// Dial implements [transport.Transport]. It returns only once the peer has
// answered, and gives up after five seconds.
func (t *Transport) Dial(ctx context.Context, addr string, lane transport.Lane) (transport.Conn, error) {
	return t.endpoint.Dial(ctx, addr, lane, func(ctx context.Context) (transport.Conn, error) {
		socket, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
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
	for socket := range t.sockets {
		_ = socket.Close()
	}
	clear(t.sockets)
	t.mu.Unlock()
	err := t.listener.Close()
	t.tasks.Wait()
	return err
}
