package explain

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/shard"
)

// answering returns hosts without their records, and a caller that serves those. Each host's
// clock is ahead by some time, and it takes half a second to read its records.
func answering(recorded []Host, ahead map[shard.HostID]time.Duration) ([]Host, Caller) {
	hosts := slices.Clone(recorded)
	for i := range hosts {
		hosts[i].Records = nil
	}
	return hosts, func(_ context.Context, to shard.HostID, _ string, request []byte) ([]byte, error) {
		return Answer(request, func(window journal.Interval, only Part) (r journal.Records) {
			if only != Clock {
				time.Sleep(500 * ms)
				all := recorded[to-1].Records
				r = journal.Records{Slow: all.Slow, Served: slices.Clone(all.Served), Syncs: slices.Clone(all.Syncs)}
				r.Requests = slices.DeleteFunc(slices.Clone(all.Requests), func(r journal.Request) bool { return r.End < window.Start || r.Start > window.End })
			}
			r.Now = time.Now().UnixNano()
			r.Shift(ahead[to])
			return r
		})
	}
}

func TestAHostThatAnswersSlowlyAndWhoseClockIsOffIsStillBlamed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(time.Unix(0, at(0, 20_000).End)))
		recorded, a, b, _ := slowQuorums()
		a.Requests, a.Served, b.Syncs = a.Requests[:1], a.Served[:1], []journal.Sync{{Interval: at(10_000, 10_195)}}
		for _, off := range []time.Duration{-time.Hour, -300 * ms, 300 * ms, time.Hour} {
			hosts, call := answering(recorded, map[shard.HostID]time.Duration{2: off})
			Gather(t.Context(), call, hosts, Query{Window: Last(time.Minute)})
			if f := Explain(hosts, Last(time.Minute), 0).Findings; len(f) != 1 || f[0].Cause != "disk" || f[0].Host != "b" {
				t.Errorf("with the clock of b off by %v: %+v", off, f)
			}
		}
	})
}

func TestATraceHasTheIDThatItsOwnHostGivesIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(time.Unix(0, at(0, 20_000).End)))
		recorded, a, _, _ := slowQuorums()
		hosts, call := answering(recorded, map[shard.HostID]time.Duration{1: time.Hour})
		Gather(t.Context(), call, hosts, Query{Window: Last(time.Minute)})
		id, _ := trace.TraceIDFromHex(Explain(hosts, Last(time.Minute), 0).Findings[0].Trace)
		if found, ok := GatherTrace(t.Context(), call, hosts, id); !ok || found.Spans[0].Interval != a.Requests[0].Interval {
			t.Errorf("found %+v", found)
		}
		a.Shift(time.Hour)
		if own := Traces(recorded, 1, a.Requests[:1])[0].ID; own != id {
			t.Errorf("the finding has the trace %v, and its host exports %v", id, own)
		}
	})
}

func TestRecordsThatCountNoRequestAreIgnored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(time.Unix(0, at(0, 20_000).End)))
		recorded, a, _, _ := slowQuorums()
		a.Requests = []journal.Request{{Interval: at(0, 900)}, {Interval: at(0, 900), Count: -1}, {Interval: at(900, 0), Count: 1, Lock: true}}
		hosts, call := answering(recorded, nil)
		Gather(t.Context(), call, hosts, Query{Window: Last(time.Minute)})
		if r := Explain(hosts, Last(time.Minute), 0); r.Slow != 0 || len(r.Findings) > 0 {
			t.Errorf("got %+v", r)
		}
	})
}

func TestHostsOfALargeClusterShareTheBoundOnRecords(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(time.Unix(0, at(0, 20_000).End)))
		recorded, a, _, _ := slowQuorums()
		recorded = append(recorded, make([]Host, 97)...)
		a.Requests = slices.Repeat(a.Requests, 200)
		for from := range int64(20_000) {
			a.Syncs = append(a.Syncs, journal.Sync{Interval: at(from, from+1)})
		}
		hosts, call := answering(recorded, nil)
		Gather(t.Context(), call, hosts, Query{Window: Last(time.Minute)})
		got, count := hosts[0].Records, int64(0)
		for _, r := range got.Requests {
			count += r.Count
		}
		if len(got.Requests) > allRequests/100 || count != 4000 {
			t.Errorf("%d records count %d requests", len(got.Requests), count)
		}
		if n := len(got.Syncs); n != allRecords/100 || got.Syncs[n-1] != a.Syncs[19_999] || got.Complete != got.Syncs[0].Start {
			t.Errorf("%d syncs, complete from %d", n, got.Complete)
		}
	})
}
