package admission

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/shard"
)

const mib = 1 << 20

// A request is a claim that has been made of a gate.
type request struct {
	client *Client
	claims []Claim
	ended  chan error
}

func start(ctx context.Context, c *Client, claims ...Claim) request {
	r := request{c, claims, make(chan error, 1)}
	go func() { r.ended <- c.Enter(ctx, claims...) }()
	synctest.Wait()
	return r
}

func (r request) waits() bool { return len(r.ended) == 0 }

func (r request) leave() {
	r.client.Leave(r.claims...)
	synctest.Wait()
}

func newControl() *Control { return New(512*mib, 256*mib) }

func TestShardsAndSmallRequestsDoNotWaitForOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newControl()
		expect := func(what string, enters bool, claims ...Claim) request {
			t.Helper()
			r := start(t.Context(), c.NewClient(), claims...)
			if r.waits() == enters {
				t.Errorf("%s: waiting is %v", what, r.waits())
			}
			return r
		}
		huge := expect("a request over every limit, alone", true, Claim{1, 60 * mib})
		expect("a client's first small request, on the full shard", true, Claim{1, ownCost}).leave()
		expect("a small batch on another shard", true, Claim{2, reserveCost}).leave()
		large := expect("a large request on another shard", false, Claim{2, 8 * mib})
		if huge.leave(); large.waits() {
			t.Error("a request waits at an empty gate")
		}
		both := expect("a batch on a full shard and an empty one", false, Claim{3, 8 * mib}, Claim{2, mib})
		expect("a request on that empty shard", true, Claim{3, 8 * mib}).leave()
		large.leave()
		if both.leave(); both.waits() || c.work.total != 0 || len(c.work.byShard)+len(c.work.flows) != 0 {
			t.Errorf("the gate still holds %d, and %d flows", c.work.total, len(c.work.flows))
		}
	})
}

func TestClientsGetEqualSharesOfCost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newControl()
		c.work.shardLimit = 1 // one request at a time
		greedy, modest := c.NewClient(), c.NewClient()
		running := start(t.Context(), c.NewClient(), Claim{1, mib})
		var waiting []request
		for range 10 {
			waiting = append(waiting, start(t.Context(), greedy, Claim{1, 4 * mib}))
		}
		for range 40 {
			waiting = append(waiting, start(t.Context(), modest, Claim{1, mib}))
		}
		served := map[*Client]int{}
		for len(waiting) > 0 {
			running.leave()
			i := slices.IndexFunc(waiting, func(r request) bool { return !r.waits() })
			running = waiting[i]
			waiting = slices.Delete(waiting, i, i+1)
			served[running.client] += running.claims[0].Cost / mib
			if d := served[greedy] - served[modest]; d < -4 || d > 4 {
				t.Fatalf("one client was served %d MiB, and the other %d", served[greedy], served[modest])
			}
		}
	})
}

func TestALongQueueIsRefusedAndAShortOneWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newControl()
		ctx, leave := context.WithCancel(t.Context())
		var requests []request
		for range 256 {
			requests = append(requests, start(ctx, c.NewClient(), Claim{1, 8 * mib}))
		}
		time.Sleep(patience)
		synctest.Wait()
		requests = slices.DeleteFunc(requests[1:], func(r request) bool { return !r.waits() && errors.Is(<-r.ended, shard.ErrBusy) })
		if want := backlog * maxWork / (8 * mib); len(requests) != want {
			t.Errorf("%d requests were not refused, want %d", len(requests), want)
		}
		leave()
		if synctest.Wait(); c.work.queued != 0 || c.work.total != 8*mib {
			t.Errorf("the callers have left, but %d waits and %d is in flight", c.work.queued, c.work.total)
		}
	})
}

func TestACallerThatLeavesAsItEntersHoldsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newControl()
		running := start(t.Context(), c.NewClient(), Claim{1, 8 * mib})
		ctx, leave := context.WithCancel(t.Context())
		late := start(ctx, c.NewClient(), Claim{1, mib})
		// The waiter wakes for its context, and is admitted before it can withdraw.
		c.work.mu.Lock()
		leave()
		c.work.charge(running.claims, -1)
		c.work.admit()
		c.work.mu.Unlock()
		if err := <-late.ended; !errors.Is(err, context.Canceled) || c.work.total != 0 {
			t.Errorf("the caller got %v, and the gate holds %d", err, c.work.total)
		}
	})
}

func TestAFloodLeavesMemoryForRepliesAndOtherClients(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := New(64*mib, 64*mib)
		flood, taken := c.NewClient(), 0
		for _, step := range []struct {
			take func(int) bool
			upTo int
		}{{flood.TakeSpare, 32}, {func(n int) bool { return flood.Await(t.Context(), n) }, 48}, {flood.Take, 64}} {
			for step.take(mib) {
				taken++
			}
			if taken != step.upTo {
				t.Errorf("%d MiB were taken, want %d", taken, step.upTo)
			}
		}
		if other := c.NewClient(); !other.Take(ownBytes) || other.Take(1) || flood.Take(1) {
			t.Error("with the budget spent, a client must get its own bytes and no more")
		}
	})
}

func TestListingsAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, end, running := New(64*mib, 64*mib), make(chan struct{}), make(chan struct{}, 1000)
		for range cap(running) {
			go func() {
				_ = c.NewClient().List(t.Context(), func() error { running <- struct{}{}; <-end; return nil })
			}()
		}
		if synctest.Wait(); len(running) != 2 || c.Memory.Used() != 2*ListingBytes {
			t.Errorf("%d listings run, and hold %d bytes", len(running), c.Memory.Used())
		}
		close(end)
		if synctest.Wait(); len(running) != cap(running) || c.Memory.Used() != 0 {
			t.Errorf("%d listings ran, and left %d bytes", len(running), c.Memory.Used())
		}
	})
}
