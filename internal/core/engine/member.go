package engine

import (
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/shard"
)

// A member is a replica with its worker's bookkeeping.
type member struct {
	*replica.Replica
	port
	position int // in worker.all
	// home is at or below the log segment that holds its latest checkpoint.
	home uint64
	// balancedTerm is the last term in which it was asked to hand over for balance.
	balancedTerm uint64
	// pulse is nil unless it has lately served a request.
	pulse *telemetry.Pulse

	gone bool // it was removed
	// These say which of the worker's lists it is in.
	touched, ticking, rousing, handing, swept, awaitsLogRead bool
	// outpaced is set while the log has been told of a follower that cannot catch up.
	outpaced bool
	// doubted is set when its leader may have stopped leading it unannounced.
	doubted bool
	// candidacy is what the worker's watch was last told.
	candidacy raft.Candidacy
}

// A port is one replica's way to its worker. It implements replica.Worker.
type port struct {
	worker *worker
	id     shard.ID
	member *member
}

func newMember(w *worker, id shard.ID) *member {
	m := new(member)
	m.port = port{w, id, m}
	return m
}

func (p *port) Send(msg codec.Message) {
	if msg.To.Host != 0 {
		p.worker.send(&msg, p.member.pulse.Sending(&msg)...)
		return
	}
	for _, l := range p.worker.links {
		if l.peer.live() {
			l.send(&msg)
		}
	}
}

func (w *worker) send(m *codec.Message, riders ...telemetry.Rider) {
	if l := w.link(m.To.Host); l != nil {
		l.riders = append(l.riders, riders...)
		l.send(m)
	}
}

func (p *port) HasRoom(h shard.HostID) bool {
	l := p.worker.link(h)
	return l != nil && l.claimRoom(p.member)
}

func (p *port) Silence(h shard.HostID) int { return p.worker.silence(h) }

func (w *worker) silence(h shard.HostID) int {
	if h == w.engine.config.Host {
		return 0
	}
	if l := w.link(h); l != nil {
		return int(l.peer.silence.Load())
	}
	return raft.ElectionTicks
}

func (w *worker) live(h shard.HostID) bool { return w.silence(h) < raft.ElectionTicks }

func (p *port) Leaving(h shard.HostID) bool {
	if l := p.worker.link(h); l != nil {
		return l.peer.leaving.Load()
	}
	return p.worker.engine.leaving.Load()
}

func (p *port) ToggleSleep(h shard.HostID, term uint64, leading bool) {
	if l := p.worker.link(h); l != nil && leading {
		l.peer.leads.toggle(p.id, term)
	} else if l != nil {
		l.peer.follows.toggle(p.id, term)
	}
}

func (p *port) Random(n int) int { return p.worker.random.IntN(n) }

func (p *port) Ticks() uint64 { return p.worker.ticks }

func (p *port) Reply(r codec.Reply) { p.worker.reply(&r) }

func (p *port) Observer() *telemetry.Watch { return p.worker.watch }

func (p *port) Store(r codec.Record, seq uint64, then func()) {
	w := p.worker
	size := w.record(&r, durable{member: p.member, seq: seq, then: then})
	if r.Kind == codec.RecordCheckpoint {
		p.member.home = w.engine.log.wal.Extent().Current
		w.rehomed(p.member, size+r.Snapshot.Image.FileBytes)
	}
}

func (p *port) Schedule(m *replica.Machine) { p.worker.scheduled = append(p.worker.scheduled, m) }

func (p *port) Notify(e replica.Event) {
	if e.Kind == replica.LeaderChanged {
		p.worker.leaderChanged(p.id, e.Leader)
	}
	if e.Kind == replica.Failed {
		p.worker.health.failed = append(p.worker.health.failed, p.member)
	}
	p.worker.noteEvent(e)
	p.worker.engine.config.Observe(e)
}

func (p *port) Post(fn func()) {
	p.worker.inbox.post(func() {
		fn()
		if p.member.Replica != nil {
			p.worker.touch(p.member)
		}
	})
}

func (p *port) PostReplies(replies []codec.Reply) { p.worker.inbox.postReplies(replies) }
