package engine

import (
	"sync"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/transport"
)

// Recorder returns the engine's telemetry.
func (e *Engine) Recorder() *telemetry.Recorder { return e.recorder }

// noteFrame measures a frame from a peer, and stamps its requests and marks with
// the time of arrival. The caller holds p.mu.
func (e *Engine) noteFrame(p *peer, l *lane, f *codec.Frame) {
	now := e.recorder.Now()
	p.stats.Frame(l.lastSeen, f.Sequence)
	l.lastSeen = max(l.lastSeen, f.Sequence)
	if f.HasBeat {
		p.stats.Beat(f.Beat, now)
	}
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
	cargo := l.hold.Unload(b.number)
	l.mu.Unlock()
	l.carrier.Synced(cargo, b.records, began, ended)
}

func (w *worker) noteCampaign(m *member) {
	if c := m.Raft().Candidacy; c != m.candidacy {
		m.candidacy = c
		w.watch.Campaign(m.id, m)
	}
}

func (w *worker) noteEvent(e replica.Event) {
	if e.Kind == replica.LeaderChanged && e.Leader != 0 {
		w.watch.LeaderFound()
	}
	if e.Kind == replica.LeaderChanged || e.Kind == replica.MembershipChanged {
		w.watch.Configured(e.Shard, e.Leader, e.Config, e.Commit)
	}
}

// Activity calls done, on a worker, with the replicas that have lately served
// requests. If the engine stops first, done is never called.
func (e *Engine) Activity(done func([]telemetry.Activity)) {
	var mu sync.Mutex
	var all []telemetry.Activity
	left := len(e.workers)
	e.tellWorkers(func(w *worker) {
		mu.Lock()
		defer mu.Unlock()
		all = w.watch.AppendActivity(all)
		if left--; left == 0 {
			done(all)
		}
	})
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
		queued := p.lanes[transport.Control].bytes.Load() + p.lanes[transport.Log].bytes.Load()
		r.Peers = append(r.Peers, telemetry.PeerReading{ID: p.id, Live: p.live(), QueuedBytes: queued, Stats: &p.stats})
	}
	return r
}
