package explain

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/rafthost/raft-host/internal/base/units"
	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/shard"
)

const (
	maxFindings = 16
	// A cause is reported if it made one request take so many times as long as a slow one,
	severe = 4
	// or else if it came back so many times, and delayed this share of the requests meanwhile.
	leastRepeats, leastShare = 3, .01
	// A pause so many times as long as a slow request is reported though it caught no request.
	severePause = 10
)

// A Report says why requests were slow in some interval.
type Report struct {
	// Summary counts the slow requests, or says that there were none.
	Summary string `json:"summary"`
	// Findings are in the order of the time that they cost, worst first.
	Findings []Finding `json:"findings"`
	// Notes say which records were not to be had.
	Notes []string `json:"notes"`
	// Requests counts the reads and writes, and Slow those that took Threshold or longer.
	Requests  int64         `json:"requests"`
	Slow      int64         `json:"slow"`
	Threshold time.Duration `json:"threshold"`
}

// A Finding is one cause. The fields of host.Finding mirror these, and describe them.
type Finding struct {
	Text      string        `json:"text"`
	Advice    string        `json:"advice"`
	Cause     string        `json:"cause"`
	Stage     string        `json:"stage"`
	Host      string        `json:"host"`
	Shard     shard.ID      `json:"shard"`
	Neighbour shard.ID      `json:"neighbour"`
	Requests  int64         `json:"requests"`
	Worst     time.Duration `json:"worst"`
	Last      time.Time     `json:"last"`
	Trace     string        `json:"trace"`
}

// A tally is the requests with one cause.
type tally struct {
	// blame is that of the typical request: the record that stands for the most time.
	blame
	typical time.Duration
	worst   way

	requests, waiting int64
	delay             time.Duration
	span              journal.Interval
	shards            map[shard.ID]int64
}

func (t *tally) add(w way, b blame) {
	cost := w.Duration() * time.Duration(w.Count)
	if t.requests == 0 {
		t.span, t.shards = w.Interval, make(map[shard.ID]int64)
	}
	if t.requests == 0 || cost > t.typical {
		t.blame, t.typical = b, cost
	}
	if w.Duration() > t.worst.Duration() {
		t.worst = w
	}
	if w.Outcome == journal.Waiting {
		t.waiting += w.Count
	}
	t.requests, t.delay = t.requests+w.Count, t.delay+cost
	t.span = journal.Interval{Start: min(t.span.Start, w.Start), End: max(t.span.End, w.End)}
	t.shards[w.Shard] += w.Count
}

// victim returns the shard with the most slow requests, but for one.
func (t *tally) victim(except shard.ID) (id shard.ID) {
	for other, n := range t.shards {
		if other != except && cmp.Or(cmp.Compare(n, t.shards[id]), cmp.Compare(id, other)) > 0 {
			id = other
		}
	}
	return id
}

// Explain reports on the requests that ended in a window, or still wait. It leaves out those
// quicker than over, and so those that are quicker than the hosts keep.
func Explain(hosts []Host, window journal.Interval, over time.Duration) Report {
	q, r := newInquiry(hosts), Report{Findings: []Finding{}, Notes: []string{}, Threshold: over}
	asked := window
	for _, h := range q.hosts {
		if note := missing(h); note != "" {
			r.Notes = append(r.Notes, note)
		} else {
			r.Threshold, window.Start = max(r.Threshold, h.Records.Slow), max(window.Start, h.Records.Complete)
		}
	}
	if window.Start > asked.Start+journal.Instant(time.Second) {
		r.Notes = append(r.Notes, fmt.Sprintf("The hosts' records reach back only %s.", units.Period(window.Duration())))
	}
	r.Requests = q.requests(window)

	tallies := map[key]*tally{}
	var slowest time.Duration
	for _, h := range q.hosts {
		for _, request := range cmp.Or(h.Records, new(journal.Records)).Requests {
			if request.End < window.Start || request.Duration() < over {
				continue
			}
			w := q.follow(h, request)
			b := w.cause()
			if tallies[b.key()] == nil {
				tallies[b.key()] = new(tally)
			}
			tallies[b.key()].add(w, b)
			r.Slow, slowest = r.Slow+request.Count, max(slowest, request.Duration())
			if request.Outcome == journal.Waiting {
				r.Requests += request.Count
			}
		}
	}
	r.Requests = max(r.Requests, r.Slow) // a wait for a lock is not among the counts
	maps.DeleteFunc(tallies, func(_ key, t *tally) bool { return !q.standsOut(t, r.Threshold) })
	q.addIdlePauses(tallies, window, r.Threshold)

	ranked := slices.SortedFunc(maps.Values(tallies), func(a, b *tally) int {
		return cmp.Or(cmp.Compare(b.delay, a.delay), cmp.Compare(a.cause, b.cause), cmp.Compare(a.host.name(), b.host.name()), cmp.Compare(a.culprit, b.culprit))
	})
	for _, t := range ranked[:min(len(ranked), maxFindings)] {
		r.Findings = append(r.Findings, t.finding())
	}
	if more := len(ranked) - maxFindings; more > 0 {
		r.Notes = append(r.Notes, fmt.Sprintf("%s cost less time than these.", units.Count(int64(more), "more cause")))
	}
	r.Summary = r.summarize(window.Duration(), slowest)
	return r
}

func missing(h *witness) string {
	switch {
	case h.Records == nil && !h.Live:
		return fmt.Sprintf("Host %s is down or cut off, so its own requests and records are missing.", h.Name)
	case h.Version == "":
		return fmt.Sprintf("Host %s runs the first release, which keeps no records.", h.Name)
	case h.Records == nil:
		return fmt.Sprintf("Host %s did not answer, so its own requests and records are missing.", h.Name)
	case h.Records.Slow == 0:
		return fmt.Sprintf("Host %s is set to keep no records.", h.Name)
	}
	return ""
}

// requests counts those of the whole seconds that touch an interval.
func (q *inquiry) requests(i journal.Interval) (n int64) {
	for _, h := range q.hosts {
		for s := range h.seconds.during(i) {
			n += s.Latency.Count()
		}
	}
	return n
}

// standsOut tells a cause from the odd slow sync that any machine has.
func (q *inquiry) standsOut(t *tally, slow time.Duration) bool {
	worst := t.worst.Duration()
	return worst/severe >= slow || t.cause == Lock ||
		t.requests >= leastRepeats && t.span.Duration() >= leastRepeats*worst && float64(t.requests) >= leastShare*float64(q.requests(t.span))
}

// addIdlePauses adds the long pauses that fell between requests. Clients' requests waited
// for the host to read them, which it cannot see.
func (q *inquiry) addIdlePauses(tallies map[key]*tally, window journal.Interval, slow time.Duration) {
	for _, h := range q.hosts {
		for p := range h.pauses.during(window) {
			b := blame{cause: Pause, stage: "queue", host: h, evidence: p.Interval}
			if t := tallies[b.key()]; p.Duration()/severePause < slow || t != nil && (t.requests > 0 || t.delay > p.Duration()) {
				continue
			}
			for s := range h.seconds.during(p.Widen(time.Second)) {
				if s.Latency.Count() > 0 {
					tallies[b.key()] = &tally{blame: b, delay: p.Duration(), span: p.Interval}
				}
			}
		}
	}
}

func (r *Report) summarize(window, slowest time.Duration) string {
	period, all, threshold := units.Period(window), units.Count(r.Requests, "request"), units.Duration(r.Threshold)
	switch {
	case r.Threshold == 0:
		return "No host has records."
	case len(r.Findings) > 0:
		return fmt.Sprintf("In the last %s, %s of %s took %s or more.", period, units.Number(r.Slow), all, threshold)
	case r.Slow > 0:
		return fmt.Sprintf("Nothing stands out in the last %s: %s of %s took %s or more, and the slowest %s.", period, units.Number(r.Slow), all, threshold, units.Duration(slowest))
	case r.Requests == 0:
		return fmt.Sprintf("Nothing was slow in the last %s: there were no requests.", period)
	}
	return fmt.Sprintf("Nothing was slow in the last %s: none of %s took %s or more.", period, all, threshold)
}
