package host_test

import (
	"bytes"
	"context"
	"errors"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/trace"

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

func TestCallCarriesTheTraceContextFromLevel2(t *testing.T) {
	state, err := trace.ParseTraceState("vendor=x,other=y")
	if err != nil {
		t.Fatal(err)
	}
	span := trace.NewSpanContext(trace.SpanContextConfig{
		TraceID: trace.TraceID{1, 15: 2}, SpanID: trace.SpanID{3, 7: 4}, TraceFlags: trace.FlagsSampled, TraceState: state,
	})
	maxLevel := uint32(1)
	config := hosttest.Config{Configure: func(c *host.Config) {
		if c.Name == "b" {
			c.MaxLevel = maxLevel
		}
	}}
	withJournal(t, config, func(t *testing.T, f apiFixture) {
		expect := func(to string, sent, want trace.SpanContext) {
			t.Helper()
			var got trace.SpanContext
			f.Host(to).Handle("echo", func(ctx context.Context, _ shard.HostID, request []byte) ([]byte, error) {
				got = trace.SpanContextFromContext(ctx)
				return request, nil
			})
			request := bytes.Repeat([]byte("chunks"), 20_000)
			reply, err := f.Host("a").Call(trace.ContextWithSpanContext(f.ctx, sent), f.Host(to).ID(), "echo", request)
			if f.ok(err); !bytes.Equal(reply, request) || !got.Equal(want) {
				t.Fatalf("%s echoed %d bytes under %v, want %v", to, len(reply), got, want)
			}
		}
		expect("a", span, span)
		expect("b", span, trace.SpanContext{})

		maxLevel = 2
		f.Stop("b")
		f.Restart("b")
		time.Sleep(5 * time.Second)
		f.ok(f.Host("a").FinishUpgrade(f.ctx))
		expect("b", span, span.WithRemote(true))
		expect("b", span.WithTraceFlags(0), span.WithTraceFlags(0).WithRemote(true))
		expect("b", trace.SpanContext{}, trace.SpanContext{})
	})
}
