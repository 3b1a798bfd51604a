package engine

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

const (
	// steadyTicks is how long a peer must be live before it is handed leaders.
	steadyTicks = 2 * raft.ElectionTicks
	// beatTicks is the time between a host's heartbeats. They are all that an
	// idle host costs, and five in an election timeout are enough.
	beatTicks = 2
)

// A peer is another host. Its liveness stands in for that of all its replicas.
type peer struct {
	id       shard.HostID
	lanes    [3]lane // control, log and bulk
	distance distance

	silence atomic.Int32 // ticks since its last frame
	steady  atomic.Bool
	leaving atomic.Bool
	epoch   atomic.Uint64 // its boot count
	// leads covers the shards in which this host has told the peer to sleep, and
	// follows those in which it sleeps at the peer's word.
	leads, follows digest
	stats          telemetry.PeerStats

	// mu orders news of the peer with its frames on their way to the workers.
	mu         sync.Mutex
	upTicks    int
	reassembly reassembly
	shares     [][]codec.Item // of the frame that is being delivered, by worker
	// difference is the latest between the peer's digest and follows, seen in so
	// many beats. investigated is the last one for which shards were woken.
	difference, investigated uint64
	beats                    int
}

func (p *peer) live() bool { return p.silence.Load() < raft.ElectionTicks }

func findPeer(peers []*peer, id shard.HostID) (int, bool) {
	return slices.BinarySearchFunc(peers, id, func(p *peer, id shard.HostID) int { return cmp.Compare(p.id, id) })
}

func (e *Engine) peer(id shard.HostID) *peer {
	peers := *e.peers.Load()
	if i, ok := findPeer(peers, id); ok {
		return peers[i]
	}
	return nil
}

// AddPeer makes another host known. It counts as dead until it is heard.
func (e *Engine) AddPeer(id shard.HostID) {
	e.peersMu.Lock()
	defer e.peersMu.Unlock()
	peers := *e.peers.Load()
	i, known := findPeer(peers, id)
	if known || id == e.config.Host {
		return
	}
	p := &peer{id: id, shares: make([][]codec.Item, len(e.workers))}
	p.silence.Store(raft.ElectionTicks)
	for i := range p.lanes {
		p.lanes[i].init(e, id)
	}
	for _, w := range e.workers {
		w.inbox.post(func() { w.links.add(p) })
	}
	peers = slices.Insert(slices.Clone(peers), i, p)
	e.peers.Store(&peers)
	e.beat(p)
}

// RemovePeer forgets a host for good.
func (e *Engine) RemovePeer(id shard.HostID) {
	e.peersMu.Lock()
	defer e.peersMu.Unlock()
	peers := *e.peers.Load()
	i, known := findPeer(peers, id)
	if !known {
		return
	}
	p := peers[i]
	peers = slices.Delete(slices.Clone(peers), i, i+1)
	e.peers.Store(&peers)
	p.silence.Store(raft.ElectionTicks)
	for i := range p.lanes {
		p.lanes[i].close()
	}
	e.tellWorkers(func(w *worker) {
		w.waker.peerDown(id)
		w.links.remove(id)
	})
}

// Live reports whether a host was heard within the election timeout.
func (e *Engine) Live(id shard.HostID) bool {
	p := e.peer(id)
	return id == e.config.Host || p != nil && p.live()
}

// Resigned reports whether a host refuses leadership.
func (e *Engine) Resigned(id shard.HostID) bool {
	if p := e.peer(id); p != nil {
		return p.leaving.Load()
	}
	return id == e.config.Host && e.leaving.Load()
}

func (e *Engine) beat(p *peer) {
	beat := codec.Beat{Sleepers: e.sleepersFor(p), Leaving: e.leaving.Load(), AwaitsPieces: p.reassembly.waiting.Load()}
	p.stats.Stamp(&beat, e.recorder.Now())
	p.lanes[transport.Control].add(codec.AppendBeat(newFrame(), beat))
}

func (e *Engine) tickPeer(p *peer) {
	if e.ticks%beatTicks == 0 {
		e.beat(p)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.reassembly.tick()
	e.distributeReady(p)
	switch silence := p.silence.Add(1); {
	case silence < raft.ElectionTicks:
		if p.upTicks++; p.upTicks == steadyTicks {
			p.steady.Store(true)
			e.tellWorkers(func(w *worker) { w.balancer.considerAll() })
		}
	case silence == raft.ElectionTicks:
		e.config.Logger.Warn("peer has fallen silent", "peer", e.config.HostName(p.id))
		e.peerDown(p)
		e.config.Redial(p.id)
	case silence >= 2*raft.ElectionTicks:
		p.silence.Store(raft.ElectionTicks)
		e.config.Redial(p.id)
	}
}

func (e *Engine) peerDown(p *peer) {
	p.upTicks = 0
	p.reassembly.discard()
	p.steady.Store(false)
	e.tellWorkers(func(w *worker) { w.waker.peerDown(p.id) })
}

// heard notes a frame's header, and reports false for a frame from before the
// peer's last restart. The caller holds p.mu.
func (e *Engine) heard(p *peer, h codec.Header) bool {
	if h.Epoch < p.epoch.Load() {
		return false
	}
	wasLive, restarted := p.live(), p.epoch.Swap(h.Epoch) != h.Epoch
	if restarted {
		p.lanes[transport.Log].lastReceived = 0
		for i := range p.lanes {
			p.lanes[i].lastSeen = 0
		}
		p.reassembly.sequence, p.reassembly.sentBelow = 0, 0
		p.leaving.Store(false)
		if wasLive {
			e.peerDown(p)
		}
		wasLive = false
	}
	p.silence.Store(0)
	if !wasLive {
		e.config.Logger.Info("peer is live", "peer", e.config.HostName(p.id), "epoch", h.Epoch)
		e.beat(p)
		e.tellWorkers(func(w *worker) { w.waker.peerUp(p.id, restarted) })
	}
	return true
}

// takeBeat acts on a peer's heartbeat. The caller holds p.mu.
func (e *Engine) takeBeat(p *peer, beat codec.Beat) {
	p.leaving.Store(beat.Leaving)
	e.compareSleepers(p, beat.Sleepers)
	// On a long link the bulk lane is connected early, since that takes several round trips.
	becameLong := beat.Echo != 0 && p.distance.sample(time.Duration(e.recorder.Now()-beat.Echo))
	if (becameLong || beat.AwaitsPieces) && e.config.Level() > level.First {
		p.lanes[transport.Bulk].reportProgress()
	}
}
