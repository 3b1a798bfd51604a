package observe

import (
	"context"
	"time"
)

// recentAge is how long a result is served again, which bounds what any number of viewers can cost.
const recentAge = 500 * time.Millisecond

// A turnstile admits one caller at a time.
type turnstile chan struct{}

func newTurnstile() turnstile { return make(turnstile, 1) }

func inTurn[T any](ctx context.Context, t turnstile, do func() (T, error)) (result T, err error) {
	select {
	case t <- struct{}{}:
		defer func() { <-t }()
		return do()
	case <-ctx.Done():
		return result, ctx.Err()
	}
}

// A recent is the last result of some gathering.
type recent[T any] struct {
	turnstile
	result *T
	at     time.Time
}

func (r *recent[T]) get(ctx context.Context, gather func() (*T, error)) (*T, error) {
	return inTurn(ctx, r.turnstile, func() (*T, error) {
		if r.result == nil || time.Since(r.at) >= recentAge {
			result, err := gather()
			if err != nil {
				return nil, err
			}
			r.result, r.at = result, time.Now()
		}
		return r.result, nil
	})
}
