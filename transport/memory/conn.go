package memory

import (
	"bytes"
	"io"
	"net"
	"sync"

	"github.com/rafthost/raft-host/transport"
)

// pipeBytes bounds what one direction of a connection buffers.
const pipeBytes = 1 << 20

// A pipe is one direction of a connection.
type pipe struct {
	mu           sync.Mutex
	changed      sync.Cond
	buf          bytes.Buffer
	held         bool // this direction is cut
	readerClosed bool
	writerClosed bool
	// closeHeld hides readerClosed from the writer while the opposite
	// direction, in which that news travels, is cut.
	closeHeld bool
}

func newPipe() *pipe {
	p := &pipe{}
	p.changed.L = &p.mu
	return p
}

func (p *pipe) update(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	p.changed.Broadcast()
}

type conn struct {
	owner   *Transport
	remote  string
	lane    transport.Lane
	in, out *pipe
}

func (c *conn) Read(b []byte) (int, error) {
	p := c.in
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		switch {
		case p.readerClosed:
			return 0, net.ErrClosed
		case len(b) == 0:
			return 0, nil
		case p.held:
		case p.buf.Len() > 0:
			p.changed.Broadcast()
			return p.buf.Read(b)
		case p.writerClosed:
			return 0, io.EOF
		}
		p.changed.Wait()
	}
}

func (c *conn) Write(b []byte) (int, error) {
	p := c.out
	p.mu.Lock()
	defer p.mu.Unlock()
	written := 0
	for {
		switch {
		case p.writerClosed:
			return written, net.ErrClosed
		case p.readerClosed && !p.closeHeld:
			return written, io.ErrClosedPipe
		}
		if n := min(len(b)-written, pipeBytes-p.buf.Len()); n > 0 {
			p.buf.Write(b[written : written+n])
			written += n
			p.changed.Broadcast()
		}
		if written == len(b) {
			return written, nil
		}
		p.changed.Wait()
	}
}

// hold starts or stops holding back whatever travels towards c.
func (c *conn) hold(held bool) {
	c.in.update(func() { c.in.held = held })
	c.out.update(func() { c.out.closeHeld = held })
}

func (c *conn) Close() error {
	c.owner.network.mu.Lock()
	defer c.owner.network.mu.Unlock()
	c.closeLocked()
	return nil
}

func (c *conn) closeLocked() {
	delete(c.owner.conns, c)
	c.in.update(func() { c.in.readerClosed = true })
	c.out.update(func() { c.out.writerClosed = true })
}

func (c *conn) Lane() transport.Lane    { return c.lane }
func (c *conn) RemoteAddr() string      { return c.remote }
func (c *conn) VerifyPeer(string) error { return nil }
