package quic

import (
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	quicgo "github.com/quic-go/quic-go"

	"github.com/rafthost/raft-host/internal/net/peerlink"
	"github.com/rafthost/raft-host/transport"
)

// A session is one QUIC connection.
type session struct {
	endpoint *peerlink.Endpoint
	packets  *packetCounters
	quic     *quicgo.Conn
	open     atomic.Int32 // streams that this side has not closed
	width    widthControl // of the bulk streams that this side opens
}

// keepAlive holds the session open while this side uses it, and returns once
// it has ended. Closing a QUIC connection discards what the peer has not read,
// so an unused session is left to time out, which happens only when neither
// side has an open stream.
func (s *session) keepAlive() {
	closed := make(chan struct{})
	stop := context.AfterFunc(s.endpoint.Life, func() {
		defer close(closed)
		_ = s.quic.CloseWithError(0, "transport closed")
	})
	ticker := time.NewTicker(idleTimeout / 5)
	defer ticker.Stop()
	var counted quicgo.ConnectionStats
	defer s.packets.add(s.quic, &counted)
	for received := uint64(0); ; {
		select {
		case <-ticker.C:
			s.packets.add(s.quic, &counted)
			// A packet that arrived was an acknowledgement or has drawn one, so
			// both sides have heard from each other.
			before := received
			received = s.quic.ConnectionStats().PacketsReceived
			if received == before && s.open.Load() > 0 {
				_ = s.quic.SendDatagram([]byte{0}) // fails only when the session has ended
			}
		case <-s.quic.Context().Done():
			if !stop() {
				<-closed // the peer must be told before the socket closes
			}
			return
		}
	}
}

// verify repeats the handshake's check, so that credentials which have since
// been withdrawn open no further stream.
func (s *session) verify() error {
	return s.endpoint.Identity.Verify(s.quic.ConnectionState().TLS)
}

// A greeting says what a new stream is for, and waits for the peer to accept it.
type greeting func(*conn) error

func requestLane(lane transport.Lane) greeting {
	return func(c *conn) error {
		defer c.setLane(lane)
		return peerlink.RequestLane(c, lane)
	}
}

func (s *session) request(ctx context.Context, greet greeting) (*conn, error) {
	stream, err := s.quic.OpenStream()
	if err != nil {
		return nil, err
	}
	c := s.newConn(stream)
	stop := context.AfterFunc(ctx, func() { _ = c.Close() })
	err = greet(c)
	if !stop() {
		return nil, ctx.Err()
	}
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	return c, nil
}

// requestAgain is request on a session that may have died unnoticed.
func (s *session) requestAgain(ctx context.Context, greet greeting) (*conn, error) {
	if err := s.verify(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, reuseSilence+3*s.quic.ConnectionStats().MinRTT)
	defer cancel()
	return s.request(ctx, greet)
}

// grant answers a new stream's greeting. If it is a stripe, grant returns at its end.
func (s *session) grant(stream *quicgo.Stream, merges *mergeTable) {
	c := s.newConn(stream)
	_ = stream.SetDeadline(time.Now().Add(peerlink.HandshakeTimeout))
	role := make([]byte, 1)
	if _, err := io.ReadFull(c, role); err != nil || s.verify() != nil {
		_ = c.Close() // the peer tries a new handshake, which explains any refusal
		return
	}
	var granted transport.Conn = c
	switch {
	case !s.hasStripes():
	case role[0] == roleFirstStripe, role[0] == roleStripe:
		merges.serveStripe(c, role[0])
		return
	case transport.Lane(role[0]) == transport.Bulk:
		if merged, err := merges.add(c); err == nil { // or else its stripes are refused
			granted = merged
		}
	}
	lane, err := peerlink.EchoLane(c, role[0])
	if err != nil {
		_ = granted.Close()
		return
	}
	_ = stream.SetDeadline(time.Time{})
	c.setLane(lane)
	s.endpoint.Deliver(granted)
}

type conn struct {
	session *session
	stream  *quicgo.Stream
	lane    transport.Lane
	closed  atomic.Bool
	writing sync.Mutex // a stream must not be closed during a write
}

func (s *session) newConn(stream *quicgo.Stream) *conn {
	s.open.Add(1)
	stream.SetPriority(0, true)
	return &conn{session: s, stream: stream}
}

func (c *conn) setLane(lane transport.Lane) {
	c.lane = lane
	c.stream.SetPriority(int8(lane), true) // lanes are numbered by urgency
}

func (c *conn) Read(b []byte) (int, error) {
	n, err := c.stream.Read(b)
	return n, c.explain(err)
}

func (c *conn) Write(b []byte) (int, error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	n, err := c.stream.Write(b)
	return n, c.explain(err)
}

func (c *conn) explain(err error) error {
	if err != nil && c.closed.Load() {
		return net.ErrClosed
	}
	return err
}

// Close interrupts a write by a deadline, since cancelling the stream would
// also drop the bytes of earlier writes.
func (c *conn) Close() error {
	if c.closed.Swap(true) {
		return nil
	}
	c.session.open.Add(-1)
	c.stream.CancelRead(0)
	_ = c.stream.SetWriteDeadline(time.Unix(1, 0))
	c.writing.Lock()
	defer c.writing.Unlock()
	_ = c.stream.Close() // fails only if the peer has closed first
	return nil
}

func (c *conn) Lane() transport.Lane { return c.lane }
func (c *conn) RemoteAddr() string   { return c.session.quic.RemoteAddr().String() }

func (c *conn) VerifyPeer(name string) error {
	return c.session.endpoint.Identity.VerifyName(c.session.quic.ConnectionState().TLS, name)
}
