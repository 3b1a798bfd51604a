package host

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/core/explain"
	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/internal/lockwait"
	"github.com/rafthost/raft-host/shard"
)

// An Explanation says why a cluster's requests were slow.
type Explanation struct {
	// Summary is a sentence that counts the slow requests, or says that there were none.
	Summary string
	// Findings are the causes, by the time that they cost, worst first. There are none if
	// nothing was wrong.
	Findings []Finding
	// Notes are sentences that say whose records were not to be had.
	Notes []string
}

// A Finding is one cause of slow requests.
type Finding struct {
	// Text says what was wrong, and Advice what to do about it.
	Text, Advice string
	// Cause is "disk", "link", "flood", "state_machine", "hot_shard", "election", "copy",
	// "pause", "lock" or "unknown". Later releases may add more.
	Cause string
	// Stage is the name of the span in which the requests waited.
	Stage string
	// Host is the name of the host at fault, which need not be the one that waited.
	Host string
	// Shard is the shard at fault, or else the one with the most slow requests.
	// Neighbour is the shard at fault for a flood, and otherwise zero.
	Shard, Neighbour shard.ID
	// Requests is how many it delayed, and Worst the latency of the slowest.
	Requests int64
	Worst    time.Duration
	// Last is when the last of them ended.
	Last time.Time
	// Trace is the ID of the slowest one's trace, or empty if no request was caught.
	Trace string
}

// Why says why requests on any of the cluster's hosts were slow, in the last ten minutes
// or less. Every host keeps the requests that take [Config.SlowRequest] or longer, so it
// needs no provider and no sampling. It needs no quorum either, and wakes no shard.
func (h *Host) Why(ctx context.Context, since time.Duration) (Explanation, error) {
	if since <= 0 {
		return Explanation{}, errors.New("the time to look back over must be positive")
	}
	window := explain.Last(since)
	hosts := h.gatherJournals(ctx, explain.Query{Window: window})
	if err := cmp.Or(ctx.Err(), h.engine.Err()); err != nil {
		return Explanation{}, err
	}
	report := explain.Explain(hosts, window, 0)
	e := Explanation{Summary: report.Summary, Notes: report.Notes}
	for _, f := range report.Findings {
		e.Findings = append(e.Findings, Finding(f))
	}
	return e, nil
}

func (h *Host) gatherJournals(ctx context.Context, q explain.Query) (hosts []explain.Host) {
	for _, m := range h.Members() {
		if !m.Removed {
			hosts = append(hosts, explain.Host{ID: m.ID, Name: m.Name, Live: m.Live || m.ID == h.ID(), Version: m.Version})
		}
	}
	explain.Gather(ctx, h.Call, hosts, q)
	return hosts
}

// flushTimeout bounds the wait for the workers, which may be what is slow.
const flushTimeout = 500 * time.Millisecond

func (h *Host) serveJournal(ctx context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	return explain.Answer(request, func(window journal.Interval, only explain.Part) journal.Records {
		recorder := h.engine.Recorder()
		if only == explain.Clock {
			return journal.Records{Now: recorder.Now()}
		}
		if j := recorder.Journal(); j != nil && only == explain.Counts {
			return journal.Records{Now: recorder.Now(), Slow: h.config.SlowRequest, Seconds: j.Seconds(window)}
		}
		flushed := make(chan *telemetry.Unfinished, 1)
		h.engine.FlushJournal(only != explain.Causes, func(u *telemetry.Unfinished) { flushed <- u })
		ctx, cancel := context.WithTimeout(ctx, flushTimeout)
		defer cancel()
		select {
		case u := <-flushed:
			return recorder.Records(window, u)
		case <-ctx.Done():
			return recorder.Records(window, new(telemetry.Unfinished))
		}
	})
}

// startTelemetry returns a function to call once the engine has stopped.
func (h *Host) startTelemetry() (stop func()) {
	var exporting sync.WaitGroup
	if j := h.engine.Recorder().Journal(); j != nil && h.config.TracerProvider != nil {
		exporting.Go(func() { h.exportSlowRequests(h.engine.Context(), j) })
	}
	stopRecorder := h.engine.StartRecorder()
	return func() {
		h.unregisterLockWaits()
		exporting.Wait()
		stopRecorder()
	}
}

func (h *Host) openJournal() {
	h.Handle(explain.CallName, h.serveJournal)
	h.unregisterLockWaits = lockwait.Register(h.ID(), h.engine.Recorder().LockWaited)
}

const (
	// Each round of exports asks every host, so rounds are further apart in a large cluster.
	exportPause, exportPausePerHost = 2 * time.Second, 250 * time.Millisecond
	// exportsPerRound bounds the traces of a round.
	exportsPerRound = 16
)

// exportSlowRequests gives the provider the traces of this host's slowest requests, a little
// after they have ended.
func (h *Host) exportSlowRequests(ctx context.Context, j *journal.Journal) {
	done := time.Now().UnixNano()
	for backoff.Sleep(ctx, max(exportPause, exportPausePerHost*time.Duration(len(h.mesh.Members())))) {
		// The workers hand their requests over at each tick.
		ended := journal.Interval{Start: done, End: max(done, time.Now().Add(-3*h.heartbeat()).UnixNano())}
		done = ended.End
		slow := slices.DeleteFunc(j.Requests(ended), func(r journal.Request) bool { return r.Traced || r.End <= ended.Start || r.End > ended.End })
		if len(slow) == 0 {
			continue
		}
		slices.SortFunc(slow, func(a, b journal.Request) int { return cmp.Compare(b.Duration(), a.Duration()) })
		window := journal.Interval{Start: ended.Start - journal.Instant(slow[0].Duration()), End: ended.End}
		hosts := h.gatherJournals(ctx, explain.Query{Window: window, Only: explain.Causes})
		for _, t := range explain.Traces(hosts, h.ID(), slow[:min(len(slow), exportsPerRound)]) {
			h.engine.Recorder().Export(t)
		}
	}
}
