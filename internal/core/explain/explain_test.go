package explain

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/shard"
)

const ms = time.Millisecond

// at is an interval in milliseconds from a whole second.
func at(from, to int64) journal.Interval {
	const zero = 1e18
	return journal.Interval{Start: zero + from*1e6, End: zero + to*1e6}
}

// slowQuorums returns hosts a, b and c. Twenty writes to shard 7 were made on a, and each waited
// 200 ms for b, from 10 s on.
func slowQuorums() (hosts []Host, a, b, c *journal.Records) {
	for i, name := range []string{"a", "b", "c"} {
		hosts = append(hosts, Host{ID: shard.HostID(i + 1), Name: name, Live: true, Version: "v", Records: &journal.Records{Now: at(0, 20_000).End, Slow: 25 * ms}})
	}
	a = hosts[0].Records
	for from := int64(10_000); from < 14_000; from += 200 {
		a.Requests = append(a.Requests, journal.Request{Interval: at(from, from+200), Shard: 7, Leader: 1, Count: 1})
		a.Served = append(a.Served, journal.Served{Interval: at(from, from+200), Shard: 7, Quorum: 200 * ms, Sync: ms, Decider: 2})
	}
	return hosts, a, hosts[1].Records, hosts[2].Records
}

func slowTrips(r *journal.Records, peer shard.HostID, from int64) {
	for ; from < 14_000; from += 200 {
		r.RoundTrips = append(r.RoundTrips, journal.RoundTrip{Interval: at(from, from+190), Peer: peer})
	}
}

func syncs(r *journal.Records, from, to int64, s journal.Sync) {
	for ; from < to; from += 200 {
		s.Interval = at(from, from+195)
		r.Syncs = append(r.Syncs, s)
	}
}

func TestRecordsThatCoverTheSameWaitAreToldApart(t *testing.T) {
	flood := journal.Sync{Bytes: 4 << 20, Heaviest: 9, HeaviestBytes: 3 << 20}
	copied := []journal.Copy{{Interval: at(9_900, 14_000), Shard: 9, To: 3}}
	for _, c := range []struct {
		name, cause, host string
		record            func(a, b, c *journal.Records)
	}{
		{"nothing", "unknown", "b", func(_, _, _ *journal.Records) {}},
		{"a slow disk that the quorum did not wait for", "unknown", "b", func(_, _, c *journal.Records) { syncs(c, 0, 14_000, journal.Sync{}) }},
		{"large syncs", "flood", "b", func(_, b, _ *journal.Records) { syncs(b, 10_000, 14_000, flood) }},
		{"large syncs on a disk that is as slow with small ones", "disk", "b", func(_, b, _ *journal.Records) {
			syncs(b, 0, 10_000, journal.Sync{Bytes: 100})
			syncs(b, 10_000, 14_000, flood)
		}},
		{"a sync that lasted through a pause", "pause", "b", func(_, b, _ *journal.Records) {
			b.Syncs, b.Pauses = []journal.Sync{{Interval: at(9_990, 14_000)}}, []journal.Pause{{Interval: at(10_000, 13_990)}}
		}},
		{"syncs that are slow only during a copy", "copy", "b", func(_, b, _ *journal.Records) {
			syncs(b, 10_000, 14_000, journal.Sync{Bytes: 100})
			b.Copies = copied
		}},
		{"the leader's links", "link", "a", func(a, _, _ *journal.Records) { slowTrips(a, 2, 0); slowTrips(a, 3, 0) }},
		{"the follower's links", "link", "b", func(a, _, c *journal.Records) { slowTrips(a, 2, 0); slowTrips(c, 2, 0) }},
		{"a link that is slow only during a copy", "copy", "a", func(a, _, _ *journal.Records) { slowTrips(a, 2, 10_000); a.Copies = copied }},
		{"a link that was slow before the copy", "link", "b", func(a, _, _ *journal.Records) { slowTrips(a, 2, 0); a.Copies = copied }},
		{"a follower that the quorum needed and that was being sent the shard", "copy", "b", func(_, b, _ *journal.Records) {
			b.Copies = []journal.Copy{{Interval: at(10_000, 14_000), Shard: 7, To: 2}}
		}},
	} {
		hosts, a, b, other := slowQuorums()
		c.record(a, b, other)
		r := Explain(hosts, at(0, 20_000), 0)
		if len(r.Findings) != 1 || r.Findings[0].Cause != c.cause || r.Findings[0].Host != c.host || r.Findings[0].Requests != 20 {
			t.Errorf("%s: want %s on %s, got %+v", c.name, c.cause, c.host, r.Findings)
		}
	}
}

func TestAnOddSlowRequestIsCountedButIsNoFinding(t *testing.T) {
	hosts, a, _, _ := slowQuorums()
	a.Requests = []journal.Request{{Interval: at(1000, 1040), Shard: 7, Leader: 1, Count: 30}}
	if r := Explain(hosts, at(0, 20_000), 0); len(r.Findings) > 0 || r.Slow != 30 || r.Summary[:18] != "Nothing stands out" {
		t.Errorf("got %+v", r)
	}
	hosts, _, _, _ = slowQuorums()
	if r := Explain(hosts, at(0, 20_000), 201*ms); len(r.Findings) > 0 || r.Slow != 0 {
		t.Errorf("over 201 ms: %+v", r)
	}
}

func TestAnyTraceIDIsSafeAndOnlyAFindingsIsFound(t *testing.T) {
	hosts, _, _, _ := slowQuorums()
	id, _ := trace.TraceIDFromHex(Explain(hosts, at(0, 20_000), 0).Findings[0].Trace)
	if found, ok := findTrace(hosts, id); !ok || found.Spans[0].Duration() != 200*ms {
		t.Errorf("got %+v", found)
	}
	for _, i := range []int{3, 6, 13, 15} {
		other := id
		other[i] ^= 0x70
		if found, ok := findTrace(hosts, other); ok {
			t.Errorf("with byte %d changed: %+v", i, found)
		}
	}
}

func TestGatherCorrectsClocksBoundsRequestsAndAsksNoHostOfTheRelease(t *testing.T) {
	const ahead = journal.Instant(time.Hour)
	hosts := []Host{{ID: 1, Live: true, Version: "v"}, {ID: 2, Live: true}, {ID: 3, Version: "v"}, {ID: 4, Live: true, Version: "v"}}
	now := time.Now().UnixNano()
	Gather(t.Context(), func(_ context.Context, to shard.HostID, _ string, request []byte) ([]byte, error) {
		if to == 4 {
			return nil, errors.New("unreachable")
		} else if to != 1 {
			t.Errorf("host %d was asked", to)
		}
		return Answer(request, func(journal.Interval, Part) journal.Records {
			slow := journal.Request{Interval: journal.Interval{Start: now + ahead - 5e7, End: now + ahead}, Count: 1}
			return journal.Records{Now: time.Now().UnixNano() + ahead, Requests: slices.Repeat([]journal.Request{slow}, 30_000)}
		})
	}, hosts, Query{Window: Last(time.Minute)})

	var count int64
	for _, r := range hosts[0].Records.Requests {
		if count += r.Count; time.Duration(r.End-now).Abs() > time.Minute {
			t.Fatalf("a request ended %v from now", time.Duration(r.End-now))
		}
	}
	if count != 30_000 || len(hosts[0].Records.Requests) > maxRequests || hosts[3].Records != nil {
		t.Errorf("%d records count %d requests", len(hosts[0].Records.Requests), count)
	}
}

// BenchmarkExplain has every list of three hosts full.
func BenchmarkExplain(b *testing.B) {
	hosts, _, _, _ := slowQuorums()
	for _, h := range hosts {
		r := h.Records
		r.Requests, r.Served = nil, nil
		for i := range int64(1 << 15) {
			from, id := 9*i, shard.ID(i%48+1)
			r.Served = append(r.Served, journal.Served{Interval: at(from, from+300), Shard: id, Quorum: 200 * ms, Decider: h.ID%3 + 1})
			r.Syncs, r.Pauses = append(r.Syncs, journal.Sync{Interval: at(from, from+2)}), append(r.Pauses, journal.Pause{Interval: at(from+2, from+3)})
			if i%8 == 0 {
				r.Requests = append(r.Requests, journal.Request{Interval: at(from, from+300), Shard: id, Leader: h.ID, Count: 100})
			}
		}
	}
	for b.Loop() {
		Explain(hosts, at(0, 300_000), 0)
	}
}
