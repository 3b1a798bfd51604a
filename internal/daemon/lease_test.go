package daemon_test

import (
	"context"
	"errors"
	"iter"
	"testing"
	"time"

	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
)

func (g *guarded) patient() context.Context {
	ctx, cancel := context.WithTimeout(g.Context(), time.Minute)
	g.Cleanup(cancel)
	return ctx
}

// expecter watches a prefix, and returns what checks and returns its next event.
func (g *guarded) expecter(ctx context.Context, prefix string) func(ops.EventType) ops.Event {
	w, err := g.client(owner).Watch(ctx, ops.WatchRequest{Key: []byte(prefix)})
	g.check(err)
	g.Cleanup(w.Close)
	return func(want ops.EventType) (e ops.Event) {
		g.Helper()
		for e, err = range w.Events(ctx) {
			break
		}
		if err != nil || e.Type != want {
			g.Fatalf("got %v of %q and %v, not %v", e.Type, e.Key, err, want)
		}
		return e
	}
}

func TestARegistrationIsRenewedWithNoEventAndEndsWithItsKey(t *testing.T) {
	g := startGuarded(t)
	ctx, c, key := g.patient(), g.client(owner), []byte("service/a")
	expect := g.expecter(ctx, "service/")
	// The renewal has over half of this time to succeed, which outlasts a stall of a busy machine.
	lease, err := c.Register(ctx, key, []byte("here"), 9*time.Second)
	g.check(err)
	first := expect(ops.EventPut)
	poll := time.NewTicker(50 * time.Millisecond)
	defer poll.Stop()
	for expires := first.Expires; expires == first.Expires; <-poll.C {
		now, err := c.Get(ctx, key)
		if g.check(err); now.Version != lease.Token() || string(now.Value) != "here" {
			t.Fatalf("the key is %+v, and the token %d", now, lease.Token())
		}
		expires = now.Expires
	}

	successor, err := c.Register(ctx, key, []byte("there"), time.Hour)
	g.check(err)
	if e := expect(ops.EventPut); e.Version != successor.Token() || e.Version <= lease.Token() {
		t.Fatalf("after version %d and a renewal comes %+v", lease.Token(), e)
	}
	select {
	case <-lease.Context().Done():
	case <-ctx.Done():
	}
	if err := context.Cause(lease.Context()); !errors.Is(err, client.ErrLeaseLost) {
		t.Fatalf("a lease whose key was replaced has ended with %v", err)
	}
	g.check(lease.Release(ctx))
	if now, err := c.Get(ctx, key); err != nil || now.Version != successor.Token() {
		t.Fatalf("after a lost lease is released, its successor's key is %+v (%v)", now, err)
	}
	g.check(successor.Release(ctx))
	expect(ops.EventDelete)
}

func TestAnElectionHasOneLeaderAtATimeInTheOrderOfTheCalls(t *testing.T) {
	g := startGuarded(t)
	ctx, c := g.patient(), g.client(owner)
	expect := g.expecter(ctx, "lock/")
	next, stop := iter.Pull2(c.Leaders(ctx, "{e}"))
	defer stop()
	expectLeader := func(value string, token uint64) {
		t.Helper()
		if e, err, _ := next(); err != nil || string(e.Value) != value || e.Version != token {
			t.Fatalf("the leader is %q with token %d (%v), not %q with %d", e.Value, e.Version, err, value, token)
		}
	}
	expectLeader("", 0)
	// The keys of this election have the other's prefix.
	_, err := c.Campaign(ctx, "{e}/other", []byte("other"), time.Hour)
	g.check(err)
	expect(ops.EventPut)

	// A candidate that gives up sends nil.
	outcomes, tokens := make(chan *client.Lease, 4), map[string]uint64{}
	campaign := func(ctx context.Context, name string) {
		go func() {
			lease, _ := c.Campaign(ctx, "{e}", []byte(name), time.Hour)
			outcomes <- lease
		}()
		tokens[name] = expect(ops.EventPut).Version
	}
	elected := func(name string) *client.Lease {
		t.Helper()
		lease := <-outcomes
		if lease == nil || lease.Token() != tokens[name] {
			t.Fatalf("%s is not the next to be elected, of %v", name, tokens)
		}
		expectLeader(name, lease.Token())
		return lease
	}
	campaign(ctx, "a")
	a := elected("a")
	impatient, giveUp := context.WithCancel(ctx)
	defer giveUp()
	campaign(impatient, "b")
	campaign(ctx, "c")
	campaign(ctx, "d")
	// The one that c waits for leaves, and c must then wait for a.
	if giveUp(); <-outcomes != nil {
		t.Fatal("there are two leaders")
	}
	expect(ops.EventDelete)
	brief, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
	defer cancel()
	if _, err := c.Lock(brief, "{e}", time.Hour); !errors.Is(err, context.DeadlineExceeded) || len(outcomes) > 0 {
		t.Fatalf("while a leads, a lock gives %v, and %d others are elected", err, len(outcomes))
	}
	g.check(a.Release(ctx))
	g.check(elected("c").Release(ctx))
	g.check(elected("d").Release(ctx))
	expectLeader("", 0)
}
