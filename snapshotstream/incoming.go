package snapshotstream

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash"
	"io"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/runq"
)

var errReplaced = errors.New("connection replaced by a newer one")

// An incoming is the receiver's state of one transfer, across its connections.
type incoming struct {
	receiver *Receiver
	key      transferKey
	ctx      context.Context
	cancel   context.CancelCauseFunc
	stall    *time.Timer
	expiry   *time.Timer // runs while there is no link; guarded by receiver.mu
	// chunks has room for the sender's whole window, so a connection is always
	// being read, and an abort or a silence is noticed however slow the handler.
	chunks chan chunk

	mu             sync.Mutex
	link           *link
	news           runq.Signal // wakes link's writer
	spare          [][]byte
	received, read uint64 // chunks
	admitted       bool
	complete       bool // the last chunk has arrived
	senderLeft     bool
	finished       bool
	result         error
}

func newIncoming(r *Receiver, key transferKey) *incoming {
	in := &incoming{receiver: r, key: key, chunks: make(chan chunk, windowChunks)}
	in.ctx, in.cancel = context.WithCancelCause(r.ctx)
	in.stall = watchStall(r.config.StallTimeout, in.cancel)
	return in
}

// update changes state that the sender should hear about.
func (in *incoming) update(change func()) {
	in.mu.Lock()
	defer in.mu.Unlock()
	change()
	in.news.Notify()
}

func (in *incoming) run(header []byte, handler func([]byte, io.Reader) error) error {
	select {
	case in.receiver.slots <- struct{}{}:
		defer func() { <-in.receiver.slots }()
	case <-in.ctx.Done():
	}
	// Close cancels the transfers one by one, so a slot can come free before this
	// one has heard.
	if err := cmp.Or(context.Cause(in.receiver.ctx), context.Cause(in.ctx)); err != nil {
		return err
	}
	in.stall.Reset(in.receiver.config.StallTimeout)
	in.update(func() { in.admitted = true })
	r := &reader{in: in, digest: sha256.New()}
	if err := handler(header, r); err != nil {
		return err
	}
	switch n, err := r.Read(make([]byte, 1)); {
	case n > 0:
		return errors.New("the handler returned before the end of the snapshot")
	case !errors.Is(err, io.EOF):
		return err
	}
	return nil
}

// finish records the result, and frees all else.
func (in *incoming) finish(result error) {
	in.stall.Stop()
	in.cancel(ErrClosed)
	in.update(func() {
		in.finished, in.result = true, result
		in.spare, in.chunks = nil, nil
	})
}

// adopt replaces the transfer's connection, whose death we may not have
// noticed yet, and returns the number of the next chunk.
func (in *incoming) adopt(l *link) uint64 {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.link != nil {
		in.link.drop(errReplaced)
	}
	in.link, in.news = l, runq.NewSignal()
	return in.received
}

func (in *incoming) serve(l *link, first uint64) error {
	l.tasks.Go(func() {
		if l.send(encode(nil, kindStart, first)) {
			in.report(l)
		}
	})
	err := in.listen(l)
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.finished {
		return in.result
	}
	return err
}

// report sends acknowledgements, and at last the result.
func (in *incoming) report(l *link) {
	in.mu.Lock()
	news := in.news
	if in.link != l {
		news = nil // it belongs to a newer link, and l is dropped
	}
	in.mu.Unlock()
	var granted, told bool
	var acked uint64
	l.pump(news, func() []byte {
		in.mu.Lock()
		defer in.mu.Unlock()
		switch {
		case told:
		case in.admitted && (!granted || acked < in.read):
			granted, acked = true, in.read
			return encode(nil, kindAck, acked)
		case in.finished:
			told = true
			if in.result != nil {
				return encodeEnd(in.result)
			}
			return encode(nil, kindDone, 0)
		}
		return nil
	})
}

func (in *incoming) listen(l *link) error {
	for {
		m, err := l.receive()
		if err != nil {
			return err // includes a wrong checksum, which resuming repairs
		}
		if m.kind == kindEnd {
			err = fmt.Errorf("%w: %q", ErrAborted, m.payload)
			in.update(func() { in.senderLeft = true })
			in.cancel(err)
			return err
		}
		if err := in.store(l, m); err != nil {
			// The checksum held, so a second try would bring the same message.
			in.cancel(err)
		}
	}
}

func (in *incoming) store(l *link, m message) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.link != l || in.ctx.Err() != nil {
		return nil
	}
	if m.kind != kindChunk || m.number != in.received || !in.admitted || in.complete ||
		in.received-in.read == windowChunks {
		return m.unexpected()
	}
	var buf []byte
	if n := len(in.spare); n > 0 {
		buf, in.spare = in.spare[n-1], in.spare[:n-1]
	}
	c, err := decodeChunk(buf, m.payload)
	if err != nil {
		return err
	}
	in.received++
	in.complete = c.digest != nil
	in.chunks <- c
	return nil
}

// A reader is the handler's view of a transfer.
type reader struct {
	in      *incoming
	digest  hash.Hash
	current []byte
	unread  []byte // the tail of current
	err     error  // due once unread is empty
}

func (r *reader) Read(p []byte) (int, error) {
	for len(r.unread) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		r.err = r.advance()
	}
	n := copy(p, r.unread)
	r.unread = r.unread[n:]
	return n, nil
}

// advance takes the next chunk, and returns io.EOF if it is the last.
func (r *reader) advance() error {
	in := r.in
	in.mu.Lock()
	chunks := in.chunks
	in.mu.Unlock()
	var c chunk
	select {
	case c = <-chunks:
	case <-in.ctx.Done():
	}
	if !pace(in.ctx, in.receiver.limiter, len(c.data)) {
		return context.Cause(in.ctx)
	}
	r.digest.Write(c.data)
	if c.digest != nil && !bytes.Equal(c.digest, r.digest.Sum(nil)) {
		return fmt.Errorf("%w: the digest of the whole does not match", ErrCorrupt)
	}
	in.stall.Reset(in.receiver.config.StallTimeout)
	in.update(func() {
		in.read++
		if r.current != nil {
			in.spare = append(in.spare, r.current)
		}
	})
	r.current, r.unread = c.data, c.data
	if c.digest != nil {
		return io.EOF
	}
	return nil
}
