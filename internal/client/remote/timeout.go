package remote

import (
	"context"
	"errors"
	"time"

	"github.com/rafthost/raft-host/shard"
)

const (
	// replyMargin is the time left for a host's error to reach the caller.
	replyMargin = 50 * time.Millisecond
	// timeoutStep keeps the timeouts of similar calls equal, so that they share messages.
	timeoutStep = 250 * time.Millisecond
)

// FitTimeout shortens the time that a host is given, so that it gives up, and says
// why, before the caller's deadline.
func FitTimeout(ctx context.Context, attemptTimeout time.Duration) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		if left := (time.Until(deadline) - replyMargin).Truncate(timeoutStep); left > 0 {
			return min(attemptTimeout, left)
		}
	}
	return attemptTimeout
}

// TimedOut words a missed deadline by what a host last gave as the cause, which
// says more than "context deadline exceeded". The result wraps err. Any other error,
// or one with no cause, is returned as it is.
func TimedOut(err, obstacle error) error {
	if obstacle == nil || !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	text := "timed out: " + obstacle.Error()
	if errors.Is(err, shard.ErrOutcomeUnknown) && !errors.Is(obstacle, shard.ErrOutcomeUnknown) {
		text = shard.ErrOutcomeUnknown.Error() + ": " + text
	}
	return &timeoutError{text, err}
}

type timeoutError struct {
	text  string
	cause error
}

func (e *timeoutError) Error() string { return e.text }
func (e *timeoutError) Unwrap() error { return e.cause }
