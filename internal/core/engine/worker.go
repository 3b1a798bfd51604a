package engine

import (
	"errors"
	"math/rand/v2"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/shard"
)

// A worker owns a share of the host's shards. Only its inbox is shared.
type worker struct {
	engine *Engine
	inbox  inbox
	mail   mail
	random *rand.Rand
	ticks  uint64
	watch  *telemetry.Watch

	members    map[shard.ID]*member
	tombstones map[shard.ID]*tombstone
	// all holds the members in an order that does not depend on a map's.
	all []*member
	// awake are the members to tick, and touched those to flush in this turn.
	awake, touched []*member

	links     []*link // by peer ID
	routes    routes
	relays    relays
	fields    fieldPoll
	journal   journal
	logReads  logReads
	scheduled []*replica.Machine
	pacing    pacing
	sweep     sweep
	health    health

	// births wait for the next tick, and disowning holds the shards whose
	// inheritance is being destroyed.
	births    []birth
	disowning map[shard.ID]bool

	sendSlots   int
	sendsBegun  map[*member][]shard.HostID // the peers for which each member holds slots
	sendWaiters runq.FIFO[func()]
}

func newWorker(e *Engine, random *rand.Rand) *worker {
	w := &worker{
		engine: e, random: random, watch: e.recorder.NewWatch(),
		members: make(map[shard.ID]*member), tombstones: make(map[shard.ID]*tombstone),
		disowning: make(map[shard.ID]bool), sendSlots: 2 * e.config.Senders, sendsBegun: make(map[*member][]shard.HostID),
	}
	w.inbox.bell = runq.NewBell()
	w.fields = newFieldPoll(w)
	w.routes.init(e.config.Epoch)
	w.refillAllowances()
	return w
}

// turn is the worker's stage. News comes before requests, so that they act on it.
func (w *worker) turn() bool {
	m := &w.mail
	if !w.inbox.take(m) {
		return false
	}
	for _, fn := range m.funcs {
		fn()
	}
	w.noteSyncs()
	for i := range m.messages {
		w.step(&m.messages[i])
	}
	for i := range m.replies {
		w.reply(&m.replies[i])
	}
	if m.tick {
		w.tick()
	}
	for i := range m.requests {
		w.serve(&m.requests[i])
	}
	w.countRequests()
	for _, c := range m.calls {
		w.accept(c)
	}
	w.watch.Took(len(m.calls))
	m.reset()

	w.unblockLinks()
	w.logReads.resume(w)
	w.pace()
	w.continueSweep()
	for len(w.touched) > 0 || len(w.routes.due) > 0 {
		w.resumeRoutes()
		w.flush()
	}
	w.countRequests()
	w.startSends()
	w.watch.EndTurn()
	w.handOn()
	return true
}

func (w *worker) tick() {
	w.ticks++
	w.watch.Tick()
	awake := w.awake[:0]
	for _, m := range w.awake {
		if m.ticking = m.Running() && !m.Raft().Asleep; m.ticking {
			awake = append(awake, m)
			if m.Tick() {
				w.considerHandOver(m)
				w.noteOutpaced(m)
				w.touch(m)
			}
		}
	}
	clear(w.awake[len(awake):])
	w.awake = awake
	w.refillAllowances()
	w.health.tick(w)
	w.fields.resume()
	w.tickRoutes()
	w.expireRelays()
	w.tickSweep()
	w.retryBirths()
	w.shedLog()
}

// touch has a member flushed before the turn ends.
func (w *worker) touch(m *member) {
	if !m.touched {
		m.touched = true
		w.touched = append(w.touched, m)
	}
}

func (w *worker) flush() {
	for i := 0; i < len(w.touched); i++ { //nolint:intrange // a flush can touch more members
		m := w.touched[i]
		m.touched = false
		m.Flush()
		w.noteCampaign(m)
		switch n := m.Raft(); {
		case m.gone:
		case n.Removed && !m.Splitting():
			w.remove(m, n.Self.Replica)
		case !m.ticking && !n.Asleep && m.Running():
			m.ticking = true
			w.awake = append(w.awake, m)
		}
	}
	w.touched = emptied(w.touched)
}

// handOn passes the turn's output to the other stages. Peers come first, since
// their way is the longest.
func (w *worker) handOn() {
	for _, l := range w.links {
		if l.flush() {
			w.inbox.poke()
		}
	}
	w.flushJournal()
	if len(w.scheduled) > 0 {
		w.engine.shared.Apply.Push(w.scheduled...)
		w.scheduled = emptied(w.scheduled)
	}
}

// step routes a protocol message to its replica, which it may bring into being.
func (w *worker) step(msg *codec.Message) {
	m, to := w.members[msg.Shard], msg.To.Replica
	switch {
	case to == everyReplica && msg.Kind == raft.MsgRemoved:
		w.removeShard(msg.Shard)
		return
	case w.disowning[msg.Shard]:
		m = nil
	case m != nil && to > m.Raft().Self.Replica && msg.Kind.CreatesReplica():
		w.askIfRemoved(m, msg.From)
	case m == nil:
		m = w.addFor(msg)
	}
	switch {
	case m == nil || to != 0 && to != m.Raft().Self.Replica:
	case m.Running():
		last := m.Log().Last()
		m.Step(msg)
		w.watch.Stepped(m.pulse, msg, m, last)
		w.touch(m)
		return
	case msg.Kind == raft.MsgRemoved:
		w.remove(m, to)
	}
	if msg.Snapshot != nil {
		w.engine.shared.DiscardImage(msg.Snapshot.Image)
	}
}

// serve passes a request to the local replica.
func (w *worker) serve(q *codec.Request) {
	if m := w.members[q.Shard]; m != nil && m.Running() {
		if !q.Relay || !w.relay(q, m.Raft().Leader) {
			w.serveAt(m, q)
		}
		return
	}
	reply := codec.Reply{Shard: q.Shard, Caller: q.Caller, Code: codec.CodeNotHere}
	if m := w.members[q.Shard]; m != nil {
		reply.Data = []byte(m.Status().Failure)
	} else if w.tombstones[q.Shard].final() {
		reply.Code, reply.Data = codec.CodeGone, []byte(shard.ErrNotFound.Error()+": it was removed")
	}
	w.reply(&reply)
}

func (w *worker) serveAt(m *member, q *codec.Request) {
	if q.Op == codec.OpFields {
		w.fields.answer(m, q)
		return
	}
	if q.Op != codec.OpReadStale {
		w.hurry(m)
	}
	if q.Op == codec.OpWrite && !w.fields.admit(m, q) {
		return
	}
	w.watch.Serve(&m.pulse, q, m)
	m.Handle(q)
	w.touch(m)
}

// reply sends a reply on its way, which may end at this worker.
func (w *worker) reply(r *codec.Reply) {
	w.watch.Replied(r)
	if r.Caller.Host == w.engine.config.Host {
		w.onReply(r)
	} else if l := w.link(r.Caller.Host); l != nil {
		l.sendReply(r)
	}
}

// shedLog keeps the log in memory within the host's budget, at the cost of the
// members that are furthest behind.
func (w *worker) shedLog() {
	budget := &w.engine.shared.Retained
	if budget.Used() <= budget.Limit {
		return
	}
	var total, holders int64
	for _, m := range w.all {
		if spare := m.Spare(); spare > 0 && m.Running() {
			total, holders = total+spare, holders+1
		}
	}
	if total*int64(len(w.engine.workers)) < budget.Limit/16 {
		return // the memory is spent on entries that must stay, and followers would pay for nothing
	}
	for _, m := range w.all {
		if spare := m.Spare(); spare > 0 && m.Running() && spare*holders >= total {
			m.Shed()
			w.touch(m)
		}
	}
}

// failCalls ends the calls in flight, once the worker has taken its last turn.
func (w *worker) failCalls() {
	cause := w.engine.Err()
	for _, c := range w.inbox.close() {
		c.abandon(cause)
	}
	w.abandonRoutes(cause)
}

func (w *worker) close() error {
	w.failCalls()
	var errs []error
	for _, m := range w.all {
		errs = append(errs, m.Close())
	}
	for _, t := range w.tombstones {
		if t.leftover != nil {
			errs = append(errs, t.leftover.Close())
		}
	}
	return errors.Join(errs...)
}
