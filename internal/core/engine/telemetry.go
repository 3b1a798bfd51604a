package engine

import (
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/transport"
)

// The engine tells telemetry what happens at these points, and never acts on what it says:
//
//	a call is made and ends              Call.timing; ShardObserver.Stamp, Attempt and Ended
//	a replica gets or answers a request  ShardObserver.Serve and Replied
//	a message or a sync advances it      ShardObserver.Stepped and Progress
//	a turn begins or ends, or a tick     ShardObserver.BeginTurn, EndTurn and Tick
//	the log writes                       Recorder.BeginSync and EndSync
//	a sync or a frame carries requests   BatchTracer
//	a frame or a snapshot arrives, a campaign moves on, an event occurs: the hooks below

// Recorder returns the engine's telemetry.
func (e *Engine) Recorder() *telemetry.Recorder { return e.recorder }

// StartRecorder starts the goroutines of the engine's telemetry.
func (e *Engine) StartRecorder() (stop func()) { return e.recorder.Start(e.shared.Watchdog.Calls) }

// noteSlowCall keeps a call that is leaving its route.
func (w *worker) noteSlowCall(c *Call) {
	outcome := journal.Answered
	if c.Done() {
		outcome = journal.Abandoned
	}
	w.observer.Slow(w.describeCall(c, outcome))
}

func (w *worker) describeCall(c *Call, outcome journal.Outcome) telemetry.SlowCall {
	leader := c.route.leader
	if m := w.router.local(c.route); m != nil {
		leader = m.Leader()
	}
	return telemetry.SlowCall{
		Shard: c.shard, Op: c.op, Made: c.made, Leader: leader, Outcome: outcome, Timing: c.timing,
		// Only the worker changes the obstacle.
		Blocked: outcome != journal.Answered && c.target == 0 && c.obstacle != noObstacle,
	}
}

// FlushJournal has the workers bring the journal up to date, and then calls done with what
// they still have in hand. That includes the calls that wait only if withCalls is set, since
// finding them takes a look at each. If the engine stops first, done is never called.
func (e *Engine) FlushJournal(withCalls bool, done func(*telemetry.Unfinished)) {
	u := new(telemetry.Unfinished)
	e.askWorkers(func(w *worker) {
		if w.observer.Flush(u); !withCalls {
			return
		}
		for _, rt := range w.router.all {
			rt.each(func(c *Call) {
				if w.observer.Overdue(c.shard, c.op, c.made) {
					w.observer.Waiting(u, w.describeCall(c, journal.Waiting))
				}
			})
		}
	}, func() { done(u) })
}

// noteFrame measures a frame from a peer. The caller holds p.mu.
func (e *Engine) noteFrame(p *peer, l *lane, f *codec.Envelope) {
	now := e.recorder.Now()
	p.stats.Frame(l.lastSeen, f.Sequence)
	l.lastSeen = max(l.lastSeen, f.Sequence)
	if f.HasBeat {
		p.stats.Beat(f.Beat, now)
		e.recorder.Heard(p.id, f.Beat, now)
	}
}

// stampArrival gives a frame's requests and traced entries their time of arrival.
func stampArrival(f *codec.Frame, now telemetry.Instant) {
	for i := range f.Requests {
		f.Requests[i].Arrived = now
	}
	for i := range f.Messages {
		for j := range f.Messages[i].Traced {
			f.Messages[i].Traced[j].Arrived = now
		}
	}
}

// report comes after the workers have been told of the sync, so as not to delay them.
func (l *logWriter) report(b *batch, began, ended telemetry.Instant) {
	l.mu.Lock()
	requests := l.tracer.Take(b.number)
	l.mu.Unlock()
	l.tracer.Synced(requests, b.records, began, ended)
}

func (w *worker) noteCampaign(m *managedReplica, c raft.Candidacy) {
	if c != m.candidacy {
		m.candidacy = c
		w.observer.Campaign(m.id, m)
	}
}

func (w *worker) noteEvent(e replica.Event) {
	if e.Kind == replica.LeaderChanged && e.Leader != 0 {
		w.observer.LeaderFound()
	}
	if e.Kind == replica.LeaderChanged || e.Kind == replica.MembershipChanged {
		w.observer.Configured(e.Shard, e.Leader, e.Config, e.Commit)
	}
}

// Activity calls done, on a worker, with the replicas that have lately served
// requests. If the engine stops first, done is never called.
func (e *Engine) Activity(done func([]telemetry.Activity)) {
	var all []telemetry.Activity
	e.askWorkers(func(w *worker) {
		all = w.observer.AppendActivity(all)
	}, func() { done(all) })
}

// Reading returns the engine's metrics, but for the counts of replicas.
func (e *Engine) Reading() telemetry.Reading {
	u := e.Usage()
	r := telemetry.Reading{
		Queues: map[string]int64{
			"retained": u.Retained, "uncommitted": u.Uncommitted, "unapplied": u.Unapplied,
			"unsynced": u.Unsynced, "requests": u.Requests, "frames": u.Queued,
		},
		LogBytes: u.Log,
	}
	for _, p := range *e.peers.Load() {
		queued := p.lanes[transport.Control].bytes.Load() + p.lanes[transport.Log].bytes.Load() + p.lanes[transport.Bulk].bytes.Load()
		r.Peers = append(r.Peers, telemetry.PeerReading{ID: p.id, Live: p.live(), QueuedBytes: queued, Stats: &p.stats})
	}
	return r
}

// noteSnapshot begins the span of a snapshot's arrival, which end ends.
func (e *Engine) noteSnapshot(m *codec.Message) (end func(error)) {
	return e.recorder.SnapshotStep("snapshot.receive", m.Shard, telemetry.SnapshotTrace(m))
}
