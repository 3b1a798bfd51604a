package quic

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"
)

// A mergeTable finds the accepted bulk streams to which stripes can be added.
type mergeTable struct {
	mu    sync.Mutex
	conns map[stripeToken]*mergeConn
}

// A mergeConn is the listener's end of a bulk stream. It reads that stream to its
// end, and then the pieces of its stripes in order, if it has any.
type mergeConn struct {
	*conn
	// life ends at Close, or with the stream's session.
	life    context.Context
	end     context.CancelCauseFunc
	arrived chan struct{}

	mu      sync.Mutex
	pieces  map[uint32][]byte
	next    uint32
	stripes int   // that have not ended
	first   *conn // nil until there are stripes
	broken  error

	// The rest belongs to Read.
	striped bool
	unread  []byte
}

// add must come before the lane is granted, since a stripe may follow at once.
func (t *mergeTable) add(c *conn) (*mergeConn, error) {
	token, err := c.token()
	if err != nil {
		return nil, err
	}
	m := &mergeConn{conn: c, arrived: make(chan struct{}, 1), pieces: map[uint32][]byte{}}
	m.life, m.end = context.WithCancelCause(c.session.quic.Context())
	t.mu.Lock()
	defer t.mu.Unlock()
	t.conns[token] = m
	context.AfterFunc(m.life, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.conns, token)
	})
	return m, nil
}

// serveStripe adds a stripe to the stream that it names, and reads it to its end.
func (t *mergeTable) serveStripe(stripe *conn, role byte) {
	defer stripe.Close()
	var token stripeToken
	if _, err := io.ReadFull(stripe, token[:]); err != nil {
		return
	}
	t.mu.Lock()
	c := t.conns[token]
	t.mu.Unlock()
	if c == nil {
		return
	}
	_ = stripe.stream.SetDeadline(time.Time{})
	defer context.AfterFunc(c.life, func() { _ = stripe.Close() })()
	c.update(func() {
		if c.stripes++; role == roleFirstStripe {
			c.first = stripe
		}
	})
	// The dialler sends no piece before this answer, so none is lost if it fails.
	_, err := stripe.Write([]byte{role})
	if err != nil {
		c.update(func() { c.stripes-- })
		return
	}
	err = c.takePieces(bufio.NewReaderSize(stripe, pieceHeaderBytes+pieceBytes))
	c.update(func() { c.stripes, c.broken = c.stripes-1, cmp.Or(c.broken, err) })
}

func (c *mergeConn) update(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	notify(c.arrived)
}

// takePieces returns nil if the stripe ends between two pieces.
func (c *mergeConn) takePieces(stripe io.Reader) (err error) {
	for header := make([]byte, pieceHeaderBytes); err == nil; {
		if _, err := io.ReadFull(stripe, header); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		number, size := binary.BigEndian.Uint32(header), binary.BigEndian.Uint16(header[4:])
		if size == 0 || size > pieceBytes {
			return fmt.Errorf("a piece of %d bytes", size)
		}
		piece := make([]byte, size)
		if _, err := io.ReadFull(stripe, piece); errors.Is(err, io.EOF) {
			return io.ErrUnexpectedEOF
		} else if err != nil {
			return err
		}
		c.update(func() {
			if number-c.next >= windowPieces || c.pieces[number] != nil {
				err = fmt.Errorf("piece %d is repeated or outside the window", number)
			} else {
				c.pieces[number] = piece
			}
		})
	}
	return err
}

func (c *mergeConn) Read(b []byte) (int, error) {
	if !c.striped {
		n, err := c.conn.Read(b)
		if c.striped = errors.Is(err, io.EOF); !c.striped {
			return n, err
		} else if n > 0 {
			return n, nil
		}
	}
	for len(c.unread) == 0 && !c.closed.Load() {
		ended := c.life.Err() != nil
		var err error
		if c.unread, err = c.nextPiece(); err != nil {
			return 0, c.explain(err)
		}
		if c.unread != nil {
			break
		}
		if ended {
			return 0, context.Cause(c.life)
		}
		select {
		case <-c.arrived:
		case <-c.life.Done():
		}
	}
	if c.closed.Load() {
		return 0, net.ErrClosed
	}
	n := copy(b, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

// nextPiece returns nil and no error if the piece may yet arrive.
func (c *mergeConn) nextPiece() ([]byte, error) {
	c.mu.Lock()
	piece, first := c.pieces[c.next], c.first
	if piece == nil {
		defer c.mu.Unlock()
		switch {
		case c.broken != nil:
			return nil, fmt.Errorf("a stripe broke: %w", c.broken)
		case c.stripes > 0:
			return nil, nil
		case len(c.pieces) > 0:
			return nil, io.ErrUnexpectedEOF
		}
		return nil, io.EOF
	}
	delete(c.pieces, c.next)
	c.next++
	read := c.next
	c.mu.Unlock()
	if read%creditPieces == 0 && first != nil {
		_, _ = first.Write(binary.BigEndian.AppendUint32(nil, read)) // fails only if no more is to come
	}
	return piece, nil
}

func (c *mergeConn) Close() error {
	c.end(net.ErrClosed)
	return c.conn.Close()
}
