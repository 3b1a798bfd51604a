package runq

import (
	"sync"
	"sync/atomic"
)

// Lanes is a queue that many goroutines use at once. Each producer has a lane with a lock
// of its own, and items keep their order only within a lane.
type Lanes[T any] struct {
	// Signal is notified when items are added.
	Signal Signal

	lanes []lane[T]
}

type lane[T any] struct {
	mu   sync.Mutex
	fifo FIFO[T]
	// waiting is set while fifo has items, so that an empty lane is passed without its lock.
	waiting atomic.Bool
	_       [128]byte // keeps lanes out of one another's cache lines
}

// NewLanes returns an empty queue of n lanes.
func NewLanes[T any](n int) *Lanes[T] { return &Lanes[T]{NewSignal(), make([]lane[T], n)} }

// Push adds items, of which there must be some, at the back of a lane.
func (q *Lanes[T]) Push(lane int, items ...T) {
	l := &q.lanes[lane]
	l.mu.Lock()
	for _, item := range items {
		l.fifo.Push(item)
	}
	l.waiting.Store(true)
	l.mu.Unlock()
	q.Signal.Notify()
}

// Recruit notifies the signal if items are waiting, so that another goroutine helps.
func (q *Lanes[T]) Recruit() {
	for i := range q.lanes {
		if q.lanes[i].waiting.Load() {
			q.Signal.Notify()
			return
		}
	}
}

// A Taker takes items from all the lanes, for one goroutine.
type Taker[T any] struct {
	queue *Lanes[T]
	// taken counts the items since the taker came to lane.
	lane, taken int
}

// itemsPerVisit is how many items a taker takes from one lane before the next has its turn.
const itemsPerVisit = 32

// Taker returns a taker that begins at the nth lane.
func (q *Lanes[T]) Taker(n int) *Taker[T] { return &Taker[T]{queue: q, lane: n % len(q.lanes)} }

// Pop takes an item, if there is one. It also returns the item that is then first in that
// lane, or else the zero value. That one stays in the queue, and another goroutine may take it.
func (t *Taker[T]) Pop() (item, next T, ok bool) {
	for range len(t.queue.lanes) + 1 {
		if l := &t.queue.lanes[t.lane]; t.taken < itemsPerVisit && l.waiting.Load() {
			if item, next, ok = l.pop(); ok {
				t.taken++
				break
			}
		}
		t.lane, t.taken = (t.lane+1)%len(t.queue.lanes), 0
	}
	return item, next, ok
}

func (l *lane[T]) pop() (item, next T, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if ok = l.fifo.Len() > 0; ok {
		item = l.fifo.Pop()
	}
	if l.fifo.Len() > 0 {
		next = *l.fifo.Front()
	} else {
		l.waiting.Store(false)
	}
	return item, next, ok
}
