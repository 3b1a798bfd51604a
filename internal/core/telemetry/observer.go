package telemetry

import (
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

const (
	// maxStopwatches bounds the requests that a worker follows at once, and maxTraced
	// those of one shard that it keeps for followers that lag.
	maxStopwatches = 1 << 14
	maxTraced      = 1 << 10
	// filterSlots is the size of the filter in front of the map of stopwatches.
	filterSlots = 1 << 12
)

// A Replica is what telemetry reads of one.
type Replica interface {
	Raft() raft.Status
	Log() *raft.Log
	MinMatch() uint64
}

// A ShardObserver follows the requests that one worker's replicas serve, and their
// elections and changes. Only that worker may use it.
type ShardObserver struct {
	recorder *Recorder
	// Log is the timed entries among the records of this turn.
	Log WaitingRequests

	stopwatches map[codec.Caller]*stopwatch
	// filter counts the stopwatches by the low bits of their tokens, which spares
	// most replies a look in the map.
	filter [filterSlots]uint16
	fresh  []*stopwatch // those of this turn

	activity
	slowLog
	elections map[shard.ID]*election
	changes   map[shard.ID]*change
}

// NewShardObserver returns the observer of one worker.
func (r *Recorder) NewShardObserver() *ShardObserver {
	return &ShardObserver{
		recorder: r, stopwatches: make(map[codec.Caller]*stopwatch),
		elections: make(map[shard.ID]*election), changes: make(map[shard.ID]*change),
		slowLog: slowLog{retried: make(map[shard.ID]Instant), tick: 1},
	}
}

// A stopwatch follows one attempt at a request through its replica.
//
//	arrived ─queue─ proposed ─┬─leader.sync─ synced
//	                          └─quorum, confirm or catch_up─ ready ─apply or query─ reply
type stopwatch struct {
	stats *ShardStats
	// trace is nil for a stopwatch that only samples its shard's latency.
	trace   *codec.Trace
	op      codec.Op
	open    bool
	index   uint64
	decider shard.HostID

	arrived, proposed, synced, ready Instant
}

// Serve must come just before a replica handles a request. The stats are the
// replica's to keep, and nil at first.
func (o *ShardObserver) Serve(stats **ShardStats, q *codec.Request, n Replica) {
	p := *stats
	if p == nil || q.Trace != nil || p.tick != o.tick || !p.own.open && p.due <= o.now {
		o.follow(stats, q, n)
		return
	}
	p.count(q)
}

func (o *ShardObserver) follow(stats **ShardStats, q *codec.Request, n Replica) {
	// The context goes to followers beside the entry, so that the log stays lean.
	context := q.Trace
	q.Trace = nil
	if q.Op == codec.OpChange && sampled(context) && n.Raft().Leading {
		o.requestChange(q.Shard, context)
	}
	if !isData(q.Op) || *stats == nil && !o.addStats(stats, q.Shard, context != nil) {
		return
	}
	p := *stats
	if o.countLoad(p, q); context == nil && !o.wantsStopwatch(p) {
		return
	}
	p.sampled = o.window
	pr := &p.own
	if context != nil {
		pr = new(stopwatch)
	}
	if pr.open || len(o.stopwatches) >= maxStopwatches || o.stopwatches[q.Caller] != nil {
		return
	}
	*pr = stopwatch{stats: p, trace: context, op: q.Op, open: true, arrived: q.Arrived}
	if pr.arrived == 0 {
		pr.arrived = o.recorder.Now()
	}
	if q.Op == codec.OpWrite && n.Raft().Leading {
		// The commands of a turn make the next entry.
		pr.index = n.Log().Last() + 1
		p.waiting = append(p.waiting, pr)
		if context != nil && len(p.traced) < maxTraced {
			p.traced = append(p.traced, pr)
		}
	}
	o.stopwatches[q.Caller] = pr
	o.filter[q.Caller.Token%filterSlots]++
	o.fresh = append(o.fresh, pr)
}

// Took counts the requests that were made on this host.
func (o *ShardObserver) Took(calls int) { o.requests += int64(calls) }

// EndTurn must come before the turn's output is handed on.
func (o *ShardObserver) EndTurn() {
	if len(o.fresh) == 0 && o.now == 0 {
		return
	}
	now := o.recorder.Now()
	if o.now != 0 {
		o.endTurn(now)
	}
	for _, pr := range o.fresh {
		if pr.proposed = now; pr.open && pr.index != 0 && pr.trace != nil {
			o.Log.add(WaitingRequest{pr.trace, LeaderSync, pr.stats.shard, now})
		}
	}
	clear(o.fresh)
	o.fresh = o.fresh[:0]
}

// Sending adds to a leader's message the traces of the timed requests in its
// entries, and returns them as requests that wait for its frame.
func (p *ShardStats) Sending(m *codec.Message) WaitingRequests {
	if p == nil || len(p.traced) == 0 || len(m.Entries) == 0 {
		return nil
	}
	return p.traceEntries(m)
}

func (p *ShardStats) traceEntries(m *codec.Message) (timed WaitingRequests) {
	for _, pr := range p.traced {
		if pr.index > m.Prev.Index && pr.index <= m.Entries[len(m.Entries)-1].Index {
			m.Traced = append(m.Traced, codec.TracedEntry{Index: pr.index, Trace: *pr.trace})
			timed.add(WaitingRequest{pr.trace, Send, p.shard, pr.proposed})
		}
	}
	return timed
}

// Stepped must come after a replica has handled a message. Before that, its
// log ended at last.
func (o *ShardObserver) Stepped(p *ShardStats, m *codec.Message, n Replica, last uint64) {
	for i := range m.Traced {
		if mark := &m.Traced[i]; m.Kind == raft.MsgAppend && mark.Index > last && mark.Index <= n.Log().Last() {
			o.Log.add(WaitingRequest{&mark.Trace, FollowerSync, m.Shard, mark.Arrived})
		}
	}
	o.worked = o.worked || len(m.Entries) > 0 && m.Shard != Directory
	o.Progress(p, n, m.From.Host)
}

// Progress must come after a replica has heard from a host, or from its own disk.
func (o *ShardObserver) Progress(p *ShardStats, n Replica, from shard.HostID) {
	if p != nil && len(p.waiting)+len(p.traced) > 0 {
		o.advance(p, n, from)
	}
}

func (o *ShardObserver) advance(p *ShardStats, n Replica, from shard.HostID) {
	if !n.Raft().Leading {
		p.waiting, p.traced = nil, nil
		return
	}
	settled := 0
	for _, pr := range p.waiting {
		if pr.index > n.Log().Durable() {
			break
		}
		if pr.synced == 0 {
			pr.synced = o.recorder.Now()
		}
		if pr.index <= n.Log().Commit() {
			pr.ready, pr.decider = o.recorder.Now(), from
			settled++
		}
	}
	p.waiting = slices.Delete(p.waiting, 0, settled)
	everywhere := 0
	for everywhere < len(p.traced) && p.traced[everywhere].index <= n.MinMatch() {
		everywhere++
	}
	p.traced = slices.Delete(p.traced, 0, everywhere)
}

// Querying notes that a read has been released to the state machine.
func (o *ShardObserver) Querying(c codec.Caller) {
	if o.filter[c.Token%filterSlots] != 0 {
		if pr := o.stopwatches[c]; pr != nil {
			pr.ready = o.recorder.Now()
		}
	}
}

// Replied must see every reply of the worker's replicas.
func (o *ShardObserver) Replied(r *codec.Reply) {
	if o.filter[r.Caller.Token%filterSlots] != 0 {
		o.close(r)
	}
}

func (o *ShardObserver) close(reply *codec.Reply) {
	pr := o.stopwatches[reply.Caller]
	if pr == nil || pr.stats.shard != reply.Shard {
		return
	}
	delete(o.stopwatches, reply.Caller)
	o.filter[reply.Caller.Token%filterSlots]--
	pr.open = false
	p, r := pr.stats, o.recorder
	now := r.Now()
	if o.worthKeeping(pr, now) {
		o.batch.AddServed(pr.served(now))
	}
	if reply.Code != codec.CodeOK {
		same := func(other *stopwatch) bool { return other == pr }
		p.waiting, p.traced = slices.DeleteFunc(p.waiting, same), slices.DeleteFunc(p.traced, same)
		return
	}
	done := *pr
	if done.ready == 0 {
		done.ready = now
	}
	if done.proposed == 0 || done.proposed > done.ready {
		done.proposed = done.ready
	}
	p.record(&done, now)
	if done.trace != nil {
		r.served(done, reply.Shard, now)
	}
}

func (r *Recorder) served(pr stopwatch, id shard.ID, replied Instant) {
	r.later(func() {
		ctx := within(pr.trace)
		if pr.op == codec.OpReadAt {
			r.stage(ctx, CatchUp, pr.arrived, pr.ready, nil)
		} else {
			r.stage(ctx, Queue, pr.arrived, pr.proposed, nil, shardAttr(id))
		}
		switch pr.op {
		case codec.OpWrite:
			r.stage(ctx, Quorum, pr.proposed, pr.ready, nil, KeyIndex.Int64(int64(pr.index)), KeyDecider.String(r.name(pr.decider)))
			r.stage(ctx, Apply, pr.ready, replied, nil)
			return
		case codec.OpRead, codec.OpReadIndex:
			r.stage(ctx, Confirm, pr.proposed, pr.ready, nil)
		}
		if pr.op != codec.OpReadIndex {
			r.stage(ctx, Query, pr.ready, replied, nil)
		}
	})
}
