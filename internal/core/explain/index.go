package explain

import (
	"cmp"
	"iter"
	"slices"
	"sort"
	"time"

	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/shard"
)

// A timeline finds the records that touch an interval.
type timeline[T journal.Record] struct {
	records []T // by start
	// reach is the latest end among the records up to each.
	reach []journal.Instant
}

func newTimeline[T journal.Record](records []T) timeline[T] {
	t := timeline[T]{slices.Clone(records), make([]journal.Instant, len(records))}
	slices.SortStableFunc(t.records, func(a, b T) int { return cmp.Compare(a.When().Start, b.When().Start) })
	var latest journal.Instant
	for i, r := range t.records {
		latest = max(latest, r.When().End)
		t.reach[i] = latest
	}
	return t
}

func (t *timeline[T]) during(i journal.Interval) iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for n := sort.Search(len(t.reach), func(n int) bool { return t.reach[n] >= i.Start }); n < len(t.records); n++ {
			r := &t.records[n]
			if when := (*r).When(); when.Start > i.End || when.End >= i.Start && !yield(r) {
				return
			}
		}
	}
}

// cover returns how much of an interval the records fill that keep accepts, and the one that
// fills the most. A nil keep accepts all.
func (t *timeline[T]) cover(i journal.Interval, keep func(*T) bool) (total time.Duration, most *T) {
	var longest time.Duration
	for r := range t.during(i) {
		if d := (*r).When().Overlap(i); d > 0 && (keep == nil || keep(r)) {
			if total += d; d > longest {
				longest, most = d, r
			}
		}
	}
	return total, most
}

// A witness is a host with its records ready to search. They are empty if it gave none.
type witness struct {
	Host
	seconds    timeline[journal.Second]
	served     timeline[journal.Served]
	syncs      timeline[journal.Sync]
	pauses     timeline[journal.Pause]
	calls      timeline[journal.Call]
	roundTrips map[shard.HostID]timeline[journal.RoundTrip] // by peer
	silences   timeline[journal.Silence]
	elections  timeline[journal.Election]
	copies     timeline[journal.Copy]
}

// An inquiry is the records of all hosts. It is for one goroutine.
type inquiry struct {
	hosts []*witness
	// Many requests ask the same of the same second.
	loads map[journal.Instant]*load
	links map[linkAt]*linkState
}

func newInquiry(hosts []Host) *inquiry {
	q := &inquiry{loads: make(map[journal.Instant]*load), links: make(map[linkAt]*linkState)}
	for _, h := range hosts {
		r := cmp.Or(h.Records, new(journal.Records))
		q.hosts = append(q.hosts, &witness{
			h, newTimeline(r.Seconds), newTimeline(r.Served), newTimeline(r.Syncs), newTimeline(r.Pauses), newTimeline(r.Calls),
			byPeer(r.RoundTrips), newTimeline(r.Silences), newTimeline(r.Elections), newTimeline(r.Copies),
		})
	}
	return q
}

func byPeer(trips []journal.RoundTrip) map[shard.HostID]timeline[journal.RoundTrip] {
	lists := map[shard.HostID][]journal.RoundTrip{}
	for _, t := range trips {
		lists[t.Peer] = append(lists[t.Peer], t)
	}
	timelines := make(map[shard.HostID]timeline[journal.RoundTrip], len(lists))
	for peer, list := range lists {
		timelines[peer] = newTimeline(list)
	}
	return timelines
}

// host returns nil for one that is not a member.
func (q *inquiry) host(id shard.HostID) *witness {
	if i := slices.IndexFunc(q.hosts, func(h *witness) bool { return h.ID == id }); i >= 0 {
		return q.hosts[i]
	}
	return nil
}

func (h *witness) name() string {
	if h == nil {
		return ""
	}
	return h.Name
}

func (h *witness) paused(i journal.Interval) time.Duration {
	total, _ := h.pauses.cover(i, nil)
	return total
}

// secondAround returns the whole second that holds the middle of an interval.
func secondAround(i journal.Interval) journal.Interval {
	middle := i.Start + (i.End-i.Start)/2
	start := middle - middle%journal.Instant(time.Second)
	return journal.Interval{Start: start, End: start + journal.Instant(time.Second)}
}
