package snapshotstream

import (
	"context"
	"fmt"
	"io"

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

// Open starts a transfer, and returns once both sides have room for it. The
// header goes to the receiver's handler. The caller must end the transfer by
// closing or aborting the writer, or by ending ctx, which covers all of it.
//
// dial must lead to the same [Receiver] each time, and closing its connection
// must unblock Read and Write. If the first connection cannot be made, Open
// fails at once; later ones are retried for [Config.ResumeTimeout].
func (s *Sender) Open(ctx context.Context, dial func(context.Context) (io.ReadWriteCloser, error), header []byte) (*Writer, error) {
	if len(header) > MaxHeaderBytes {
		return nil, fmt.Errorf("snapshot header of %d bytes is over the limit of %d", len(header), MaxHeaderBytes)
	}
	select {
	case s.slots <- struct{}{}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	out := startOutgoing(ctx, s, dial, header)
	select {
	case <-out.admitted:
	case <-out.done:
		return nil, out.result
	}
	return newWriter(out), nil
}
