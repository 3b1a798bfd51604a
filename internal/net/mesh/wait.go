package mesh

import (
	"context"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/runq"
)

// A fairLock, of capacity one, is a lock that may be held across I/O. Unlike a
// mutex it serves waiters in order, and lets a synctest bubble's time pass.
type fairLock chan struct{}

func (t fairLock) lock()   { t <- struct{}{} }
func (t fairLock) unlock() { <-t }

const (
	minBackoff = 10 * time.Millisecond
	maxBackoff = 500 * time.Millisecond
)

// A retryDelay is a pause that doubles up to maxBackoff.
type retryDelay struct{ attempts int }

// wait pauses, unless wake cuts it short. It reports false if ctx ended.
func (b *retryDelay) wait(ctx context.Context, wake runq.Signal) bool {
	backoff.SleepUnless(ctx, backoff.Delay(b.attempts, minBackoff, maxBackoff), wake)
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
