package mesh

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

func echo(_ context.Context, _ shard.HostID, request []byte) ([]byte, error) { return request, nil }

// toPeerAndSelf runs a test with the callee a peer, and then the caller itself.
func toPeerAndSelf(t *testing.T, f func(w *world, from, to *node)) {
	t.Helper()
	for i, name := range []string{"peer", "self"} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				a, b, _ := w.trio()
				f(w, a, []*node{b, a}[i])
			})
		})
	}
}

// blocker installs a handler that waits for its context, and counts its runs under way.
func blocker(n *node) *atomic.Int32 {
	var running atomic.Int32
	n.Handle("block", func(ctx context.Context, _ shard.HostID, _ []byte) ([]byte, error) {
		running.Add(1)
		defer running.Add(-1)
		<-ctx.Done()
		return nil, ctx.Err()
	})
	return &running
}

func TestCallBodies(t *testing.T) {
	toPeerAndSelf(t, func(w *world, from, to *node) {
		to.Handle("echo", echo)
		for _, size := range []int{0, 1, maxChunkData, maxChunkData + 1, MaxCallBytes} {
			request := noise(size)
			if got, err := from.Call(w.Context(), to.ID(), "echo", request); err != nil || !bytes.Equal(got, request) {
				w.Fatalf("%d bytes: got %d, %v", size, len(got), err)
			}
		}
		huge := make([]byte, MaxCallBytes+1)
		_, err := from.Call(w.Context(), to.ID(), "echo", huge)
		wantError(w, err, shard.ErrTooLarge, "request")
		to.Handle("huge", func(context.Context, shard.HostID, []byte) ([]byte, error) { return huge, nil })
		_, err = from.Call(w.Context(), to.ID(), "huge", nil)
		wantError(w, err, nil, "too large: a reply")
	})
}

func TestCallErrorsCanBeToldApart(t *testing.T) {
	toPeerAndSelf(t, func(w *world, from, to *node) {
		_, err := from.Call(w.Context(), to.ID(), routeGossip, nil)
		wantError(w, err, ErrNoHandler, routeGossip)
		_, err = from.Call(w.Context(), 7, "fail", nil)
		wantError(w, err, shard.ErrUnknownHost, "")
		to.Handle("fail", func(_ context.Context, caller shard.HostID, _ []byte) ([]byte, error) {
			return nil, fmt.Errorf("%w for %v", ErrUnreachable, caller)
		})
		_, err = from.Call(w.Context(), to.ID(), "fail", nil)
		if _, ok := errors.AsType[*HandlerError](err); !ok || errors.Is(err, ErrUnreachable) {
			w.Fatalf("got %#v", err)
		}
		wantError(w, err, nil, from.ID().String())
		from.stop()
		_, err = from.Call(w.Context(), to.ID(), "fail", nil)
		wantError(w, err, shard.ErrClosed, "")
	})
}

func TestCallsAreBoundedAndCancelled(t *testing.T) {
	toPeerAndSelf(t, func(w *world, from, to *node) {
		running := blocker(to)
		ctx, cancel := context.WithCancel(w.Context())
		var calls sync.WaitGroup
		for range 3 * maxCalls {
			calls.Go(func() {
				if _, err := from.Call(ctx, to.ID(), "block", nil); !errors.Is(err, context.Canceled) {
					w.Error(err)
				}
			})
		}
		synctest.Wait()
		if running.Load() != maxCalls {
			w.Errorf("%d handlers run", running.Load())
		}
		// The member list still spreads.
		c := from.Members()[2].ID
		w.must(from.Expel(c))
		synctest.Wait()
		if !to.member(c).Removed {
			w.Error("gossip was held up")
		}
		cancel()
		calls.Wait()
		synctest.Wait()
		to.Handle("echo", echo)
		if _, err := from.Call(w.Context(), to.ID(), "echo", nil); err != nil || running.Load() != 0 {
			w.Fatalf("%v, with %d handlers running", err, running.Load())
		}
	})
}

func TestThousandsOfCallsShareOneConnection(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio()
		b.Handle("echo", echo)
		before, _ := a.wire.counts()
		var calls sync.WaitGroup
		for i := range 2000 {
			calls.Go(func() {
				request := noise(i * 41)
				if got, err := a.Call(w.Context(), b.ID(), "echo", request); err != nil || !bytes.Equal(got, request) {
					t.Errorf("call %d: %v", i, err)
				}
			})
		}
		calls.Wait()
		if after, _ := a.wire.counts(); after != before {
			t.Fatalf("%d dials", after-before)
		}
	})
}

func TestCallIsCancelledWhileItsWriteIsStuck(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio()
		running := blocker(b)
		w.part(a, b)
		ctx, cancel := context.WithTimeout(w.Context(), time.Second)
		defer cancel()
		_, err := a.Call(ctx, b.ID(), "block", make([]byte, 16<<20))
		wantError(t, err, context.DeadlineExceeded, "")
		w.net.HealAll()
		_, err = a.Call(w.Context(), b.ID(), "none", nil)
		wantError(t, err, ErrNoHandler, "")
		synctest.Wait()
		if running.Load() != 0 || !a.peer(b.ID()).calls.try(maxRequestBytes) {
			t.Fatal("the cancelled call ran, or kept its budget")
		}
	})
}

func TestLostCallSaysWhetherItWasSent(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio()
		blocker(b)
		w.part(a, b)
		time.AfterFunc(time.Second, func() { a.Redial(b.ID()) })
		_, err := a.Call(w.Context(), b.ID(), "block", nil)
		wantError(t, err, ErrUnreachable, "")
		wantError(t, err, shard.ErrOutcomeUnknown, "")

		a.wire.with(func() { a.wire.hang = "b" })
		_, err = a.Call(w.Context(), b.ID(), "block", nil)
		if !errors.Is(err, ErrUnreachable) || errors.Is(err, shard.ErrOutcomeUnknown) || errors.Is(err, context.DeadlineExceeded) {
			t.Fatal(err)
		}
	})
}

func TestChunkOutOfPlaceClosesTheConnection(t *testing.T) {
	tooMany := make([]chunk, 2*maxCalls+1)
	for i := range tooMany {
		tooMany[i] = chunk{call: uint64(i), kind: kindOpen}
	}
	open, trace := chunk{kind: kindOpen}, chunk{kind: kindTrace, data: make([]byte, traceHeadBytes)}
	for _, chunks := range [][]chunk{
		{{kind: kindEnd}}, {open, open}, {{kind: 99}}, tooMany, {trace}, {open, trace, trace}, {open, {kind: kindTrace}},
	} {
		inWorld(t, func(w *world) {
			a, b, _ := w.trio()
			conn, _ := rawDial(a, b, transport.Bulk, meshpb.Purpose_PURPOSE_CALLS, func(*meshpb.Hello) {})
			newChunkConn(&link{Conn: conn, end: func() {}}).write(chunks...)
			b.wantLog("closed a peer's connection", "out of place")
		})
	}
}
