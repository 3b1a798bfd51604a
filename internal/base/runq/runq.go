// Package runq is the queue between stages: any goroutine adds work, and a pool
// takes it in order.
package runq

import (
	"context"
	"sync"

	"github.com/rafthost/raft-host/internal/base/prefetch"
)

// A Signal wakes one sleeping goroutine. A notification that nobody awaits is kept,
// and several become one.
type Signal chan struct{}

// NewSignal returns a signal with no notification pending.
func NewSignal() Signal { return make(Signal, 1) }

// Notify never blocks.
func (s Signal) Notify() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Wait waits for a notification, and reports false if ctx ended.
func (s Signal) Wait(ctx context.Context) bool {
	select {
	case <-s:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// A FIFO is a queue for one goroutine, which reuses its array. The zero value is empty.
type FIFO[T any] struct {
	items []T
	head  int
}

// Len returns the number of items.
func (f *FIFO[T]) Len() int { return len(f.items) - f.head }

// Push adds an item at the back.
func (f *FIFO[T]) Push(item T) {
	if len(f.items) == cap(f.items) && f.head >= f.Len() {
		n := copy(f.items, f.items[f.head:])
		clear(f.items[n:])
		f.items, f.head = f.items[:n], 0
	}
	f.items = append(f.items, item)
}

// All returns the items from the front. The slice is valid until the next change.
func (f *FIFO[T]) All() []T { return f.items[f.head:] }

// Front returns the first item, which must exist.
func (f *FIFO[T]) Front() *T { return &f.items[f.head] }

// Pop removes the first item, which must exist.
func (f *FIFO[T]) Pop() T {
	item := f.items[f.head]
	f.Drop(1)
	return item
}

// PopBack removes the last item, which must exist.
func (f *FIFO[T]) PopBack() T {
	last := len(f.items) - 1
	item := f.items[last]
	clear(f.items[last:])
	f.items = f.items[:last]
	return item
}

// Drop removes the first n items.
func (f *FIFO[T]) Drop(n int) {
	clear(f.items[f.head : f.head+n])
	if f.head += n; f.head == len(f.items) {
		f.items, f.head = f.items[:0], 0
	}
}

// Prefetch asks for the memory that the next Pop and the next Push will use.
func (f *FIFO[T]) Prefetch() {
	if prefetch.At(f.items, f.head); f.Len() > 0 {
		prefetch.At(f.items, len(f.items))
	}
}

// Shrink lets go of an empty queue's array.
func (f *FIFO[T]) Shrink() {
	if f.Len() == 0 {
		*f = FIFO[T]{}
	}
}

// A Queue is a FIFO that is safe for concurrent use, with a signal.
type Queue[T any] struct {
	// Signal is notified when items are added.
	Signal Signal

	mu   sync.Mutex
	fifo FIFO[T]
}

// New returns an empty queue.
func New[T any]() *Queue[T] { return &Queue[T]{Signal: NewSignal()} }

// Push adds items at the back.
func (q *Queue[T]) Push(items ...T) {
	q.mu.Lock()
	for _, item := range items {
		q.fifo.Push(item)
	}
	q.mu.Unlock()
	q.Signal.Notify()
}

// Pop takes the first item, if there is one.
func (q *Queue[T]) Pop() (item T, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.fifo.Len() == 0 {
		return item, false
	}
	return q.fifo.Pop(), true
}

// Recruit notifies the signal if items are waiting, so that another goroutine helps.
func (q *Queue[T]) Recruit() {
	q.mu.Lock()
	waiting := q.fifo.Len() > 0
	q.mu.Unlock()
	if waiting {
		q.Signal.Notify()
	}
}
