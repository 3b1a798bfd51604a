package telemetry

import (
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

const (
	// maxProbes bounds the requests that a worker follows at once, and maxMarks
	// those of one shard that it keeps for followers that lag.
	maxProbes = 1 << 14
	maxMarks  = 1 << 10
	// filterSlots is the size of the filter in front of the map of probes.
	filterSlots = 1 << 12
)

// A Replica is what telemetry reads of one.
type Replica interface {
	Raft() raft.Status
	Log() *raft.Log
	MinMatch() uint64
}

// A Watch follows the requests that one worker's replicas serve, and their
// elections and changes. Only that worker may use it.
type Watch struct {
	recorder *Recorder
	// Log is the timed entries among the records of this turn.
	Log Riders

	probes map[codec.Caller]*probe
	// filter counts the probes by the low bits of their tokens, which spares
	// most replies a look in the map.
	filter [filterSlots]uint16
	fresh  []*probe // those of this turn

	activity
	elections map[shard.ID]*election
	changes   map[shard.ID]*change
}

// NewWatch returns the watch of one worker.
func (r *Recorder) NewWatch() *Watch {
	return &Watch{
		recorder: r, probes: make(map[codec.Caller]*probe),
		elections: make(map[shard.ID]*election), changes: make(map[shard.ID]*change),
	}
}

// A probe follows one attempt at a request through its replica.
//
//	arrived ─queue─ proposed ─┬─leader.sync─ synced
//	                          └─quorum, confirm or catch_up─ ready ─apply or query─ reply
type probe struct {
	pulse *Pulse
	// trace is nil for a probe that only takes its shard's pulse.
	trace   *codec.Trace
	op      codec.Op
	open    bool
	index   uint64
	decider shard.HostID

	arrived, proposed, synced, ready Instant
}

// Serve must come just before a replica handles a request. The pulse is the
// replica's to keep, and nil at first.
func (w *Watch) Serve(pulse **Pulse, q *codec.Request, n Replica) {
	p := *pulse
	if p == nil || q.Trace != nil || p.sampled != w.window {
		w.follow(pulse, q, n)
		return
	}
	p.requests++
}

func (w *Watch) follow(pulse **Pulse, q *codec.Request, n Replica) {
	// The context goes to followers beside the entry, so that the log stays lean.
	context := q.Trace
	q.Trace = nil
	if q.Op == codec.OpChange && sampled(context) && n.Raft().Leading {
		w.requestChange(q.Shard, context)
	}
	if !isData(q.Op) || *pulse == nil && !w.addPulse(pulse, q.Shard, context != nil) {
		return
	}
	p := *pulse
	p.requests++
	p.sampled = w.window
	pr := &p.own
	if context != nil {
		pr = new(probe)
	}
	if pr.open || len(w.probes) >= maxProbes || w.probes[q.Caller] != nil {
		return
	}
	*pr = probe{pulse: p, trace: context, op: q.Op, open: true, arrived: q.Arrived}
	if pr.arrived == 0 {
		pr.arrived = w.recorder.Now()
	}
	if q.Op == codec.OpWrite && n.Raft().Leading {
		// The commands of a turn make the next entry.
		pr.index = n.Log().Last() + 1
		p.waiting = append(p.waiting, pr)
		if context != nil && len(p.marks) < maxMarks {
			p.marks = append(p.marks, pr)
		}
	}
	w.probes[q.Caller] = pr
	w.filter[q.Caller.Token%filterSlots]++
	w.fresh = append(w.fresh, pr)
}

// Took counts the requests that were made on this host.
func (w *Watch) Took(calls int) { w.requests += int64(calls) }

// EndTurn must come before the turn's output is handed on.
func (w *Watch) EndTurn() {
	if len(w.fresh) == 0 {
		return
	}
	now := w.recorder.Now()
	for _, pr := range w.fresh {
		if pr.proposed = now; pr.open && pr.index != 0 && pr.trace != nil {
			w.Log.add(Rider{pr.trace, LeaderSync, pr.pulse.shard, now})
		}
	}
	clear(w.fresh)
	w.fresh = w.fresh[:0]
}

// Sending adds to a leader's message the marks of the timed requests in its
// entries, and returns them as riders for its frame.
func (p *Pulse) Sending(m *codec.Message) Riders {
	if p == nil || len(p.marks) == 0 || len(m.Entries) == 0 {
		return nil
	}
	return p.mark(m)
}

func (p *Pulse) mark(m *codec.Message) (riders Riders) {
	for _, pr := range p.marks {
		if pr.index > m.Prev.Index && pr.index <= m.Entries[len(m.Entries)-1].Index {
			m.Traced = append(m.Traced, codec.TracedEntry{Index: pr.index, Trace: *pr.trace})
			riders.add(Rider{pr.trace, Send, p.shard, pr.proposed})
		}
	}
	return riders
}

// Stepped must come after a replica has handled a message. Before that, its
// log ended at last.
func (w *Watch) Stepped(p *Pulse, m *codec.Message, n Replica, last uint64) {
	for i := range m.Traced {
		if mark := &m.Traced[i]; m.Kind == raft.MsgAppend && mark.Index > last && mark.Index <= n.Log().Last() {
			w.Log.add(Rider{&mark.Trace, FollowerSync, m.Shard, mark.Arrived})
		}
	}
	w.Progress(p, n, m.From.Host)
}

// Progress must come after a replica has heard from a host, or from its own disk.
func (w *Watch) Progress(p *Pulse, n Replica, from shard.HostID) {
	if p != nil && len(p.waiting)+len(p.marks) > 0 {
		w.advance(p, n, from)
	}
}

func (w *Watch) advance(p *Pulse, n Replica, from shard.HostID) {
	if !n.Raft().Leading {
		p.waiting, p.marks = nil, nil
		return
	}
	settled := 0
	for _, pr := range p.waiting {
		if pr.index > n.Log().Durable() {
			break
		}
		if pr.synced == 0 {
			pr.synced = w.recorder.Now()
		}
		if pr.index <= n.Log().Commit() {
			pr.ready, pr.decider = w.recorder.Now(), from
			settled++
		}
	}
	p.waiting = slices.Delete(p.waiting, 0, settled)
	everywhere := 0
	for everywhere < len(p.marks) && p.marks[everywhere].index <= n.MinMatch() {
		everywhere++
	}
	p.marks = slices.Delete(p.marks, 0, everywhere)
}

// Querying notes that a read has been released to the state machine.
func (w *Watch) Querying(c codec.Caller) {
	if w.filter[c.Token%filterSlots] != 0 {
		if pr := w.probes[c]; pr != nil {
			pr.ready = w.recorder.Now()
		}
	}
}

// Replied must see every reply of the worker's replicas.
func (w *Watch) Replied(r *codec.Reply) {
	if w.filter[r.Caller.Token%filterSlots] != 0 {
		w.close(r)
	}
}

func (w *Watch) close(reply *codec.Reply) {
	pr := w.probes[reply.Caller]
	if pr == nil || pr.pulse.shard != reply.Shard {
		return
	}
	delete(w.probes, reply.Caller)
	w.filter[reply.Caller.Token%filterSlots]--
	pr.open = false
	p, r := pr.pulse, w.recorder
	if reply.Code != codec.CodeOK {
		same := func(other *probe) bool { return other == pr }
		p.waiting, p.marks = slices.DeleteFunc(p.waiting, same), slices.DeleteFunc(p.marks, same)
		return
	}
	done, now := *pr, r.Now()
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

func (r *Recorder) served(pr probe, id shard.ID, replied Instant) {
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
