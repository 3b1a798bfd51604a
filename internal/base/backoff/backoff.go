// Package backoff paces retries and polls.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

// Delay returns first, doubled once for each earlier attempt, and at most limit.
func Delay(attempt int, first, limit time.Duration) time.Duration {
	if first > limit>>attempt {
		return limit
	}
	return first << attempt
}

// Jitter returns a random time between half of d and d, so that callers do not retry in step.
func Jitter(d time.Duration) time.Duration { return d/2 + rand.N(d/2) }

// Sleep waits for d, and reports false if ctx has ended.
func Sleep(ctx context.Context, d time.Duration) bool {
	return SleepUnless(ctx, d, nil) && ctx.Err() == nil
}

// SleepUnless waits for d, and reports false if ctx or interrupt cut the wait short.
func SleepUnless(ctx context.Context, d time.Duration, interrupt <-chan struct{}) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
	case <-interrupt:
	}
	return false
}
