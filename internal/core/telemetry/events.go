package telemetry

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/journal"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// admitsEvent reports whether an election, a change or a snapshot is traced. One
// that a caller's trace led to always is.
func (r *Recorder) admitsEvent(parent *codec.Trace) bool {
	return r.tracer != nil && (sampled(parent) || r.events.AllowN(r.clock(), 1))
}

// An election lasts for as long as a replica campaigns, through any number of rounds.
type election struct {
	began, voting Instant
	// preVoted is false if a leader ordered the election.
	preVoted bool
}

// Campaign must be told whenever a replica's [raft.Candidacy] changes.
func (o *ShardObserver) Campaign(id shard.ID, n Replica) {
	r, e := o.recorder, o.elections[id]
	now := r.Now()
	if e == nil {
		e = &election{began: now}
		o.elections[id] = e
	}
	switch n.Raft().Candidacy {
	case raft.PreVoting:
		e.preVoted = true
		return
	case raft.Voting:
		e.voting = now
		return
	}
	delete(o.elections, id)
	outcome, term := "lost", n.Raft().Term
	if n.Raft().Leading {
		if outcome = "won"; r.journal != nil && id != Directory {
			o.batch.AddElection(journal.Election{Interval: journal.Interval{Start: e.began, End: now}, Shard: id})
		}
	}
	r.later(func() {
		if r.meters != nil {
			r.meters.elections.Add(context.Background(), 1, metric.WithAttributes(attribute.String("outcome", outcome)))
		}
		if !r.admitsEvent(nil) {
			return
		}
		ctx, span := r.start(context.Background(), "election", e.began, nil, shardAttr(id), KeyTerm.Int64(int64(term)), KeyOutcome.String(outcome))
		if e.preVoted {
			r.child(ctx, "election.prevote", e.began, cmp.Or(e.voting, now), nil)
		}
		if e.voting != 0 {
			r.child(ctx, "election.vote", e.voting, now, nil)
		}
		span.End(at(now))
		r.log(ctx, slog.LevelDebug, "election ended", slog.Uint64("shard", uint64(id)), slog.String("outcome", outcome))
	})
}

// A change is one leader's part in a reconfiguration.
type change struct {
	// trace is the request's until the change has begun, and then the span's.
	trace *codec.Trace
	span  trace.Span
	begun bool
	phase shard.Phase
	since Instant
}

// The last phase lasts until the final configuration has committed.
var phaseNames = [...]string{shard.CatchUp: "reconfigure.catch_up", shard.Joint: "reconfigure.joint", shard.Stable: "reconfigure.final"}

func (o *ShardObserver) requestChange(id shard.ID, t *codec.Trace) {
	if c := o.changes[id]; c == nil || !c.begun {
		o.changes[id] = &change{trace: t, since: o.recorder.Now()}
	}
}

// expireChanges forgets the requests that were refused, or had nothing to change.
func (o *ShardObserver) expireChanges(now Instant) {
	maps.DeleteFunc(o.changes, func(_ shard.ID, c *change) bool { return !c.begun && between(c.since, now) > time.Second })
}

// ChangeTrace returns the context of a shard's reconfiguration, if it is traced.
func (o *ShardObserver) ChangeTrace(id shard.ID) *codec.Trace {
	if c := o.changes[id]; c != nil && c.span != nil {
		return c.trace
	}
	return nil
}

// LeaderFound counts a replica's learning of a new leader.
func (o *ShardObserver) LeaderFound() { o.recorder.leaderChanges.Add(1) }

// Configured must be told whenever a replica's leader or configuration changes.
func (o *ShardObserver) Configured(id shard.ID, leader shard.HostID, config *raft.Config, commit uint64) {
	r, c := o.recorder, o.changes[id]
	leading, done := leader == r.self, config.Phase == shard.Stable && config.Index <= commit
	if c == nil || !c.begun {
		if leading && config.Phase != shard.Stable {
			if o.changes[id] = r.beginChange(id, c, config.Membership(commit)); id != Directory {
				o.batch.Moves++
			}
		}
		return
	}
	now, over := r.Now(), done || !leading
	if config.Phase == c.phase && !over {
		return
	}
	if over {
		delete(o.changes, id)
	}
	ended := *c
	if c.phase, c.since = config.Phase, now; c.span == nil {
		return
	}
	r.later(func() {
		ctx := within(ended.trace)
		r.child(ctx, phaseNames[ended.phase], ended.since, now, nil)
		if !over {
			return
		}
		outcome := "handed_over"
		if done {
			outcome = "done"
		}
		ended.span.SetAttributes(KeyOutcome.String(outcome), KeyVoters.StringSlice(r.namesOf(config.Membership(commit).Voters)))
		ended.span.End(at(now))
		r.log(ctx, slog.LevelInfo, "reconfiguration ended", slog.Uint64("shard", uint64(id)), slog.String("outcome", outcome))
	})
}

// beginChange starts its span at once, since snapshots need it as their parent.
func (r *Recorder) beginChange(id shard.ID, request *change, m shard.Membership) *change {
	c := &change{begun: true, phase: m.Phase, since: r.Now()}
	if request != nil {
		c.trace = request.trace
	}
	if r.admitsEvent(c.trace) {
		_, span := r.tracer.Start(within(c.trace), "reconfigure", at(c.since), trace.WithAttributes(shardAttr(id)))
		c.span, c.trace = span, Encode(span.SpanContext())
		r.later(func() {
			span.SetAttributes(KeyHost.String(r.name(r.self)), KeyTarget.StringSlice(r.namesOf(m.Target.Voters)))
		})
	}
	return c
}

func (r *Recorder) namesOf(hosts []shard.HostID) []string {
	names := make([]string, len(hosts))
	for i, h := range hosts {
		names[i] = r.name(h)
	}
	return names
}

// SendSnapshot begins a snapshot's trace, and marks the message with it. The
// function that it returns ends it. Neither is for a worker.
func (r *Recorder) SendSnapshot(m *codec.Message, parent *codec.Trace) (end func(bytes int64, err error)) {
	copied := r.beginCopy(m.Shard, m.To.Host)
	if !r.admitsEvent(parent) {
		return func(int64, error) { copied() }
	}
	ctx, span := r.start(within(parent), "snapshot.send", r.Now(), nil, shardAttr(m.Shard), KeyPeer.String(r.name(m.To.Host)))
	m.Traced = []codec.TracedEntry{{Trace: *Encode(span.SpanContext())}}
	id := m.Shard
	return func(bytes int64, err error) {
		copied()
		span.SetAttributes(KeyBytes.Int64(bytes))
		finish(span, r.Now(), err)
		r.log(ctx, slog.LevelDebug, "snapshot ended", slog.Uint64("shard", uint64(id)), slog.Int64("bytes", bytes), slog.Any("error", err))
	}
}

// SnapshotTrace returns the context that came with a snapshot, or nil.
func SnapshotTrace(m *codec.Message) *codec.Trace {
	if len(m.Traced) == 0 {
		return nil
	}
	return &m.Traced[0].Trace
}

// SnapshotStep begins "snapshot.receive" or "snapshot.restore" on the receiving
// host. The function that it returns ends it.
func (r *Recorder) SnapshotStep(name string, id shard.ID, parent *codec.Trace) (end func(error)) {
	ctx, copied := within(parent), r.beginCopy(id, r.self)
	if !r.traces(ctx) {
		return func(error) { copied() }
	}
	_, span := r.start(ctx, name, r.Now(), nil, shardAttr(id))
	return func(err error) {
		copied()
		finish(span, r.Now(), err)
	}
}
