package mesh

import (
	"context"
	"sync"
	"time"

	pacing "github.com/rafthost/raft-host/internal/base/backoff"
)

// A signal wakes one goroutine. Signals raised while it is busy become one.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// wait reports false if ctx ended.
func (s signal) wait(ctx context.Context) bool {
	select {
	case <-s:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// A turn, of capacity one, is a lock that may be held across I/O. Unlike a
// mutex it serves waiters in order, and lets a synctest bubble's time pass.
type turn chan struct{}

func (t turn) take() { t <- struct{}{} }
func (t turn) give() { <-t }

const (
	minBackoff = 10 * time.Millisecond
	maxBackoff = 500 * time.Millisecond
)

// A backoff is a pause that doubles up to maxBackoff.
type backoff struct{ attempts int }

// wait pauses, unless wake cuts it short. It reports false if ctx ended.
func (b *backoff) wait(ctx context.Context, wake signal) bool {
	pacing.SleepUnless(ctx, pacing.Delay(b.attempts, minBackoff, maxBackoff), wake)
	b.attempts++
	return ctx.Err() == nil
}

// A group is a WaitGroup that may be entered while Wait runs, and then refuses.
type group struct {
	mu      sync.Mutex
	closing bool
	wg      sync.WaitGroup
}

// enter reports whether the caller was let in, and so must call leave.
func (g *group) enter() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.closing {
		g.wg.Add(1)
	}
	return !g.closing
}

func (g *group) leave() { g.wg.Done() }

// Go reports whether it started f.
func (g *group) Go(f func()) bool {
	if !g.enter() {
		return false
	}
	go func() {
		defer g.leave()
		f()
	}()
	return true
}

func (g *group) Wait() {
	g.mu.Lock()
	g.closing = true
	g.mu.Unlock()
	g.wg.Wait()
}

// within returns a child of ctx that also ends with other.
func within(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(other, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}
