package redis

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"time"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/internal/daemon/admission"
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
	from   string
	opened time.Time
	client *admission.Client

	input []byte
	// readAhead follows the input. It was read to see whether the client had left.
	readAhead []byte
	skipped   skipper
	parser    parser
	args      [][]byte
	batch     batch
	w         writer
	outbox    *outbox
	closing   bool

	token                     string
	caller                    admin.Caller
	name, libName, libVersion string
	readOnly                  bool
	multi                     multi
	subscriber                *subscriber // nil until the connection subscribes
}

func (s *Server) serve(socket net.Conn) {
	s.clients.Add(1)
	defer s.clients.Add(-1)
	c := &conn{
		Server: s, id: s.lastID.Add(1), socket: socket, from: socket.RemoteAddr().String(), opened: time.Now(), client: s.Admission.NewClient(),
		input: make([]byte, 0, minInputBytes), outbox: newOutbox(socket, &s.Admission.Memory),
	}
	defer socket.Close()
	defer context.AfterFunc(s.life, func() { time.AfterFunc(linger, func() { _ = socket.Close() }) })()
	defer context.AfterFunc(s.reading, func() { _ = socket.SetReadDeadline(time.Now()) })()
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		c.outbox.run()
	}()

	c.caller = c.Policy.Caller("", c.from)
	for !c.closing && c.read() {
		c.holdMessages(true)
		c.consume()
		c.holdMessages(false)
	}
	c.unsubscribeAll()
	c.flush()
	c.endMulti()
	c.client.Give(cap(c.input) - minInputBytes)
	c.dropBatch()
	c.outbox.close()
	<-sent
	if (c.closing || s.reading.Err() != nil) && socket.SetReadDeadline(time.Now().Add(linger)) == nil {
		_, _ = io.Copy(io.Discard, socket) // it ends by the deadline
	}
}

// read waits for more input, and reports whether the connection goes on.
func (c *conn) read() bool {
	if len(c.readAhead) > 0 {
		c.input, c.readAhead = append(c.input, c.readAhead...), nil
		return true
	}
	var deadline time.Time
	shrink := false
	switch {
	case !c.caller.Known():
		deadline = c.opened.Add(slowClient)
	case len(c.input) > 0 || c.skipped != skipper{}:
		deadline = time.Now().Add(slowClient)
	case cap(c.input) > minInputBytes || c.batch.room > 0:
		deadline, shrink = time.Now().Add(shrinkAfter), true
	}
	// In this order, the deadline cannot replace the one that Close sets.
	if c.socket.SetReadDeadline(deadline) != nil || c.reading.Err() != nil {
		return false
	}
	n, err := c.socket.Read(c.input[len(c.input):cap(c.input)])
	c.input = c.input[:len(c.input)+n]
	if shrink && n == 0 && errors.Is(err, os.ErrDeadlineExceeded) {
		c.shrinkInput(minInputBytes)
		c.dropBatch()
		return true
	}
	return n > 0 || err == nil
}

// consume runs and answers every whole command of the input.
func (c *conn) consume() {
	// A connection loses its rights with its token.
	c.caller = c.Policy.Caller(c.token, c.from)
	rest, err := c.skipped.skip(c.input)
	if err != nil && !errors.Is(err, errIncomplete) {
		c.hangUp(err)
	}
	charged := 0
	for err == nil && !c.closing {
		lim := userLimits
		if !c.caller.Known() {
			lim = unauthenticatedLimits
		}
		args, size, err := c.parser.next(rest, lim, c.args[:0])
		if errors.Is(err, errIncomplete) {
			break
		} else if err != nil {
			c.hangUp(err)
		} else if len(args) > 0 {
			charged += c.dispatchCharged(args)
		}
		clear(args)
		c.args, rest = args, rest[size:]
	}
	c.runBatch() // its steps alias the input
	c.client.Give(charged)
	if c.batch.room > 0 && c.Admission.Crowded() || cap(c.args) > maxSteps {
		c.dropBatch()
	}
	c.flush() // the client need not wait while the input does, for memory
	c.keep(rest)
	c.flush()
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
