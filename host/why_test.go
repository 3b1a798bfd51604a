package host_test

import (
	"context"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/host/hosttest"
	"github.com/rafthost/raft-host/internal/lockwait"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

// settled is observe, from a time at which a leads every shard and nothing is slow.
func settled(t *testing.T, shards int, test func(*testing.T, *observed)) {
	observe(t, shards, func(t *testing.T, o *observed) {
		for id := range shard.ID(shards) {
			o.check(o.Host("a").Shard(id+1).TransferLeadership(t.Context(), o.Host("a").ID()))
		}
		time.Sleep(time.Minute)
		test(t, o)
	})
}

func (o *observed) write(via string, id shard.ID) {
	if _, err := o.Host(via).Shard(id).Write(o.t.Context(), nil); err != nil {
		o.t.Error(err)
	}
}

// expectCause asks a host that has no replica, and compares the fields that are set.
func (o *observed) expectCause(want host.Finding) host.Finding {
	o.t.Helper()
	e, err := o.Host("d").Why(o.t.Context(), time.Minute)
	if o.check(err); len(e.Findings) != 1 {
		o.t.Fatalf("the explanation is %+v", e)
	}
	f := e.Findings[0]
	if f.Cause != want.Cause || f.Host != want.Host || f.Shard != want.Shard || f.Requests != want.Requests || !strings.Contains(f.Text, want.Text) || f.Advice == "" {
		o.t.Errorf("the finding is %+v, want %+v", f, want)
	}
	return f
}

func (o *observed) slowApply(slow shard.ID, d time.Duration) {
	o.machines.OnApply(func(id shard.ID) error {
		if id == slow {
			time.Sleep(d)
		}
		return nil
	})
}

func TestWhySaysSoWhenNothingIsWrong(t *testing.T) {
	settled(t, 2, func(t *testing.T, o *observed) {
		for range 1500 {
			o.write("b", 1)
		}
		e, err := o.Host("c").Why(t.Context(), time.Minute)
		if want := "Nothing was slow in the last 1 minute: none of 1,500 requests took 25 ms or more."; err != nil || e.Summary != want || len(e.Findings)+len(e.Notes) > 0 {
			t.Errorf("got %+v, %v", e, err)
		}
		if _, err := o.Host("c").Why(t.Context(), 0); err == nil {
			t.Error("no time at all was accepted")
		}
	})
}

func TestASlowRequestThatWasNotSampledIsExplainedAndExported(t *testing.T) {
	settled(t, 2, func(t *testing.T, o *observed) {
		o.slowApply(2, 300*time.Millisecond)
		o.write("b", 1)
		o.write("b", 2)
		f := o.expectCause(host.Finding{Cause: "state_machine", Host: "a", Shard: 2, Requests: 1, Text: "the longest in Apply"})
		spans := o.ended(func(s sdktrace.ReadOnlySpan) bool { return s.SpanContext().TraceID().String() == f.Trace })
		expectTree(t, spans, " > write@b", "write > queue@a", "write > quorum@a", "write > apply@a", "apply > state_machine@a")
		if n := o.series("b")["raft_host.slow_requests "]; n != 1 {
			t.Errorf("%d slow requests were counted", n)
		}

		time.Sleep(11 * time.Minute)
		if e, err := o.Host("d").Why(t.Context(), time.Hour); err != nil || len(e.Findings) > 0 || len(e.Notes) != 1 {
			t.Errorf("much later: %+v, %v", e, err)
		}
	})
}

func TestEverySlowRequestIsCountedHoweverManyThereAre(t *testing.T) {
	const shards, each = 40, 500
	settled(t, shards, func(t *testing.T, o *observed) {
		o.slowApply(7, 200*time.Millisecond)
		var writers sync.WaitGroup
		for id := range shard.ID(shards) {
			writers.Go(func() {
				if _, err := o.Host("a").Shard(id+1).WriteBatch(t.Context(), make([][]byte, each)); err != nil {
					t.Error(err)
				}
			})
		}
		writers.Wait()
		o.expectCause(host.Finding{Cause: "state_machine", Host: "a", Shard: 7, Requests: each})
	})
}

func TestWhyCountsRequestsThatStillWait(t *testing.T) {
	settled(t, 1, func(t *testing.T, o *observed) {
		o.slowApply(1, 2*time.Second)
		pending := o.Host("b").Shard(1).Submit(t.Context(), nil)
		time.Sleep(time.Second)
		o.expectCause(host.Finding{Cause: "state_machine", Host: "a", Shard: 1, Requests: 1, Text: "Still waiting: 1."})
		_, err := pending.Wait()
		o.check(err)
		time.Sleep(5 * time.Second) // for the followers
	})
}

func TestWhyBlamesTheDeadHostForAnElectionAndForALostQuorum(t *testing.T) {
	settled(t, 1, func(t *testing.T, o *observed) {
		o.Crash("a")
		o.write("b", 1)
		o.expectCause(host.Finding{Cause: "election", Host: "a", Shard: 1, Requests: 1, Text: "needed an election"})

		time.Sleep(2 * time.Minute)
		o.Crash("c")
		ctx, cancel := context.WithTimeout(t.Context(), 4*time.Second)
		defer cancel()
		if _, err := o.Host("b").Shard(1).Write(ctx, nil); err == nil {
			t.Fatal("a write needed no quorum")
		}
		time.Sleep(time.Second)
		o.expectCause(host.Finding{Cause: "election", Host: "c", Shard: 1, Requests: 1, Text: "or a quorum"})
	})
}

func TestWhyBlamesALeaderThatIsCutOffThoughItHearsNobody(t *testing.T) {
	settled(t, 1, func(t *testing.T, o *observed) {
		o.Partition("a")
		pending := o.Host("a").Shard(1).Submit(t.Context(), nil)
		time.Sleep(4 * time.Second)
		o.HealAll()
		_, err := pending.Wait()
		o.check(err)
		time.Sleep(5 * time.Second)
		o.expectCause(host.Finding{Cause: "election", Host: "a", Shard: 1, Requests: 1})
	})
}

func TestWhyReportsWaitsForLocks(t *testing.T) {
	settled(t, 2, func(t *testing.T, o *observed) {
		o.write("b", 2)
		for _, waited := range []time.Duration{time.Millisecond, 40 * time.Millisecond, 90 * time.Millisecond} {
			lockwait.Record(o.Host("b").ID(), 2, waited)
		}
		f := o.expectCause(host.Finding{Cause: "lock", Host: "a", Shard: 2, Requests: 2, Text: "waited for a lock in shard 2"})
		if f.Stage != "lock" || f.Worst != 90*time.Millisecond {
			t.Errorf("the finding is %+v", f)
		}
	})
}

func TestWhyNeedsNoProviderAndCanBeTurnedOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := &observed{t: t}
		o.Cluster = hosttest.New(t, hosttest.Config{Hosts: []string{"a", "d"}, Machines: o.machines.Factories(), Configure: func(c *host.Config) {
			if c.Name == "d" {
				c.SlowRequest = -1
			}
		}})
		o.check(o.Host("a").Create(t.Context(), host.Spec{ID: 1, Kind: testmachine.Memory, Voters: o.IDs("a")}))
		o.write("d", 1)
		o.slowApply(1, 150*time.Millisecond)
		o.write("a", 1)
		o.write("d", 1)
		o.expectCause(host.Finding{Cause: "state_machine", Host: "a", Shard: 1, Requests: 1})
		if e, _ := o.Host("a").Why(t.Context(), time.Minute); len(e.Notes) != 1 || !strings.Contains(e.Notes[0], "Host d is set to keep no records") {
			t.Errorf("the notes are %q", e.Notes)
		}
	})
}

func TestEverySampledTraceHasItsStagesUnlessALimitIsSet(t *testing.T) {
	const writes = 100
	for limit, want := range map[int]int{0: writes, 3: 3} {
		synctest.Test(t, func(t *testing.T) {
			o, spans := &observed{t: t}, tracetest.NewSpanRecorder()
			o.Cluster = hosttest.New(t, hosttest.Config{Hosts: []string{"a"}, Machines: o.machines.Factories(), Configure: func(c *host.Config) {
				c.TracerProvider = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
				c.Sample, c.DetailedTraces = func(id shard.ID) bool { return id == 1 }, limit
			}})
			o.check(o.Host("a").Create(t.Context(), host.Spec{ID: 1, Kind: testmachine.Memory, Voters: o.IDs("a")}))
			time.Sleep(time.Minute)
			for range writes {
				o.write("a", 1)
			}
			time.Sleep(time.Second)
			detailed := 0
			for _, s := range spans.Ended() {
				if s.Name() == "apply" {
					detailed++
				}
			}
			if detailed != want {
				t.Errorf("with DetailedTraces %d, %d of %d traces have their stages", limit, detailed, writes)
			}
		})
	}
}
