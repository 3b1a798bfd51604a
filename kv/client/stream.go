package client

import (
	"context"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/runq"
)

// A duplex is the client's end of a stream that carries messages both ways.
type duplex[Response any] interface {
	SendHeaders() error
	Receive() (*Response, error)
	Close() error
}

// runStream opens a stream, and keeps it until it breaks or take returns an error. It calls flush on
// another goroutine after each signal. The host must send its first response within greetingTimeout.
func runStream[Stream duplex[Response], Response any](
	ctx context.Context, open func(context.Context) (Stream, error), wake runq.Signal, flush func(Stream) error, take func(*Response) error,
) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	greeting := time.AfterFunc(greetingTimeout, cancel)
	defer greeting.Stop()
	stream, err := open(ctx)
	if err != nil {
		return err
	}
	var sender sync.WaitGroup
	defer func() {
		cancel()
		sender.Wait()
		_ = stream.Close() // it is already broken
	}()
	sender.Go(func() {
		// When sending fails, so does receiving, and with the better error.
		for err := stream.SendHeaders(); err == nil && wake.Wait(ctx); {
			err = flush(stream)
		}
	})
	for {
		res, err := stream.Receive()
		if err == nil {
			greeting.Stop()
			err = take(res)
		}
		if err != nil {
			return err
		}
	}
}
