package observe

import (
	"context"
	"time"
)

// How long a result is served again, which bounds what any number of viewers can cost.
const (
	recentAge = 500 * time.Millisecond
	// whyAge is longer, since that gathers minutes of records from every host. It is just under
	// the time after which the console asks again.
	whyAge = 4 * time.Second
)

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
	age    time.Duration
	result *T
	at     time.Time
}

func newRecent[T any](age time.Duration) recent[T] {
	return recent[T]{turnstile: newTurnstile(), age: age}
}

func (r *recent[T]) get(ctx context.Context, gather func() (*T, error)) (*T, error) {
	return inTurn(ctx, r.turnstile, func() (*T, error) {
		if r.result == nil || time.Since(r.at) >= r.age {
			result, err := gather()
			if err != nil {
				return nil, err
			}
			r.result, r.at = result, time.Now()
		}
		return r.result, nil
	})
}
