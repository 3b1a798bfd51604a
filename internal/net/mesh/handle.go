package mesh

import (
	"context"
	"fmt"
	"sync"

	"github.com/rafthost/raft-host/shard"
)

// A route names a handler on the wire. Its first byte keeps the mesh's own
// handlers apart from those given to Handle.
const (
	routeUser    = "+"
	routeGossip  = "-gossip"
	routePromise = "-promise"
	routeHears   = "-hears"
)

const maxErrorBytes = 16 << 10

type handler func(ctx context.Context, from shard.HostID, request []byte) ([]byte, error)

// Handle serves calls under a name, in place of any earlier handler. It may be
// called before Start. The handler may keep request. Its context ends when the
// caller gives up, the connection breaks, or the mesh closes.
func (m *Mesh) Handle(name string, fn func(ctx context.Context, from shard.HostID, request []byte) ([]byte, error)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.handlers[routeUser+name] = fn
}

func (m *Mesh) dispatch(ctx context.Context, from shard.HostID, route string, request []byte) reply {
	m.mu.Lock()
	fn := m.handlers[route]
	m.mu.Unlock()
	if fn == nil {
		return reply{kind: kindNoHandler}
	}
	body, err := []byte(nil), ctx.Err()
	if err == nil {
		body, err = fn(ctx, from, request)
	}
	if err == nil && len(body) > MaxCallBytes {
		err = fmt.Errorf("%w: a reply of %d bytes, where the limit is %d", shard.ErrTooLarge, len(body), MaxCallBytes)
	}
	if err != nil {
		text := err.Error()
		return reply{kindError, []byte(text[:min(len(text), maxErrorBytes)])}
	}
	return reply{kindEnd, body}
}

// A callee is the listening side of a connection for calls.
type callee struct {
	*peer
	conn *chunkConn

	mu    sync.Mutex
	open  map[uint64]*openCall
	bytes int
}

type openCall struct {
	route   string
	request []byte
	ctx     context.Context
	cancel  context.CancelFunc
	traced  bool
	started bool
}

func (p *peer) serveCalls(l *link) error {
	c := &callee{peer: p, conn: newChunkConn(l), open: map[uint64]*openCall{}}
	for {
		ch, err := c.conn.read()
		if err == nil {
			err = c.take(ch)
		}
		if err != nil {
			return err
		}
	}
}

// take acts on a chunk. It never waits, so a cancellation is always read: the
// peer's budgets do the waiting, and a peer that exceeds them is cut off.
func (c *callee) take(ch chunk) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	call := c.open[ch.call]
	switch {
	case ch.kind == kindOpen && call == nil && len(c.open) < 2*maxCalls:
		call = &openCall{route: string(ch.data)}
		call.ctx, call.cancel = context.WithCancel(c.conn.ctx)
		c.open[ch.call] = call
	case ch.kind == kindTrace && call != nil && !call.started && !call.traced && len(ch.data) >= traceHeadBytes:
		call.ctx, call.traced = withTrace(call.ctx, ch.data), true
	case ch.kind == kindCancel:
		if call != nil { // else the reply crossed it
			call.cancel()
			c.start(ch.call, call)
		}
	case (ch.kind == kindMore || ch.kind == kindEnd) && call != nil && !call.started &&
		len(call.request)+len(ch.data) <= MaxCallBytes && c.bytes+len(ch.data) <= 2*maxRequestBytes:
		call.request = append(call.request, ch.data...)
		c.bytes += len(ch.data)
		if ch.kind == kindEnd {
			c.start(ch.call, call)
		}
	default:
		return fmt.Errorf("%w: a chunk of kind %d is out of place, or over a limit", errMalformed, ch.kind)
	}
	return nil
}

// start answers a call, once. If it is cancelled already, no handler runs.
func (c *callee) start(id uint64, call *openCall) {
	if call.started {
		return
	}
	call.started = true
	c.m.running.Go(func() {
		defer call.cancel()
		r := c.m.dispatch(call.ctx, c.id, call.route, call.request)
		// The peer may open another call as soon as it has the reply.
		c.mu.Lock()
		delete(c.open, id)
		c.bytes -= len(call.request)
		c.mu.Unlock()
		c.conn.writeBody(c.conn.ctx, id, r.kind, r.body)
	})
}
