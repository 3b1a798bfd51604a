package snapshotstream

import (
	"context"
	"fmt"
	"io"
	"sync/atomic"

	"golang.org/x/time/rate"
)

// A Sender starts transfers under shared limits. It is safe for concurrent use.
type Sender struct {
	config  Config
	limiter *rate.Limiter
	slots   chan struct{}
}

// NewSender returns a sender with the given limits.
func NewSender(config Config) *Sender {
	config = config.withDefaults()
	return &Sender{config: config, limiter: config.limiter(), slots: make(chan struct{}, config.Concurrency)}
}

// Open is [Sender.Reserve] followed by [Slot.Open].
func (s *Sender) Open(ctx context.Context, dial func(context.Context) (io.ReadWriteCloser, error), header []byte) (*Writer, error) {
	slot, err := s.Reserve(ctx)
	if err != nil {
		return nil, err
	}
	return slot.Open(ctx, dial, header)
}

// Reserve waits until the sender has room for another transfer. The caller
// must then call Open or Release on the slot; deferring Release covers both.
func (s *Sender) Reserve(ctx context.Context) (*Slot, error) {
	select {
	case s.slots <- struct{}{}:
		return &Slot{sender: s}, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// A Slot is the right to make one transfer.
type Slot struct {
	sender *Sender
	spent  atomic.Bool
}

// Release gives an unused slot back. After Open it does nothing: the transfer
// gives the slot back when it ends.
func (s *Slot) Release() {
	if !s.spent.Swap(true) {
		<-s.sender.slots
	}
}

// Open starts a transfer, and returns once the receiver has room for it. The
// header goes to the receiver's handler. The caller must end the transfer by
// closing or aborting the writer, or by ending ctx, which covers all of it.
//
// dial must lead to the same [Receiver] each time, and closing its connection
// must unblock Read and Write. If the first connection cannot be made, Open
// fails at once; later ones are retried for [Config.ResumeTimeout].
func (s *Slot) Open(ctx context.Context, dial func(context.Context) (io.ReadWriteCloser, error), header []byte) (*Writer, error) {
	if len(header) > MaxHeaderBytes {
		s.Release()
		return nil, fmt.Errorf("snapshot header of %d bytes is over the limit of %d", len(header), MaxHeaderBytes)
	}
	if s.spent.Swap(true) {
		return nil, ErrClosed
	}
	out := startOutgoing(ctx, s.sender, dial, header)
	select {
	case <-out.admitted:
	case <-out.done:
		return nil, out.result
	}
	return newWriter(out), nil
}
