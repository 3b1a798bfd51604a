package observe

import (
	"context"
	"strconv"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/core/explain"
	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/internal/operator/insight"
)

const (
	historySeconds = 300
	// rateSeconds is the time over which a host's rate is taken.
	rateSeconds = 5
	// countsDelay is how long the workers take to hand in the counts of a second.
	countsDelay = 200 * time.Millisecond
)

// journals asks every host for its records, or only this one.
func (g *Gatherer) journals(ctx context.Context, q explain.Query, onlyOwn bool) []explain.Host {
	hosts := g.members(onlyOwn)
	explain.Gather(ctx, g.host.Call, hosts, q)
	return hosts
}

func (g *Gatherer) members(onlyOwn bool) (hosts []explain.Host) {
	for _, m := range g.host.Members() {
		if own := m.ID == g.host.ID(); !m.Removed && (own || !onlyOwn) {
			hosts = append(hosts, explain.Host{ID: m.ID, Name: m.Name, Live: m.Live || own, Version: m.Version})
		}
	}
	return hosts
}

// Why explains the requests since a time that took over a length of time, which may be zero.
// Callers take turns, which bounds what any number of them can cost.
func (g *Gatherer) Why(ctx context.Context, since time.Time, over time.Duration) (explain.Report, error) {
	return inTurn(ctx, g.explaining, func() (explain.Report, error) {
		window := explain.Last(time.Since(since))
		hosts := g.journals(ctx, explain.Query{Window: window}, false)
		return explain.Explain(hosts, window, over), ctx.Err()
	})
}

// RecentWhy is Why for the last [insight.WhySince], and may be a few seconds old. The result must
// not be changed.
func (g *Gatherer) RecentWhy(ctx context.Context) (*explain.Report, error) {
	return g.why.get(ctx, func() (*explain.Report, error) {
		since, err := insight.ParseSince(insight.WhySince, time.Now())
		if err != nil {
			return nil, err
		}
		report, err := g.Why(ctx, since, 0)
		return &report, err
	})
}

// slowTrace puts a slow request's trace together from the journals, if the ID is of one.
func (g *Gatherer) slowTrace(ctx context.Context, id trace.TraceID) (w insight.Waterfall, err error) {
	if !explain.IsSlowTrace(id) {
		return w, nil
	}
	return inTurn(ctx, g.explaining, func() (insight.Waterfall, error) {
		t, found := explain.GatherTrace(ctx, g.host.Call, g.members(false), id)
		if !found {
			return w, ctx.Err()
		}
		spans := make([]insight.Span, len(t.Spans))
		for i, s := range t.Spans {
			spans[i] = insight.Span{
				ID: strconv.Itoa(i), Parent: strconv.Itoa(s.Parent), Name: s.Name, Host: s.Host, Peer: s.Peer, Decider: s.Decider,
				Start: time.Unix(0, s.Start), Duration: s.Duration(), Shard: uint64(s.Shard), Error: s.Error,
			}
		}
		w = insight.Build(id.String(), spans)
		w.Findings = append([]string{t.Text}, w.Findings...)
		return w, nil
	})
}

// lastSeconds returns the latest whole seconds whose counts are in.
func lastSeconds(n int) journal.Interval {
	end := time.Now().Add(-countsDelay).Truncate(time.Second)
	return journal.Interval{Start: end.Add(-time.Duration(n) * time.Second).UnixNano(), End: end.UnixNano()}
}

// History gathers the cluster's last minutes. The result must not be changed.
func (g *Gatherer) History(ctx context.Context) (*insight.History, error) {
	return g.history.get(ctx, func() (*insight.History, error) {
		window := lastSeconds(historySeconds)
		history := &insight.History{Start: time.Unix(0, window.Start), Seconds: make([]insight.Second, historySeconds)}
		latencies := make([]journal.Histogram, historySeconds)
		for _, h := range g.journals(ctx, explain.Query{Window: window, Only: explain.Counts}, false) {
			if h.Records == nil || h.Records.Slow == 0 {
				history.Missing = append(history.Missing, h.Name)
				continue
			}
			for _, s := range h.Records.Seconds {
				// A host's seconds may have been moved to correct its clock.
				if middle := s.Start + journal.Instant(time.Second/2); middle >= window.Start && middle < window.End {
					i := (middle - window.Start) / journal.Instant(time.Second)
					latencies[i].Merge(&s.Latency)
					history.Seconds[i].Elections += s.Elections
					history.Seconds[i].Moves += s.Moves
				}
			}
		}
		for i := range history.Seconds {
			s, l := &history.Seconds[i], &latencies[i]
			s.Requests, s.P50, s.P99 = l.Count(), l.Quantile(.5), l.Quantile(.99)
		}
		return history, ctx.Err()
	})
}

// rate returns this host's requests in a second, unless it keeps no journal.
func (g *Gatherer) rate(ctx context.Context) (rate float64, known bool) {
	window := lastSeconds(rateSeconds)
	for _, h := range g.journals(ctx, explain.Query{Window: window, Only: explain.Counts}, true) {
		if known = h.Records != nil && h.Records.Slow != 0; known {
			for _, s := range h.Records.Seconds {
				if s.Overlap(window) > 0 {
					rate += float64(s.Latency.Count()) / rateSeconds
				}
			}
		}
	}
	return rate, known
}
