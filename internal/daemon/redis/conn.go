package redis

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"time"

	"github.com/rafthost/raft-host/internal/operator/access"
)

const (
	// The input buffer grows while reads fill it, so that a deep pipeline shares
	// few syncs. It passes pipelineBytes only for one large command.
	minInputBytes = 16 << 10
	pipelineBytes = 1 << 20
	// shrinkAfter is how long a silent client keeps a grown buffer.
	shrinkAfter = time.Second
	// linger is how long input is discarded before closing. Closing on unread
	// input resets the connection, which can destroy the last replies.
	linger = 250 * time.Millisecond
)

// A conn is one client's connection. One goroutine owns it.
type conn struct {
	*Server
	id     int64
	socket net.Conn
	opened time.Time

	input   []byte
	parser  parser
	args    [][]byte
	batch   batch
	w       writer
	outbox  *outbox
	closing bool

	token                     string
	role                      access.Role
	name, libName, libVersion string
	readOnly                  bool
	multi                     multi
}

func (s *Server) serve(socket net.Conn) {
	s.clients.Add(1)
	defer s.clients.Add(-1)
	c := &conn{
		Server: s, id: s.lastID.Add(1), socket: socket, opened: time.Now(),
		input: make([]byte, 0, minInputBytes), outbox: newOutbox(socket, &s.budget),
	}
	defer socket.Close()
	defer context.AfterFunc(s.life, func() { time.AfterFunc(linger, func() { _ = socket.Close() }) })()
	defer context.AfterFunc(s.reading, func() { _ = socket.SetReadDeadline(time.Now()) })()
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		c.outbox.run()
	}()

	c.role = c.Policy.Tokens().Role("")
	for !c.closing && c.read() {
		c.consume()
	}
	c.flush()
	c.endMulti()
	s.budget.Add(minInputBytes - cap(c.input))
	c.outbox.close()
	<-sent
	if (c.closing || s.reading.Err() != nil) && socket.SetReadDeadline(time.Now().Add(linger)) == nil {
		_, _ = io.Copy(io.Discard, socket) // it ends by the deadline
	}
}

// read waits for more input, and reports whether the connection goes on.
func (c *conn) read() bool {
	var deadline time.Time
	shrink := false
	switch {
	case c.role == access.None:
		deadline = c.opened.Add(slowClient)
	case len(c.input) > 0:
		deadline = time.Now().Add(slowClient)
	case cap(c.input) > minInputBytes:
		deadline, shrink = time.Now().Add(shrinkAfter), true
	}
	// In this order, the deadline cannot replace the one that Close sets.
	if c.socket.SetReadDeadline(deadline) != nil || c.reading.Err() != nil {
		return false
	}
	n, err := c.socket.Read(c.input[len(c.input):cap(c.input)])
	c.input = c.input[:len(c.input)+n]
	if shrink && n == 0 && errors.Is(err, os.ErrDeadlineExceeded) {
		c.resize(minInputBytes)
		c.args, c.batch = nil, batch{}
		return true
	}
	return n > 0 || err == nil
}

// consume runs and answers every whole command of the input.
func (c *conn) consume() {
	// A connection loses its rights with its token.
	c.role = c.Policy.Tokens().Role(c.token)
	rest := c.input
	for !c.closing {
		lim := userLimits
		if c.role == access.None {
			lim = unauthenticatedLimits
		}
		args, size, err := c.parser.next(rest, lim, c.args[:0])
		if errors.Is(err, errIncomplete) {
			break
		} else if err != nil {
			c.hangUp(err)
		} else if len(args) > 0 {
			c.dispatch(args)
		}
		clear(args)
		c.args, rest = args, rest[size:]
	}
	c.runBatch() // its steps alias the input
	c.keep(rest)
	c.flush()
}

// keep makes rest the input, with room after it.
func (c *conn) keep(rest []byte) {
	size := cap(c.input)
	filled := len(c.input) == size
	if len(rest) < len(c.input) {
		c.input = append(c.input[:0], rest...)
	}
	switch stuck := len(rest) == size; {
	case c.closing:
	case c.budget.Exceeded() && stuck:
		c.hangUp(errOverBudget)
	case stuck || filled && size < pipelineBytes && c.role != access.None && !c.budget.Exceeded():
		c.resize(2 * size)
	case size > pipelineBytes && len(rest) < pipelineBytes/2:
		c.resize(pipelineBytes)
	}
}

func (c *conn) resize(size int) {
	c.budget.Add(size - cap(c.input))
	c.input = append(make([]byte, 0, size), c.input...)
}

// hangUp answers the commands so far, and ends the connection with an error.
func (c *conn) hangUp(err error) {
	c.runBatch()
	c.w.fail(err)
	c.closing = true
}

func (c *conn) flush() {
	if len(c.w.buf) == 0 {
		return
	}
	var err error
	if c.w.buf, err = c.outbox.put(c.w.buf); err != nil {
		c.closing = true
	}
}

// spill flushes if much has been written.
func (c *conn) spill() {
	if len(c.w.buf) >= chunkBytes {
		c.flush()
	}
}

func (s *Server) request() (context.Context, context.CancelFunc) {
	return context.WithTimeout(s.life, requestTimeout)
}
