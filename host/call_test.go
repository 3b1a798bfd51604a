package host_test

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/shard"
)

func TestSlowCallsDoNotStarveOthers(t *testing.T) {
	slow := func(ctx context.Context, _ shard.HostID, _ []byte) ([]byte, error) {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	quick := func(context.Context, shard.HostID, []byte) ([]byte, error) { return nil, nil }
	for name, c := range map[string]struct {
		slowHandlers int
		quick        []string
	}{
		"one slow handler":   {1, []string{"cluster.quick", "observe.quick", "quick"}},
		"many slow handlers": {600, []string{"cluster.quick", "observe.quick"}},
	} {
		t.Run(name, func(t *testing.T) {
			withJournal(t, hosttest.Config{}, func(t *testing.T, f apiFixture) {
				a := f.Host("a")
				ctx, cancel := context.WithCancel(f.ctx)
				var calls sync.WaitGroup
				defer calls.Wait()
				defer cancel()
				for _, to := range []*host.Host{a, f.Host("b")} {
					for i := range 600 {
						name := strconv.Itoa(i % c.slowHandlers)
						to.Handle(name, slow)
						calls.Go(func() {
							if _, err := a.Call(ctx, to.ID(), name, nil); !errors.Is(err, context.Canceled) {
								t.Errorf("a slow call ended with %v", err)
							}
						})
					}
					synctest.Wait()
					for _, name := range c.quick {
						to.Handle(name, quick)
						var burst sync.WaitGroup
						for range 50 {
							burst.Go(func() {
								if _, err := a.Call(f.within(time.Second), to.ID(), name, nil); err != nil {
									t.Errorf("calling %s: %v", name, err)
								}
							})
						}
						burst.Wait()
					}
				}
				f.ok(a.Create(f.within(10*time.Second), host.Spec{ID: 2, Kind: "journal"}))
				f.ok(a.Remove(f.within(10*time.Second), 2))
			})
		})
	}
}
