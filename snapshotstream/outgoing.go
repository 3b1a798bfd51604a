package snapshotstream

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/runq"
)

const redialPause = 100 * time.Millisecond

// An outgoing is the sender's state of one transfer, across its connections.
type outgoing struct {
	sender *Sender
	dial   func(context.Context) (io.ReadWriteCloser, error)
	id     [idBytes]byte
	ctx    context.Context
	cancel context.CancelCauseFunc
	stall  *time.Timer

	admit    func() // closes admitted, once
	admitted chan struct{}
	done     chan struct{}
	result   error // set before done is closed
	room     runq.Signal
	work     runq.Signal

	mu sync.Mutex
	// window holds encoded chunk n at n%windowChunks, from min(acked, sent) up
	// to queued. Those below sent are not in use by a connection.
	window              [windowChunks][]byte
	acked, sent, queued uint64
	complete            bool // the last chunk is queued
	progress            Progress
}

func startOutgoing(ctx context.Context, s *Sender, dial func(context.Context) (io.ReadWriteCloser, error), header []byte) *outgoing {
	o := &outgoing{
		sender: s, dial: dial,
		admitted: make(chan struct{}), done: make(chan struct{}),
		room: runq.NewSignal(), work: runq.NewSignal(),
	}
	rand.Read(o.id[:])
	o.admit = sync.OnceFunc(func() {
		o.stall.Reset(s.config.StallTimeout)
		close(o.admitted)
	})
	o.ctx, o.cancel = context.WithCancelCause(ctx)
	o.stall = watchStall(s.config.StallTimeout, o.cancel)
	opening := encode(nil, kindOpen, version, o.id[:], header)
	go func() {
		o.result = o.run(opening)
		o.cancel(ErrClosed)
		o.stall.Stop()
		<-s.slots
		close(o.done)
	}()
	return o
}

func watchStall(limit time.Duration, cancel context.CancelCauseFunc) *time.Timer {
	return time.AfterFunc(limit, func() { cancel(fmt.Errorf("%w: no progress for %v", ErrTimeout, limit)) })
}

func (o *outgoing) wait() error {
	<-o.done
	return o.result
}

// queue paces chunks as they enter the window. What a resumption repeats is
// not paced again, but is at most one window.
func (o *outgoing) queue(c chunk, scratch []byte) error {
	if !pace(o.ctx, o.sender.limiter, len(c.data)) {
		return o.wait()
	}
	o.mu.Lock()
	for o.queued-min(o.acked, o.sent) == windowChunks {
		o.mu.Unlock()
		select {
		case <-o.room:
		case <-o.done:
			return o.result
		}
		o.mu.Lock()
	}
	number := o.queued
	o.mu.Unlock()

	slot := &o.window[number%windowChunks]
	*slot = c.encode(*slot, scratch, number)

	o.mu.Lock()
	o.queued++
	o.complete = c.digest != nil
	o.progress.WrittenBytes += int64(len(c.data))
	o.mu.Unlock()
	o.work.Notify()
	return nil
}

// run connects again and again until the transfer has a result.
func (o *outgoing) run(opening []byte) error {
	// The opening is never repeated, so the handler cannot run twice.
	stage, err := o.connect(opening, time.Now().Add(o.sender.config.ResumeTimeout))
	if stage == unanswered && o.ctx.Err() == nil {
		return fmt.Errorf("open snapshot stream: %w", err)
	}
	var deadline time.Time
	for stage != finished {
		if stage == started {
			deadline = time.Now().Add(o.sender.config.ResumeTimeout)
		}
		if !backoff.Sleep(o.ctx, min(redialPause, o.sender.config.ResumeTimeout/2)) {
			return context.Cause(o.ctx)
		}
		if !time.Now().Before(deadline) {
			return fmt.Errorf("%w: could not resume within %v: %w", ErrTimeout, o.sender.config.ResumeTimeout, err)
		}
		stage, err = o.connect(encode(nil, kindResume, version, o.id[:]), deadline)
	}
	return err
}

// A stage is how far one connection got.
type stage int

const (
	unanswered stage = iota
	started
	finished // the error beside it is the transfer's result
)

func (o *outgoing) connect(greeting []byte, deadline time.Time) (stage, error) {
	ctx, cancel := context.WithDeadline(o.ctx, deadline)
	defer cancel()
	conn, err := o.dial(ctx)
	if err != nil {
		return unanswered, err
	}
	l := newLink(conn)
	defer l.close()
	begin := make(chan struct{})
	farewell, leave := context.WithCancelCause(o.ctx)
	defer leave(nil)
	defer context.AfterFunc(farewell, o.work.Notify)()
	l.dropSoonAfter(farewell)
	l.tasks.Go(func() {
		if l.send(greeting) {
			o.transmit(farewell, l, begin)
		}
	})
	reached, err := o.listen(l, begin, kind(greeting[0]) == kindResume)
	if reached == finished {
		// The farewell lets the receiver forget the result, and it then hangs up.
		leave(ErrClosed)
		for l.ctx.Err() == nil {
			_, _ = l.receive()
		}
	}
	return reached, err
}

// transmit sends chunks once begin is closed, and a last word once farewell ends.
func (o *outgoing) transmit(farewell context.Context, l *link, begin <-chan struct{}) {
	select {
	case <-begin:
	case <-farewell.Done():
	case <-l.ctx.Done():
	}
	var writing []byte
	left := false
	l.pump(o.work, func() []byte {
		o.mu.Lock()
		defer o.mu.Unlock()
		if writing != nil {
			o.sent++
			o.progress.SentBytes += int64(len(writing))
			writing = nil
			o.room.Notify()
		}
		switch {
		case left:
		case farewell.Err() != nil:
			left = true
			return encodeEnd(context.Cause(farewell))
		case o.sent < o.queued:
			writing = o.window[o.sent%windowChunks]
		}
		return writing
	})
}

// listen follows the receiver's messages until the connection or the transfer ends.
func (o *outgoing) listen(l *link, begin chan<- struct{}, resuming bool) (stage, error) {
	for reached := unanswered; ; {
		m, err := l.receive()
		switch {
		case err != nil:
			return reached, err
		case m.kind == kindEnd && o.ctx.Err() != nil:
			return finished, context.Cause(o.ctx)
		case m.kind == kindEnd:
			return finished, fmt.Errorf("%w: %q", ErrRejected, m.payload)
		case (m.kind == kindStart) != (reached == unanswered) || !o.apply(m, resuming):
			return finished, m.unexpected()
		case m.kind == kindStart:
			reached = started
			close(begin)
		case m.kind == kindDone:
			return finished, nil
		}
	}
}

// apply takes in a message of the receiver, and reports whether it made sense.
func (o *outgoing) apply(m message, resuming bool) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	defer o.room.Notify()
	inWindow := o.acked <= m.number && m.number <= o.queued
	switch {
	case m.kind == kindStart && inWindow:
		o.sent = m.number
		if resuming {
			o.progress.Resumes++
		}
	case m.kind == kindAck && inWindow:
		// An acknowledgement repeated on a new connection is not progress.
		if m.number > o.acked {
			o.stall.Reset(o.sender.config.StallTimeout)
		}
		o.acked = m.number
		o.admit()
	case m.kind == kindDone && o.complete:
		o.acked = o.queued
	default:
		return false
	}
	return true
}
