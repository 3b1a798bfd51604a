// Package peerlink holds what the QUIC and TCP transports share: the TLS
// set-up, the exchange that opens a lane, the queue behind Accept, and the
// reports of failed handshakes.
package peerlink

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"time"

	"github.com/rafthost/raft-host/transport"
	"github.com/rafthost/raft-host/transport/identity"
)

const (
	// MaxHandshakes bounds the incoming handshakes under way.
	MaxHandshakes = 256
	// HandshakeTimeout bounds a handshake and the opening of a lane.
	HandshakeTimeout = 5 * time.Second

	protocol = "raft-host/1"
	backlog  = 128
)

// ErrBusy explains a connection that was turned away at MaxHandshakes.
var ErrBusy = errors.New("too many handshakes are under way")

// An Endpoint is the part of a transport that does not depend on its protocol.
type Endpoint struct {
	Identity *identity.Identity
	TLS      *tls.Config
	// Life ends when End is called.
	Life context.Context
	End  context.CancelFunc

	incoming chan transport.Conn
	reports  reporter
}

// NewEndpoint returns an endpoint that logs to log, or to slog.Default if log is nil.
func NewEndpoint(id *identity.Identity, log *slog.Logger) (*Endpoint, error) {
	if id == nil {
		return nil, errors.New("a transport needs an identity")
	}
	if log == nil {
		log = slog.Default()
	}
	e := &Endpoint{
		Identity: id,
		TLS:      id.TLSConfig(log),
		incoming: make(chan transport.Conn, backlog),
		reports:  reporter{log: log},
	}
	e.TLS.NextProtos = []string{protocol}
	e.TLS.VerifyConnection = func(state tls.ConnectionState) error {
		if err := id.Verify(state); err != nil {
			return &untrustedError{err}
		}
		return nil
	}
	e.Life, e.End = context.WithCancel(context.Background())
	return e, nil
}

// Dial runs dial under a context that also ends with the endpoint or after
// HandshakeTimeout, and explains its failure.
func (e *Endpoint) Dial(ctx context.Context, addr string, lane transport.Lane,
	dial func(context.Context) (transport.Conn, error),
) (transport.Conn, error) {
	switch {
	case e.Life.Err() != nil:
		return nil, transport.ErrClosed
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case lane > transport.Bulk:
		return nil, fmt.Errorf("dial %s: unknown %v", addr, lane)
	}
	bounded, cancel := context.WithTimeout(ctx, HandshakeTimeout)
	defer cancel()
	defer context.AfterFunc(e.Life, cancel)()
	c, err := dial(bounded)
	switch {
	case err == nil:
		return c, nil
	case e.Life.Err() != nil:
		return nil, transport.ErrClosed
	case ctx.Err() != nil:
		err = ctx.Err()
	case bounded.Err() != nil:
		err = fmt.Errorf("no answer within %v", HandshakeTimeout)
	default:
		err = e.Report(addr, err)
	}
	return nil, fmt.Errorf("dial %s: %w", addr, err)
}

// RequestLane names the lane and waits for its echo. A TLS 1.3 client finishes
// before the server has judged its certificate, so only the echo shows that
// the peer is alive and accepts us.
func RequestLane(stream io.ReadWriter, lane transport.Lane) error {
	b := []byte{byte(lane)}
	if _, err := stream.Write(b); err != nil {
		return err
	}
	if _, err := io.ReadFull(stream, b); err != nil {
		return err
	}
	if echo := transport.Lane(b[0]); echo != lane {
		return fmt.Errorf("asked for %v and got %v", lane, echo)
	}
	return nil
}

// GrantLane answers RequestLane.
func GrantLane(stream io.ReadWriter) (transport.Lane, error) {
	b := make([]byte, 1)
	if _, err := io.ReadFull(stream, b); err != nil {
		return 0, err
	}
	return EchoLane(stream, b[0])
}

// EchoLane is the rest of GrantLane, once the request has been read.
func EchoLane(stream io.Writer, request byte) (transport.Lane, error) {
	lane := transport.Lane(request)
	if lane > transport.Bulk {
		return 0, fmt.Errorf("unknown %v", lane)
	}
	_, err := stream.Write([]byte{request})
	return lane, err
}

// Deliver queues c for Accept, or closes it if the endpoint ends first.
func (e *Endpoint) Deliver(c transport.Conn) {
	select {
	case e.incoming <- c:
	case <-e.Life.Done():
		_ = c.Close()
	}
}

// Accept implements the method of transport.Transport.
func (e *Endpoint) Accept(ctx context.Context) (transport.Conn, error) {
	if e.Life.Err() != nil {
		return nil, transport.ErrClosed
	}
	select {
	case c := <-e.incoming:
		return c, nil
	case <-e.Life.Done():
		return nil, transport.ErrClosed
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
