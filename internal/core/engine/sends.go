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

// sendSlots bound the snapshots that a worker sends at once, and so the views of state
// machines that are open for them.
type sendSlots struct {
	w       *worker
	free    int
	begun   map[*managedReplica][]shard.HostID // the peers for which each replica holds slots
	waiting runq.FIFO[func()]
}

func (p *workerAdapter) WhenSendSlot(to shard.HostID, start func(free func())) {
	w := p.worker
	begin := func() {
		w.sends.begun[p.replica] = append(w.sends.begun[p.replica], to)
		start(func() { p.freeSendSlot(to) })
	}
	if w.engine.sendTurns.take(to, sendWaiter{w, begin}) {
		w.sends.waiting.Push(begin)
	}
}

// reclaim takes back the slots of a replica whose state machine is stuck. Its
// snapshots may never end, and other shards would wait for them.
func (s *sendSlots) reclaim(hang *replica.Hang) {
	for m := range s.begun {
		for m.Owns(hang) && len(s.begun[m]) > 0 {
			m.freeSendSlot(s.begun[m][0])
		}
	}
}

func (p *workerAdapter) freeSendSlot(to shard.HostID) {
	begun := p.worker.sends.begun
	i := slices.Index(begun[p.replica], to)
	if i < 0 {
		return // it was taken back
	}
	if begun[p.replica] = slices.Delete(begun[p.replica], i, i+1); len(begun[p.replica]) == 0 {
		delete(begun, p.replica)
	}
	p.worker.sends.free++
	switch next, ok := p.worker.engine.sendTurns.give(to); {
	case !ok:
	case next.worker == p.worker:
		p.worker.sends.waiting.Push(next.start)
	default:
		next.worker.inbox.post(func() { next.worker.sends.waiting.Push(next.start) })
	}
}

// start starts the snapshots whose turn has come.
func (s *sendSlots) start() {
	for s.free > 0 && s.waiting.Len() > 0 {
		s.free--
		s.waiting.Pop()()
	}
}
