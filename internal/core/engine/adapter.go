package engine

import (
	"context"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/shard"
)

// A managedReplica is a replica with its worker's bookkeeping.
type managedReplica struct {
	*replica.Replica
	workerAdapter
	position int // in replicaTable.all
	// checkpointSegment is at or below the log segment that holds its latest checkpoint.
	checkpointSegment uint64
	// balancedTerm is the last term in which it was asked to hand over for balance.
	balancedTerm uint64
	// tickedAt is where its log ended at its last tick.
	tickedAt uint64
	// readRound is the last round of reads that it heard of, and readAt the tick of its last read.
	readRound, readAt uint32
	// stats is nil unless it has lately served a request.
	stats *telemetry.ShardStats

	// keepUntil is the tick before which it is not unloaded.
	keepUntil uint64

	gone bool // it was removed or unloaded
	// These say which of the worker's lists it is in.
	touched, ticking, awaitsWake, awaitsHandOver, awaitsCheckpoint, awaitsLogRead, awaitsUnload bool
	// outpaced is set while the log has been told of a follower that cannot catch up.
	outpaced bool
	// leaderInDoubt is set when its leader may have stopped leading it unannounced.
	leaderInDoubt bool
	// candidacy is what the worker's observer was last told.
	candidacy raft.Candidacy
}

// A workerAdapter implements [replica.Worker] for one replica.
type workerAdapter struct {
	worker  *worker
	id      shard.ID
	replica *managedReplica
}

func newManagedReplica(w *worker, id shard.ID) *managedReplica {
	m := new(managedReplica)
	m.workerAdapter = workerAdapter{w, id, m}
	return m
}

func (p *workerAdapter) Send(msg codec.Message) {
	if msg.To.Host != 0 {
		p.worker.links.send(&msg, p.replica.stats.Sending(&msg)...)
		return
	}
	for _, l := range p.worker.links.all {
		if l.peer.live() {
			l.send(&msg)
		}
	}
}

func (p *workerAdapter) HasRoom(h shard.HostID, bytes int64) bool {
	l := p.worker.links.to(h)
	return l != nil && l.claimRoom(p.replica, int(bytes))
}

func (p *workerAdapter) Silence(h shard.HostID) int { return p.worker.links.silence(h) }

func (p *workerAdapter) Leaving(h shard.HostID) bool {
	if l := p.worker.links.to(h); l != nil {
		return l.peer.leaving.Load()
	}
	return p.worker.engine.leaving.Load()
}

func (p *workerAdapter) ToggleSleep(h shard.HostID, term uint64, leading bool) {
	if l := p.worker.links.to(h); l != nil && leading {
		l.peer.leads.toggle(p.id, term)
	} else if l != nil {
		l.peer.follows.toggle(p.id, term)
	}
}

func (p *workerAdapter) Random(n int) int { return p.worker.random.IntN(n) }

func (p *workerAdapter) Ticks() uint64 { return p.worker.ticks }

func (p *workerAdapter) Reply(r codec.Reply) { p.worker.reply(&r) }

func (p *workerAdapter) ContextOf(caller codec.Caller) context.Context {
	if caller.Host == p.worker.self {
		if c := p.worker.router.attempts.find(caller.Token); c != nil {
			return c.ctx
		}
	}
	return context.Background()
}

func (p *workerAdapter) Observer() *telemetry.ShardObserver { return p.worker.observer }

func (p *workerAdapter) Store(r codec.Record, seq uint64, then func()) {
	w := p.worker
	size := w.log.add(&r, pendingWrite{replica: p.replica, seq: seq, then: then})
	if r.Kind == codec.RecordCheckpoint {
		p.replica.checkpointSegment = w.engine.log.wal.Extent().Current
		w.sweep.noteCheckpoint(p.replica, size+r.Snapshot.Image.FileBytes)
	}
}

func (p *workerAdapter) Schedule(m *replica.Machine) {
	p.worker.scheduled = append(p.worker.scheduled, m)
}

func (p *workerAdapter) Resume(m *replica.Machine) {
	p.worker.engine.shared.Apply.Push(p.worker.number, m)
}

func (p *workerAdapter) Accounts() *replica.Accounts { return &p.worker.accounts }

func (p *workerAdapter) Notify(e replica.Event) {
	if e.Kind == replica.LeaderChanged {
		p.worker.router.leaderChanged(p.id, e.Leader)
	}
	if e.Kind == replica.Failed {
		p.worker.health.failed = append(p.worker.health.failed, p.replica)
	}
	p.worker.noteEvent(e)
	p.worker.engine.config.Observe(e)
}

func (p *workerAdapter) Post(fn func()) {
	p.worker.inbox.post(func() {
		fn()
		if p.replica.Replica != nil {
			p.worker.touch(p.replica)
		}
	})
}

func (p *workerAdapter) PostReplies(replies []codec.Reply) { p.worker.inbox.postReplies(replies) }
