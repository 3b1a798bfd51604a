package directory

import (
	"context"
	"sync/atomic"
	"time"
)

// maxSharedWait is how long a caller waits for others before it acts by itself. It then
// gets an error of its own that names the cause.
const maxSharedWait = time.Second

// A sharedRun lets callers that wait together share one run of a function. Unlike with
// singleflight, the run always begins after the call, so it sees all that the caller did.
type sharedRun struct {
	turn      chan struct{}
	begun     atomic.Uint64
	succeeded uint64 // It numbers the last run that did. The holder of the turn owns it.
}

func (s *sharedRun) do(ctx context.Context, run func() error) error {
	before, patience := s.begun.Load(), maxSharedWait
	if deadline, ok := ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline)/2)
	}
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-time.After(patience):
		return run()
	case <-ctx.Done():
		return run()
	}
	if s.succeeded > before {
		return nil
	}
	n := s.begun.Add(1)
	err := run()
	if err == nil {
		s.succeeded = n
	}
	return err
}
