package engine

import (
	"errors"
	"math/rand/v2"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/shard"
)

// A worker runs a share of the host's shards on one goroutine. It takes turns, and in
// each it passes its input to the parts below, which own all its state. Only its inbox
// and keptUp are shared.
type worker struct {
	engine   *Engine
	number   int // among the engine's workers
	self     shard.HostID
	inbox    inbox
	input    input
	random   *rand.Rand
	ticks    uint64
	observer *telemetry.ShardObserver
	// keptUp is set when it has handled a tick with no shards waiting to wake. The next tick clears it.
	keptUp atomic.Bool

	accounts replica.Accounts

	// touched are the replicas to flush in this turn, and scheduled the state machines
	// to run after it.
	touched   []*managedReplica
	scheduled []*replica.Machine

	replicas replicaTable
	children splitChildren
	unloader unloader
	ticker   ticker
	waker    waker
	balancer balancer
	health   health

	router   router
	relays   relays
	inFlight writesInFlight
	fields   fieldPoll
	links    peerLinks
	receiver receiver
	sends    sendSlots

	log      logBuffer
	logReads logReads
	sweep    sweep
}

func newWorker(e *Engine, number int, random *rand.Rand) *worker {
	w := &worker{engine: e, number: number, accounts: e.shared.Accounts(), self: e.config.Host, random: random, observer: e.recorder.NewShardObserver()}
	w.inbox.signal = runq.NewSignal()
	w.replicas = replicaTable{w: w, loaded: make(map[shard.ID]*managedReplica), tombstones: make(map[shard.ID]*tombstone)}
	w.replicas.unloaded.places = make(map[shard.ID]int32)
	w.children = splitChildren{w: w, destroying: make(map[shard.ID]bool)}
	w.router = router{w: w, byShard: make(map[shard.ID]*route), hints: make(map[shard.ID]leaderHint), attempts: attempts{epoch: uint16(e.config.Epoch)}}
	w.sends = sendSlots{w: w, free: 2 * e.config.Senders, begun: make(map[*managedReplica][]shard.HostID)}
	w.fields = newFieldPoll(w)
	w.waker.w, w.balancer.w, w.health.w, w.relays.w, w.links.w, w.log.w, w.logReads.w, w.sweep.w = w, w, w, w, w, w, w, w
	w.inFlight.w, w.ticker.w, w.unloader.w, w.receiver.w, w.router.requests = w, w, w, w, e.requests.Account()
	w.waker.tick()
	w.balancer.tick()
	return w
}

// turn is the worker's stage. It handles syncs and messages before requests, so that
// those meet the latest state, and then flushes each replica that it has touched once.
func (w *worker) turn() bool {
	m := &w.input
	if !w.inbox.take(m) {
		return false
	}
	w.observer.BeginTurn()
	for _, fn := range m.funcs {
		fn()
	}
	w.log.noteSyncs()
	w.receiver.take(m)
	for i := range m.replies {
		if i%prefetchGroup == 0 {
			w.prefetchReplies(groupAt(m.replies, i))
		}
		w.reply(&m.replies[i])
	}
	ticked := m.tick
	if ticked {
		w.tick()
	}
	w.receiver.serve()
	w.router.requests.Settle()
	for i, c := range m.calls {
		if i%prefetchGroup == 0 {
			w.prefetchCalls(groupAt(m.calls, i))
		}
		w.router.accept(c)
	}
	w.observer.Took(len(m.calls))
	m.reset()

	w.links.unblock()
	w.logReads.resume()
	w.waker.run()
	w.balancer.run()
	w.sweep.run()
	for len(w.touched) > 0 || len(w.router.due) > 0 {
		w.router.retryDue()
		w.flush()
	}
	w.sends.start()
	w.router.requests.Settle()
	w.accounts.Settle()
	w.observer.EndTurn()
	w.emit()
	if ticked && w.waker.idle() {
		w.keptUp.Store(true)
	}
	return true
}

func (w *worker) tick() {
	w.ticks++
	w.observer.Tick()
	w.ticker.tick()
	w.waker.tick()
	w.balancer.tick()
	w.health.tick()
	w.fields.resume()
	w.router.tick()
	w.relays.tick()
	w.links.tick()
	w.inFlight.tick()
	w.sweep.tick()
	w.children.tick()
	w.replicas.freeMemory()
	w.unloader.tick()
}

// touch has a replica flushed before the turn ends.
func (w *worker) touch(m *managedReplica) {
	if !m.touched {
		m.touched = true
		w.touched = append(w.touched, m)
	}
}

func (w *worker) flush() {
	for i := 0; i < len(w.touched); i++ { //nolint:intrange // a flush can touch more replicas
		if w.crowded() && i%prefetchGroup == 0 && len(w.touched) > prefetchGroup {
			prefetchReplicas(groupAt(w.touched, i))
		}
		m := w.touched[i]
		m.touched = false
		m.Flush()
		n := m.Raft()
		w.noteCampaign(m, n.Candidacy)
		switch {
		case m.gone:
		case n.Removed && !m.HasPendingSplit():
			w.replicas.remove(m, n.Self.Replica)
		case !m.Running():
		case n.Asleep:
			w.unloader.add(m)
		default:
			w.ticker.add(m)
		}
	}
	w.touched = emptied(w.touched)
}

// emit passes the turn's output to the other stages. Peers come first, since
// their answers take longest.
func (w *worker) emit() {
	for _, l := range w.links.all {
		if l.flush() {
			w.inbox.wake()
		}
	}
	w.log.flush()
	if len(w.scheduled) > 0 {
		w.engine.shared.Apply.Push(w.number, w.scheduled...)
		w.scheduled = emptied(w.scheduled)
	}
}

// step routes a protocol message to its replica, which the message may create.
func (w *worker) step(msg *codec.Message) {
	m, to := w.replicas.get(msg.Shard), msg.To.Replica
	switch {
	case to == everyReplica && msg.Kind == raft.MsgRemoved:
		w.replicas.removeShard(msg.Shard)
		return
	case w.children.destroying[msg.Shard]:
		m = nil
	case m != nil && to > m.Self() && msg.Kind.CreatesReplica():
		w.replicas.askIfRemoved(m, msg.From)
	case m == nil:
		m = w.replicas.addFor(msg)
	}
	switch {
	case m == nil || to != 0 && to != m.Self():
	case m.Running():
		last := m.Log().Last()
		if round := uint32(msg.Round); round != 0 && round != m.readRound {
			m.readRound, m.readAt = round, uint32(w.ticks)
		}
		m.Step(msg)
		w.observer.Stepped(m.stats, msg, m, last)
		w.touch(m)
		return
	case msg.Kind == raft.MsgRemoved:
		w.replicas.remove(m, to)
	}
	if msg.Snapshot != nil {
		w.engine.shared.DiscardImage(msg.Snapshot.Image)
	}
}

// serve passes a request to the local replica.
func (w *worker) serve(q *codec.Request) {
	m := w.replicas.get(q.Shard)
	if m != nil && m.Running() {
		if !q.Relay || !w.relays.forward(q, m.Leader()) {
			w.serveAt(m, q)
		}
		return
	}
	reply := codec.Reply{Shard: q.Shard, Caller: q.Caller, Code: codec.CodeNotHere}
	if m != nil {
		reply.Data = []byte(m.Status().Failure)
	} else if w.replicas.tombstones[q.Shard].final() {
		reply.Code, reply.Data = codec.CodeGone, []byte(shard.ErrNotFound.Error()+": it was removed")
	}
	w.reply(&reply)
}

func (w *worker) serveAt(m *managedReplica, q *codec.Request) {
	if q.Op == codec.OpFields {
		w.fields.answer(m, q)
		return
	}
	if q.Op != codec.OpReadStale {
		w.waker.wakeIfLeaderless(m)
	}
	if q.Op == codec.OpWrite && (!w.fields.admit(m, q) || w.inFlight.join(m, q)) {
		return
	}
	if q.Op == codec.OpRead {
		m.readAt = uint32(w.ticks)
	}
	w.unloader.noteUse(m)
	w.observer.Serve(&m.stats, q, m)
	m.Handle(q)
	w.touch(m)
}

// reply sends a reply on its way, which may end at this worker.
func (w *worker) reply(r *codec.Reply) {
	w.observer.Replied(r)
	if len(w.inFlight.byCaller) > 0 {
		w.inFlight.onReply(r)
	}
	if r.Caller.Host == w.self {
		w.router.onReply(r)
	} else if l := w.links.to(r.Caller.Host); l != nil {
		l.sendReply(r)
	}
}

// failCalls ends the calls in flight, once the worker has taken its last turn.
func (w *worker) failCalls() {
	cause := w.engine.Err()
	for _, c := range w.inbox.close() {
		c.abandon(cause)
	}
	w.router.abandonAll(cause)
}

func (w *worker) close() error {
	w.failCalls()
	var errs []error
	for _, m := range w.replicas.all {
		errs = append(errs, m.Close())
	}
	for u := range w.replicas.unloaded.all() {
		if err := u.Close(w.engine.shared, u.id); err != nil {
			errs = append(errs, err)
		}
	}
	for _, t := range w.replicas.tombstones {
		if t.leftover != nil {
			errs = append(errs, t.leftover.Close())
		}
	}
	return errors.Join(errs...)
}
