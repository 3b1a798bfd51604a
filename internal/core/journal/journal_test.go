package journal

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/rafthost/raft-host/shard"
)

const ms = Instant(time.Millisecond)

func TestQuantilesAreWithinAQuarter(t *testing.T) {
	for d := 100 * time.Microsecond; d < time.Minute; d += d / 7 {
		var h Histogram
		if h.Add(d); (h.Quantile(.5) - d).Abs() > d/4 {
			t.Errorf("%v came back as %v", d, h.Quantile(.5))
		}
	}
	var h Histogram
	h.Add(-time.Hour)
	if h.Add(time.Hour); h.Count() != 2 {
		t.Errorf("counted %d of 2", h.Count())
	}
}

func TestAFloodOfSlowRequestsIsCountedInBoundedRoomAndKeepsItsOutlier(t *testing.T) {
	const ticks, each = 100, 10_000
	j, now := New(25*time.Millisecond, time.Second), 1000_000*ms
	var b Batch
	for tick := range ticks {
		now += 100 * ms
		for i := range each {
			took := 30*ms + rand.Int64N(90*ms)
			if tick == 50 && i == each-1 {
				took = 3000 * ms
			}
			b.Requests.Add(Request{Interval: Interval{now - took, now}, Shard: shard.ID(rand.Uint64()), Count: 1})
		}
		j.Add(&b, now)
	}
	var counted, outliers int64
	kept := j.Read(Interval{0, now}, now).Requests
	for _, r := range kept {
		if counted += r.Count; r.Duration() > time.Second {
			outliers += r.Count
		}
	}
	if counted != ticks*each || outliers != 1 || len(kept) > 20*ticks {
		t.Errorf("%d records count %d requests and %d outliers", len(kept), counted, outliers)
	}
}

func TestAListThatOverflowsSaysFromWhenItIsComplete(t *testing.T) {
	j, start := New(25*time.Millisecond, time.Second), 1000_000*ms
	now := start
	for range maxRecords + 10 {
		j.AddSync(Sync{Interval: Interval{now, now + 10*ms}})
		now += 10 * ms
	}
	if r := j.Read(Interval{0, now}, now); len(r.Syncs) != maxRecords || r.Complete != start+100*ms {
		t.Errorf("%d syncs, complete from %v after the start", len(r.Syncs), time.Duration(r.Complete-start))
	}
	now += Instant(Retention) + ms
	if j.Expire(now); len(j.Read(Interval{0, now}, now).Syncs) != 0 {
		t.Error("old syncs were kept")
	}
}
