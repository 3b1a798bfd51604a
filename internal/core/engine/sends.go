package engine

import (
	"slices"
	"sync"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

// sendTurns bounds the snapshots that all workers together have under way to one
// peer, so that a slow peer cannot hold every sender.
type sendTurns struct {
	limit int

	mu    sync.Mutex
	peers map[shard.HostID]*peerTurns
}

type peerTurns struct {
	taken   int
	waiting runq.FIFO[sendWaiter]
}

type sendWaiter struct {
	worker *worker
	start  func()
}

func newSendTurns(senders int) *sendTurns {
	return &sendTurns{limit: max(1, senders-1), peers: map[shard.HostID]*peerTurns{}}
}

// take reports whether the turn is had at once. If not, it comes from a give.
func (t *sendTurns) take(to shard.HostID, waiter sendWaiter) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.peers[to]
	if p == nil {
		p = new(peerTurns)
		t.peers[to] = p
	}
	if p.taken == t.limit {
		p.waiting.Push(waiter)
		return false
	}
	p.taken++
	return true
}

// give ends a turn, and returns who has it next, if anyone.
func (t *sendTurns) give(to shard.HostID) (next sendWaiter, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.peers[to]
	if p.waiting.Len() > 0 {
		return p.waiting.Pop(), true
	}
	if p.taken--; p.taken == 0 {
		delete(t.peers, to)
	}
	return next, false
}

func (p *port) WhenSendSlot(to shard.HostID, start func(free func())) {
	w := p.worker
	begin := func() {
		w.sendsBegun[p.member] = append(w.sendsBegun[p.member], to)
		start(func() { p.freeSendSlot(to) })
	}
	if w.engine.sendTurns.take(to, sendWaiter{w, begin}) {
		w.sendWaiters.Push(begin)
	}
}

// freeSendSlots takes back the slots of a member whose state machine is stuck. Its
// snapshots may never end, and other shards would wait for them.
func (w *worker) freeSendSlots(hang *replica.Hang) {
	for m := range w.sendsBegun {
		for m.Owns(hang) && len(w.sendsBegun[m]) > 0 {
			m.freeSendSlot(w.sendsBegun[m][0])
		}
	}
}

func (p *port) freeSendSlot(to shard.HostID) {
	begun := p.worker.sendsBegun
	i := slices.Index(begun[p.member], to)
	if i < 0 {
		return // it was taken back
	}
	if begun[p.member] = slices.Delete(begun[p.member], i, i+1); len(begun[p.member]) == 0 {
		delete(begun, p.member)
	}
	p.worker.sendSlots++
	switch next, ok := p.worker.engine.sendTurns.give(to); {
	case !ok:
	case next.worker == p.worker:
		p.worker.sendWaiters.Push(next.start)
	default:
		next.worker.inbox.post(func() { next.worker.sendWaiters.Push(next.start) })
	}
}

// startSends starts the snapshots whose turn has come. The slots bound the views
// of state machines that are open for them.
func (w *worker) startSends() {
	for w.sendSlots > 0 && w.sendWaiters.Len() > 0 {
		w.sendSlots--
		w.sendWaiters.Pop()()
	}
}
