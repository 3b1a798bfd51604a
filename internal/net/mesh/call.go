package mesh

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// MaxCallBytes bounds a call's request, and its reply.
const MaxCallBytes = 64 << 20

const maxHandlerNameBytes = 255

// A HandlerError is the error that a handler returned. Only its text
// survives, on this host as on any other.
type HandlerError struct{ Text string }

// Error returns the handler's text.
func (e *HandlerError) Error() string { return e.Text }

// A reply is how a call ended: kindEnd, kindError or kindNoHandler.
type reply struct {
	kind byte
	body []byte
}

func (r reply) result(route string) ([]byte, error) {
	switch r.kind {
	case kindError:
		return nil, &HandlerError{Text: string(r.body)}
	case kindNoHandler:
		return nil, fmt.Errorf("%w: %q", ErrNoHandler, route[len(routeUser):])
	}
	return r.body, nil
}

// Call runs a host's handler, this host's too, and returns its reply. It
// waits for this host to be ready, and for room among the calls in flight. It
// does not retry, and does not keep request.
//
// The error is a [*HandlerError], [ErrNoHandler], [ErrUnreachable],
// [shard.ErrUnknownHost], [shard.ErrTooLarge], [shard.ErrClosed], the
// context's, or the one with which this host failed.
func (m *Mesh) Call(ctx context.Context, to shard.HostID, name string, request []byte) ([]byte, error) {
	switch {
	case len(request) > MaxCallBytes:
		return nil, fmt.Errorf("%w: a request of %d bytes, where the limit is %d", shard.ErrTooLarge, len(request), MaxCallBytes)
	case len(name) > maxHandlerNameBytes:
		return nil, fmt.Errorf("%w: a handler name of %d bytes, where the limit is %d", shard.ErrTooLarge, len(name), maxHandlerNameBytes)
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case to == m.id:
		return m.callSelf(ctx, m.budgetFor(name, m.localCalls), routeUser+name, request)
	}
	p, err := m.await(ctx, to)
	if err != nil {
		return nil, err
	}
	return p.call(ctx, m.budgetFor(name, p.callBudgets), routeUser+name, request)
}

func (m *Mesh) callSelf(ctx context.Context, b *budget, route string, request []byte) ([]byte, error) {
	if err := m.Ready(ctx); err != nil {
		return nil, err
	}
	call, cancel := within(ctx, m.active)
	defer cancel()
	if b.acquire(call, route, len(request)) {
		request, replied := bytes.Clone(request), make(chan reply, 1)
		m.running.Go(func() {
			defer b.release(route, len(request))
			r := m.dispatch(call, m.id, route, request)
			replied <- reply{r.kind, bytes.Clone(r.body)}
		})
		select {
		case r := <-replied:
			if r.kind == kindEnd || call.Err() == nil {
				return r.result(route)
			}
		case <-call.Done():
		}
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return nil, m.stopped()
}

func (p *peer) call(ctx context.Context, b *budget, route string, request []byte) ([]byte, error) {
	call, cancel := within(ctx, p.life)
	defer cancel()
	if !b.acquire(call, route, len(request)) {
		return nil, p.unreachable(ctx, errors.New("it was removed"))
	}
	c, err := p.connectCaller(call)
	if err != nil {
		b.release(route, len(request))
		return nil, p.unreachable(ctx, err)
	}
	// A write cannot be cancelled without breaking the other calls, so it
	// happens on a goroutine that may outlive this one, with its own copy.
	request = bytes.Clone(request)
	pending := &pendingCall{done: make(chan struct{})}
	p.m.running.Go(func() {
		defer b.release(route, len(request))
		c.exchange(call, pending, route, p.m.traceOf(ctx), request)
	})
	select {
	case <-pending.done:
	case <-call.Done():
	case <-c.conn.ctx.Done():
	}
	select {
	case <-pending.done:
		if pending.kind == kindEnd || call.Err() == nil {
			return pending.result(route)
		}
	default:
	}
	return nil, p.lost(ctx)
}

// lost words the end of a call that was sent, and not answered.
func (p *peer) lost(ctx context.Context) error {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return fmt.Errorf("%w (%w)", p.unreachable(ctx, errors.New("the connection broke")), shard.ErrOutcomeUnknown)
}

// A caller is the dialling side of a connection for calls.
type caller struct {
	dialled chan struct{} // closed once conn or err is set
	conn    *chunkConn
	err     error

	mu      sync.Mutex
	last    uint64
	pending map[uint64]*pendingCall
}

// A pendingCall's reply belongs to the reading goroutine until done is closed.
type pendingCall struct {
	reply
	done chan struct{}
}

// connectCaller returns the connection for calls. Calls that find none share
// one dial, and its failure.
func (p *peer) connectCaller(ctx context.Context) (*caller, error) {
	p.mu.Lock()
	c := p.caller
	if c == nil || c.dead() {
		c = &caller{dialled: make(chan struct{}), pending: map[uint64]*pendingCall{}}
		p.caller = c
		p.m.running.Go(func() { c.run(p) })
	}
	p.mu.Unlock()
	select {
	case <-c.dialled:
		return c, c.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (c *caller) dead() bool {
	select {
	case <-c.dialled:
		return c.err != nil || c.conn.ctx.Err() != nil
	default:
		return false
	}
}

func (c *caller) run(p *peer) {
	l, err := p.connect(p.life, transport.Bulk, meshpb.Purpose_PURPOSE_CALLS)
	if err != nil {
		c.err = err
		close(c.dialled)
		return
	}
	defer l.end()
	c.conn = newChunkConn(l)
	close(c.dialled)
	for err == nil {
		var ch chunk
		if ch, err = c.conn.read(); err == nil {
			err = c.take(ch)
		}
	}
	if errors.Is(err, errMalformed) {
		p.m.log.warn(p.name, "closed a peer's connection", "peer", p.name, "lane", l.Lane(), "err", err)
	}
}

// take adds a chunk to its reply.
func (c *caller) take(ch chunk) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	pending := c.pending[ch.call]
	if pending == nil || len(pending.body)+len(ch.data) > MaxCallBytes {
		return fmt.Errorf("%w: a reply that is too large, or to no call", errMalformed)
	}
	pending.body = append(pending.body, ch.data...)
	switch ch.kind {
	case kindMore:
	case kindEnd, kindError, kindNoHandler:
		pending.kind = ch.kind
		delete(c.pending, ch.call)
		close(pending.done)
	default:
		return fmt.Errorf("%w: a reply of kind %d", errMalformed, ch.kind)
	}
	return nil
}

// exchange sends a request, and returns once the peer is done with it.
func (c *caller) exchange(ctx context.Context, pending *pendingCall, route string, trace, request []byte) {
	c.mu.Lock()
	c.last++
	id := c.last
	c.pending[id] = pending
	c.mu.Unlock()
	head := []chunk{{id, kindOpen, []byte(route)}}
	if trace != nil {
		head = append(head, chunk{id, kindTrace, trace})
	}
	c.conn.writeBody(ctx, id, kindEnd, request, head...)
	select {
	case <-ctx.Done():
	case <-pending.done:
	case <-c.conn.ctx.Done():
	}
	select {
	case <-pending.done:
		return
	default:
	}
	c.conn.write(chunk{call: id, kind: kindCancel})
	select {
	case <-pending.done:
	case <-c.conn.ctx.Done():
	}
}
