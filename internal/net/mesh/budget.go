package mesh

import (
	"container/list"
	"context"
	"sync"
)

// The calls in flight to one host are bounded by three budgets, so that slow
// handlers of one class cannot hold up another. A callee cuts off a peer that has
// more than twice maxCalls open, or twice maxRequestBytes, so the three together
// must stay within that.
const (
	maxCalls        = 256
	maxRequestBytes = 2 * MaxCallBytes
	// Past maxCalls, a handler with fewer than smallCallsPerRoute in flight may still be
	// sent a request of up to smallCallBytes, until reserveCalls are in use.
	reserveCalls, smallCallsPerRoute, smallCallBytes = 96, 4, 64 << 10

	maxLibraryCalls, maxLibraryBytes = 96, MaxCallBytes
	reserveLibraryCalls              = 32

	maxOwnCalls, maxOwnBytes = 32, MaxCallBytes / 2
)

// callBudgets are the budgets for the calls to one host.
type callBudgets struct {
	// calls is for the application's handlers, libraryCalls for those that
	// [Config.LibraryCall] names, and ownCalls for the mesh's own.
	calls, libraryCalls, ownCalls *budget
}

func newCallBudgets() callBudgets {
	return callBudgets{
		calls:        newBudget(maxCalls, reserveCalls, maxRequestBytes),
		libraryCalls: newBudget(maxLibraryCalls, reserveLibraryCalls, maxLibraryBytes),
		ownCalls:     newBudget(maxOwnCalls, 0, maxOwnBytes),
	}
}

func (m *Mesh) budgetFor(name string, among callBudgets) *budget {
	if m.cfg.LibraryCall != nil && m.cfg.LibraryCall(name) {
		return among.libraryCalls
	}
	return among.calls
}

// A budget bounds calls in flight, in number and in bytes. Calls wait in order, so
// that small ones cannot starve a large one. Only small calls to a lightly used handler
// pass the line, so that a slow handler cannot starve the others.
type budget struct {
	maxCalls, reserve, maxBytes int

	mu           sync.Mutex
	calls, bytes int
	byRoute      map[string]int
	waiting      list.List // of *waitingCall
}

type waitingCall struct {
	route    string
	bytes    int
	admitted chan struct{}
}

func newBudget(calls, reserve, bytes int) *budget {
	return &budget{maxCalls: calls, reserve: reserve, maxBytes: bytes, byRoute: map[string]int{}}
}

// acquire reports false if ctx ended first.
func (b *budget) acquire(ctx context.Context, route string, bytes int) bool {
	b.mu.Lock()
	if b.waiting.Len() == 0 && b.try(bytes) || b.trySmall(route, bytes) {
		b.byRoute[route]++
		b.mu.Unlock()
		return true
	}
	call := &waitingCall{route, bytes, make(chan struct{})}
	place := b.waiting.PushBack(call)
	b.mu.Unlock()
	select {
	case <-call.admitted:
		return true
	case <-ctx.Done():
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	select {
	case <-call.admitted:
		b.free(route, bytes)
	default:
		b.waiting.Remove(place)
		b.admit(false)
	}
	return false
}

func (b *budget) release(route string, bytes int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.free(route, bytes)
}

// try takes room for a call if there is any. The caller holds b.mu, as for all
// the methods below.
func (b *budget) try(bytes int) bool { return b.take(bytes, b.maxCalls, b.maxBytes) }

func (b *budget) trySmall(route string, bytes int) bool {
	return bytes <= smallCallBytes && b.byRoute[route] < smallCallsPerRoute &&
		b.take(bytes, b.maxCalls+b.reserve, b.maxBytes+b.reserve*smallCallBytes)
}

func (b *budget) take(bytes, maxCalls, maxBytes int) bool {
	if b.calls >= maxCalls || b.bytes+bytes > maxBytes {
		return false
	}
	b.calls, b.bytes = b.calls+1, b.bytes+bytes
	return true
}

func (b *budget) free(route string, bytes int) {
	reserveWasSpent := b.calls == b.maxCalls+b.reserve || b.bytes > b.maxBytes
	b.calls, b.bytes = b.calls-1, b.bytes-bytes
	if b.byRoute[route]--; b.byRoute[route] == 0 {
		delete(b.byRoute, route)
	}
	b.admit(reserveWasSpent || b.byRoute[route] < smallCallsPerRoute)
}

// admit starts the calls at the head of the line that fit. With smallToo it also
// searches the rest of the line for small calls to a lightly used handler.
func (b *budget) admit(smallToo bool) {
	for place := b.waiting.Front(); place != nil && b.calls < b.maxCalls+b.reserve; {
		call, _ := place.Value.(*waitingCall)
		next := place.Next()
		if place == b.waiting.Front() && b.try(call.bytes) || b.trySmall(call.route, call.bytes) {
			b.byRoute[call.route]++
			b.waiting.Remove(place)
			close(call.admitted)
		} else if !smallToo {
			return
		}
		place = next
	}
}
