package router_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// directory has a cached map, and a true one that Refresh fetches.
type directory struct {
	cached    atomic.Pointer[router.Map]
	truth     *router.Map
	refreshes atomic.Int64
}

func (d *directory) Map() *router.Map { return d.cached.Load() }

func (d *directory) Refresh(context.Context) error {
	d.refreshes.Add(1)
	time.Sleep(time.Millisecond)
	d.cached.Store(d.truth)
	return nil
}

// splitAt makes a map whose shards, from 1, are on hosts 1, 2 and 3.
func splitAt(version uint64, splits ...string) *router.Map {
	var ranges []router.Range
	start := ""
	for i, end := range append(splits, "") {
		ranges = append(ranges, router.Range{Start: start, End: end, Shard: shard.ID(i + 1), Generation: version, Hosts: []shard.HostID{1, 2, 3}})
		start = end
	}
	m, err := router.NewMap(version, ranges)
	if err != nil {
		panic(err)
	}
	return m
}

func Example() {
	r := router.New(&directory{truth: splitAt(1, "m")})
	r.SetLeader(2, 3)
	err := r.Do(context.Background(), "pear", func(_ context.Context, to router.Target) error {
		fmt.Println("shard", to.Shard, "on host", to.Host)
		return nil
	})
	fmt.Println(err)
	// Output:
	// shard 2 on host 0000000000000003
	// <nil>
}

func TestMap(t *testing.T) {
	m := splitAt(1, "g", "p")
	for key, want := range map[string]shard.ID{"": 1, "f\xff": 1, "g": 2, "p": 3, "\xff": 3} {
		if r := m.Find(key); r.Shard != want || !r.Contains(key) {
			t.Errorf("%q is in %+v", key, r)
		}
	}
	for bounds, want := range map[[2]string]int{{"", ""}: 3, {"a", "g"}: 1, {"a", "g\x00"}: 2, {"p", ""}: 1, {"h", "h"}: 0} {
		if got := m.Ranges(bounds[0], bounds[1]); len(got) != want {
			t.Errorf("%q has %d ranges, want %d", bounds, len(got), want)
		}
	}
	for _, bad := range [][]router.Range{nil, {{Start: "a"}}, {{End: "a"}}, {{}, {}}, {{End: "b"}, {Start: "c"}}} {
		if _, err := router.NewMap(1, bad); err == nil {
			t.Errorf("%v was accepted", bad)
		}
	}
}

func staleRouter() (*router.Router, *directory) {
	d := &directory{truth: splitAt(2, "c", "g", "k", "p")}
	d.cached.Store(splitAt(1, "g"))
	return router.New(d), d
}

func TestRequestsWithAStaleMapShareOneRefresh(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, d := staleRouter()
		var wg sync.WaitGroup
		for range 100 {
			wg.Go(func() {
				if err := r.Do(t.Context(), "z", func(_ context.Context, to router.Target) error {
					if to.Shard != 5 {
						return router.ErrWrongRange
					}
					return nil
				}); err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
		if n := d.refreshes.Load(); n != 1 {
			t.Errorf("%d refreshes", n)
		}
	})
}

func TestEachCoversKeysOnceAcrossSplits(t *testing.T) {
	r, _ := staleRouter()
	var mu sync.Mutex
	var parts []string
	err := r.Each(t.Context(), "b", "q", func(_ context.Context, to router.Target) error {
		if to.Generation != 2 {
			return router.ErrWrongRange
		}
		mu.Lock()
		defer mu.Unlock()
		parts = append(parts, to.From+to.To)
		return nil
	})
	if slices.Sort(parts); err != nil || !slices.Equal(parts, []string{"bc", "cg", "gk", "kp", "pq"}) {
		t.Errorf("got %q, %v", parts, err)
	}
}

func TestEachIsParallelBoundedAndStopsAtAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var splits []string
		for i := range 999 {
			splits = append(splits, fmt.Sprintf("%03d", i))
		}
		var started atomic.Int64
		fail, done := make(chan error), make(chan error)
		go func() {
			done <- router.New(&directory{truth: splitAt(1, splits...)}).Each(t.Context(), "", "", func(ctx context.Context, _ router.Target) error {
				started.Add(1)
				select {
				case err := <-fail:
					return err
				case <-ctx.Done():
					return ctx.Err()
				}
			})
		}()
		time.Sleep(time.Second)
		fail <- shard.ErrClosed
		if err := <-done; !errors.Is(err, shard.ErrClosed) || started.Load() != 64 {
			t.Errorf("%d requests started, and the error is %v", started.Load(), err)
		}
	})
}

func TestHostsAreTriedInTurnAndTheAnswerIsKept(t *testing.T) {
	r, _ := staleRouter()
	var tried []shard.HostID
	for range 2 {
		if err := r.Do(t.Context(), "a", func(_ context.Context, to router.Target) error {
			if tried = append(tried, to.Host); to.Host != 1 {
				return router.ErrTryAnother
			}
			return nil
		}); err != nil {
			t.Fatal(err)
		}
	}
	if !slices.Equal(tried, []shard.HostID{2, 3, 1, 1}) {
		t.Errorf("tried %v", tried)
	}
}

func TestAnUnknownOutcomeIsNeverForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, first := range []error{router.ErrTryAnother, errors.Join(router.ErrTryAnother, shard.ErrOutcomeUnknown)} {
			for _, later := range []error{shard.ErrBusy, router.ErrTryAnother} {
				r, _ := staleRouter()
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				next := first
				err := r.Do(ctx, "a", func(context.Context, router.Target) (err error) {
					err, next = next, later
					return err
				})
				cancel()
				if !errors.Is(err, later) || errors.Is(err, shard.ErrOutcomeUnknown) != errors.Is(first, shard.ErrOutcomeUnknown) {
					t.Errorf("after %q and %q the error is %q", first, later, err)
				}
			}
		}
	})
}
