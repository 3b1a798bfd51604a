package redis

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/rafthost/raft-host/shard"
)

func TestBatchesTakeTurnsByShard(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var all admission
		start := func(ctx context.Context, claims ...claim) chan error {
			done := make(chan error, 1)
			go func() { done <- all.take(ctx, claims) }()
			synctest.Wait()
			return done
		}
		expect := func(what string, done chan error, want bool) {
			t.Helper()
			if synctest.Wait(); (len(done) == 1) != want {
				t.Fatalf("%s: started is not %t", what, want)
			}
		}
		ctx := t.Context()
		most := claim{1, shardTurnBytes - 100}
		expect("the first", start(ctx, most), true)
		impatient, cancel := context.WithCancel(ctx)
		large := start(impatient, claim{2, 1}, claim{1, 101})
		expect("one that is too large", large, false)
		small := start(ctx, claim{1, 1})
		expect("a small one behind it", small, false)
		expect("one for a shard that it does not wait for", start(ctx, claim{2, 1}), true)

		cancel()
		if err := <-large; !errors.Is(err, shard.ErrBusy) || errors.Is(err, shard.ErrOutcomeUnknown) {
			t.Errorf("giving up gave %v", err)
		}
		expect("the small one, once it is first", small, true)
		next := start(ctx, claim{1, 101})
		expect("another large one", next, false)
		all.give([]claim{most})
		expect("that one, once there is room", next, true)

		huge := claim{3, hostTurnBytes}
		expect("a huge one, alone on its shard", start(ctx, huge), true)
		expect("a modest one, past the host's bound", start(ctx, claim{4, smallClaimBytes}), true)
		immodest := start(ctx, claim{5, smallClaimBytes + 1})
		expect("a larger one", immodest, false)
		all.give([]claim{huge})
		expect("that one, once the host has room", immodest, true)
	})
}
