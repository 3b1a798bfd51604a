package quic

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	quicgo "github.com/quic-go/quic-go"
	"go.opentelemetry.io/otel/metric"

	"github.com/rafthost/raft-host/internal/net/peerlink"
	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
)

const (
	initialWindowBytes = 2 << 20
	maxWindowBytes     = 8 << 20
	maxStreams         = 256
	idleTimeout        = 15 * time.Second
	// packetBytes is the size that every path must carry (RFC 9000, section 14).
	// quic-go can discover a larger one but never lowers it again, so a connection
	// would stall when its route moves into a tunnel.
	packetBytes = 1200
)

// Config holds a transport's options. The zero value is ready to use.
type Config struct {
	// Logger is told about refused peers and about credentials that cannot be
	// reloaded. The default is slog.Default.
	Logger *slog.Logger
	// MeterProvider, unless nil, gets counts of the packets sent to each address
	// and of those that were lost.
	MeterProvider metric.MeterProvider
}

// A Transport carries lanes over QUIC.
type Transport struct {
	endpoint   *peerlink.Endpoint
	packets    *packetCounters
	socket     *net.UDPConn
	quic       *quicgo.Transport
	handshakes atomic.Int32 // incoming, under way
	tasks      sync.WaitGroup
	close      func() error
	merges     mergeTable

	mu    sync.Mutex
	dials map[route]*attempt
}

var _ transport.Transport = (*Transport)(nil)

// Listen opens a transport with default options on a UDP address, such as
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
	counters, err := newPacketCounters(c.MeterProvider)
	if err != nil {
		return nil, err
	}
	machine, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	packets, err := net.ListenPacket("udp", addr)
	if err != nil {
		return nil, err
	}
	t := &Transport{endpoint: endpoint, packets: counters, socket: packets.(*net.UDPConn), dials: map[route]*attempt{}}
	t.merges.conns = map[stripeToken]*mergeConn{}
	endpoint.TLS.NextProtos = slices.Insert(endpoint.TLS.NextProtos, 0, stripesProtocol)
	t.close = sync.OnceValue(t.shutDown)
	// A key that outlasts a restart lets us tell peers at once that their
	// connections are gone. Hosts must not share it, or one could be made to
	// reveal the token that resets another's connection.
	resetKey := quicgo.StatelessResetKey(id.Secret("quic reset " + machine + " " + t.Addr()))
	t.quic = &quicgo.Transport{
		Conn:              withReceiveOffload(t.socket),
		StatelessResetKey: &resetKey,
		ConnContext:       t.admit,
		// Forged source addresses cannot answer a retry, so they get at most half of the slots.
		VerifySourceAddress: func(net.Addr) bool { return t.handshakes.Load() >= peerlink.MaxHandshakes/2 },
	}
	listener, err := t.quic.Listen(endpoint.TLS, quicConfig(peerlink.HandshakeTimeout/2))
	if err != nil {
		return nil, errors.Join(fmt.Errorf("listen on %s: %w", addr, err), t.socket.Close())
	}
	t.tasks.Go(func() { t.acceptSessions(listener) })
	return t, nil
}

func quicConfig(handshakeSilence time.Duration) *quicgo.Config {
	return &quicgo.Config{
		HandshakeIdleTimeout:       handshakeSilence,
		InitialPacketSize:          packetBytes,
		DisablePathMTUDiscovery:    true,
		MaxIdleTimeout:             idleTimeout,
		InitialStreamReceiveWindow: initialWindowBytes,
		MaxStreamReceiveWindow:     maxWindowBytes,
		// Only the streams' own windows ever bind, so stalled streams cannot
		// use up the credit of the others.
		InitialConnectionReceiveWindow: 2 * maxStreams * maxWindowBytes,
		MaxConnectionReceiveWindow:     2 * maxStreams * maxWindowBytes,
		MaxIncomingStreams:             maxStreams,
		MaxIncomingUniStreams:          -1,
		EnableDatagrams:                true, // for session.keepAlive
	}
}

// handshakeKey finds, in a connection's context, the function that marks its
// handshake as successful.
type handshakeKey struct{}

// admit counts an incoming handshake until it succeeds or fails. The listener
// never returns failed connections, so their context is the only witness.
func (t *Transport) admit(ctx context.Context, client *quicgo.ClientInfo) (context.Context, error) {
	peer := client.RemoteAddr.String()
	if t.handshakes.Add(1) > peerlink.MaxHandshakes {
		t.handshakes.Add(-1)
		return nil, t.endpoint.Report(peer, peerlink.ErrBusy)
	}
	stop := context.AfterFunc(ctx, func() {
		t.handshakes.Add(-1)
		_ = t.endpoint.Report(peer, context.Cause(ctx))
	})
	return context.WithValue(ctx, handshakeKey{}, func() {
		if stop() {
			t.handshakes.Add(-1)
		}
	}), nil
}

func (t *Transport) acceptSessions(listener *quicgo.Listener) {
	for {
		qc, err := listener.Accept(t.endpoint.Life)
		if err != nil {
			return
		}
		qc.Context().Value(handshakeKey{}).(func())()
		s := &session{endpoint: t.endpoint, packets: t.packets, quic: qc}
		t.tasks.Go(s.keepAlive)
		t.tasks.Go(func() { t.acceptStreams(s) })
	}
}

func (t *Transport) acceptStreams(s *session) {
	for {
		stream, err := s.quic.AcceptStream(t.endpoint.Life)
		if err != nil {
			return
		}
		t.tasks.Go(func() { s.grant(stream, &t.merges) })
	}
}

// spawn runs a task that Close waits for, unless the transport is closed already.
func (t *Transport) spawn(task func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.endpoint.Life.Err() == nil {
		t.tasks.Go(task)
	}
}

// Accept implements [transport.Transport].
func (t *Transport) Accept(ctx context.Context) (transport.Conn, error) {
	return t.endpoint.Accept(ctx)
}

// Addr implements [transport.Transport].
func (t *Transport) Addr() string { return t.socket.LocalAddr().String() }

// Close implements [transport.Transport]. It tells the peers, and frees the port.
func (t *Transport) Close() error { return t.close() }

func (t *Transport) shutDown() error {
	t.mu.Lock() // so that no dial starts a task after Wait has begun
	t.endpoint.End()
	t.mu.Unlock()
	t.tasks.Wait()
	return errors.Join(t.quic.Close(), t.socket.Close())
}
