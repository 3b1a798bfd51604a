package quic

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	quicgo "github.com/quic-go/quic-go"

	"github.com/rafthost/raft-host/internal/net/peerlink"
	"github.com/rafthost/raft-host/transport"
)

// What the dialler writes on the bulk lane can be cut into numbered pieces and spread
// over stripes, which are streams of separate QUIC connections. docs/wire.md has
// the format.
const (
	// stripesProtocol is the ALPN name of hosts that know of stripes.
	stripesProtocol = "raft-host/2"

	// These take the place of a lane's number. The first stripe also carries the credits.
	roleFirstStripe = 3
	roleStripe      = 4

	pieceHeaderBytes = 6
	// pieceBytes is small, since a piece on a slow stripe holds up those behind it.
	pieceBytes = 4 << 10
	// windowPieces bounds the pieces that are sent and not yet read.
	windowPieces = 2048
	creditPieces = 64

	// wholeBytes is the most that is written at once before there are stripes.
	wholeBytes = 128 << 10
	// stripeIdle is how long an unused stripe is kept, and stripeRetry how soon
	// one that could not be opened is tried again.
	stripeIdle, stripeRetry = 5 * time.Second, time.Second
)

// A stripeToken names a bulk stream. Only its two ends can derive it, so no other
// host can add bytes to the stream.
type stripeToken [16]byte

func (c *conn) token() (stripeToken, error) {
	state := c.session.quic.ConnectionState().TLS
	b, err := state.ExportKeyingMaterial("raft-host stripes", binary.BigEndian.AppendUint64(nil, uint64(c.stream.StreamID())), len(stripeToken{}))
	if err != nil {
		return stripeToken{}, err
	}
	return stripeToken(b), nil
}

func (s *session) hasStripes() bool {
	return s.quic.ConnectionState().TLS.NegotiatedProtocol == stripesProtocol
}

// A splitConn is the dialler's end of a bulk stream. It writes to that stream until
// its peer's [widthControl] asks for stripes, and to stripes from then on.
type splitConn struct {
	*conn
	owner *Transport
	peer  netip.AddrPort

	// life ends at Close, or when a stripe breaks.
	life context.Context
	end  context.CancelCauseFunc

	// pieces has no buffer, so each piece goes to a stripe that can send it now.
	pieces   chan []byte
	wanted   atomic.Int32 // stripes
	running  [maxStripes]atomic.Bool
	credit   atomic.Uint32 // pieces that the peer has read
	credited chan struct{}

	// The rest belongs to Write.
	striped bool
	whole   int // bytes written before there were stripes
	next    uint32
	stats   quicgo.ConnectionStats
}

func (t *Transport) newSplitConn(c *conn, peer netip.AddrPort) *splitConn {
	s := &splitConn{
		conn: c, owner: t, peer: peer, stats: c.session.quic.ConnectionStats(),
		pieces: make(chan []byte), credited: make(chan struct{}, 1),
	}
	s.life, s.end = context.WithCancelCause(c.session.quic.Context())
	return s
}

func (c *splitConn) Write(b []byte) (written int, err error) {
	for written < len(b) && err == nil {
		write := c.writeWhole
		if c.striped {
			write = c.writePiece
		}
		var n int
		n, err = write(b[written:])
		written += n
	}
	return written, err
}

func (c *splitConn) writeWhole(b []byte) (int, error) {
	began := time.Now()
	n, err := c.conn.Write(b[:min(len(b), wholeBytes)])
	c.whole += n
	c.session.width.sample(c.session.quic, &c.stats)
	if c.session.width.wrote(n, began) > 1 && c.whole >= transferBytes && err == nil {
		c.whole = 0 // a failure to open the first stripe only puts it off
		c.striped = c.startStripes()
	}
	return n, err
}

// startStripes opens the first stripe, and then ends the stream itself, which tells
// the peer where the pieces begin.
func (c *splitConn) startStripes() bool {
	ctx, cancel := context.WithTimeout(c.life, peerlink.HandshakeTimeout)
	defer cancel()
	first, err := c.session.request(ctx, c.greet(roleFirstStripe))
	if err != nil {
		return false
	}
	c.owner.spawn(func() { c.readCredits(first) })
	c.owner.spawn(func() { c.carry(0, first) })
	c.writing.Lock()
	defer c.writing.Unlock()
	_ = c.stream.Close() // fails only if the peer has closed first
	return true
}

func (c *splitConn) greet(role byte) greeting {
	return func(stripe *conn) error {
		token, err := c.token()
		if err == nil {
			_, err = stripe.Write(append([]byte{role}, token[:]...))
		}
		if err == nil {
			_, err = io.ReadFull(stripe, make([]byte, 1))
		}
		stripe.setLane(transport.Bulk)
		return err
	}
}

func (c *splitConn) writePiece(b []byte) (int, error) {
	for c.next-c.credit.Load() >= windowPieces && c.life.Err() == nil {
		select {
		case <-c.credited:
		case <-c.life.Done():
		}
	}
	if c.life.Err() != nil {
		return 0, context.Cause(c.life)
	}
	b = b[:min(len(b), pieceBytes)]
	piece := binary.BigEndian.AppendUint32(make([]byte, 0, pieceHeaderBytes+len(b)), c.next)
	piece = append(binary.BigEndian.AppendUint16(piece, uint16(len(b))), b...)
	began := time.Now()
	select {
	case c.pieces <- piece:
	case <-c.life.Done():
		return 0, context.Cause(c.life)
	}
	c.next++
	wanted := c.session.width.wrote(len(b), began)
	c.wanted.Store(int32(wanted))
	// A trickle of small writes must not bring back stripes that have gone idle.
	for i := 1; i < wanted && len(b) == pieceBytes; i++ {
		if !c.running[i].Load() {
			c.running[i].Store(true)
			c.owner.spawn(func() { c.runStripe(i) })
		}
	}
	return len(b), nil
}

func (c *splitConn) runStripe(i int) {
	defer c.running[i].Store(false)
	ctx, cancel := context.WithTimeout(c.life, peerlink.HandshakeTimeout)
	defer cancel()
	if stripe, err := c.owner.dialRoute(ctx, route{peer: c.peer, bulk: true, stripe: i}, c.greet(roleStripe)); err == nil {
		c.carry(i, stripe)
		return
	}
	select {
	case <-time.After(stripeRetry):
	case <-c.life.Done():
	}
}

// carry sends pieces on one stripe. It finishes a piece even after Close, because the
// Write of that piece has returned. The first stripe stays to the end.
func (c *splitConn) carry(i int, stripe *conn) {
	defer stripe.Close()
	stats := stripe.session.quic.ConnectionStats()
	idle := time.NewTimer(stripeIdle)
	defer idle.Stop()
	for i == 0 || i < int(c.wanted.Load()) {
		select {
		case piece := <-c.pieces:
			if _, err := stripe.Write(piece); err != nil {
				c.end(err)
				return
			}
			c.session.width.sample(stripe.session.quic, &stats)
			if len(piece) == pieceHeaderBytes+pieceBytes {
				idle.Reset(stripeIdle)
			}
		case <-idle.C:
			if i > 0 {
				return
			}
		case <-c.life.Done():
			return
		}
	}
}

func (c *splitConn) readCredits(first *conn) {
	for b := make([]byte, 4); ; {
		if _, err := io.ReadFull(first, b); err != nil {
			c.end(fmt.Errorf("the peer has stopped reading: %s", err.Error())) // a Write must not return io.EOF
			return
		}
		c.credit.Store(binary.BigEndian.Uint32(b))
		notify(c.credited)
	}
}

func (c *splitConn) Close() error {
	c.end(net.ErrClosed)
	return c.conn.Close()
}

// notify wakes the reader of a channel with room for one.
func notify(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
