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
	// patienceStep keeps the patience of like calls equal, so that they share messages.
	patienceStep = 250 * time.Millisecond
)

// FitPatience shortens the time that a host is given, so that it gives up, and says
// why, before the caller's deadline.
func FitPatience(ctx context.Context, patience time.Duration) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		if left := (time.Until(deadline) - replyMargin).Truncate(patienceStep); left > 0 {
			return min(patience, left)
		}
	}
	return patience
}

// TimedOut words a missed deadline by what a host last gave as the obstacle, which
// says more than "context deadline exceeded". The result wraps err. Any other error,
// or one with no obstacle, is returned as it is.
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
