package mesh

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// A peer is another member, and this host's connections to it.
//
// Connections are closed by cancelling contexts, which never blocks. The
// contexts nest: life ends when the peer is removed, boot when it restarts,
// and session at a Redial. Dials belong to boot and connections to session, so
// that frequent Redials cannot starve a slow handshake.
type peer struct {
	m          *Mesh
	id         shard.HostID
	name       string
	knownSince time.Time

	life     context.Context
	remove   context.CancelFunc
	added    chan struct{} // closed once AddPeer has returned
	endpoint group         // whoever may call the Endpoint about this peer

	wake       [len(frameLanes)]runq.Signal   // cuts a sender's back-off short
	delivering [len(frameLanes)]chan struct{} // holds a token while a receiver runs
	connected  atomic.Bool                    // the control lane is up
	reach      reach
	news       runq.Signal // there may be records to gossip

	callBudgets

	mu                  sync.Mutex
	epoch               uint64
	addr                string
	boot, session       context.Context
	endBoot, endSession context.CancelFunc
	inbound             [len(frameLanes)]*link
	caller              *caller
}

func newPeer(m *Mesh, r record) *peer {
	p := &peer{
		m: m, id: r.id, name: r.name, knownSince: time.Now(),
		added: make(chan struct{}), news: runq.NewSignal(), callBudgets: newCallBudgets(),
	}
	for _, lane := range frameLanes {
		p.wake[lane], p.delivering[lane] = runq.NewSignal(), make(chan struct{}, 1)
	}
	p.life, p.remove = context.WithCancel(m.active)
	p.observe(r)
	return p
}

func (p *peer) run() {
	for _, lane := range frameLanes {
		p.endpoint.Go(func() { p.send(lane) })
	}
	p.gossip()
	p.endpoint.Wait()
	if p.m.current().members[p.id].removed {
		p.m.cfg.Logger.Info("a host was removed", "peer", p.name, "id", p.id)
		p.m.endpoint.RemovePeer(p.id)
	}
}

// observe notes the peer's record. A higher epoch means that every connection
// and dial to it is dead, whether or not the transport has noticed.
func (p *peer) observe(r record) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if r.epoch <= p.epoch {
		return
	}
	if p.endBoot != nil {
		p.endBoot()
	}
	p.epoch, p.addr = r.epoch, r.addr
	p.reach.set(false, false, false)
	p.boot, p.endBoot = context.WithCancel(p.life)
	p.newSession()
}

func (p *peer) newSession() {
	p.session, p.endSession = context.WithCancel(p.boot)
	for _, wake := range p.wake {
		wake.Notify()
	}
}

func (p *peer) live() bool {
	select {
	case <-p.added:
	default:
		return false
	}
	if !p.endpoint.enter() {
		return false
	}
	defer p.endpoint.leave()
	return p.m.endpoint.Live(p.id)
}

// Redial drops every connection to a peer, and dials again. It does not block.
func (m *Mesh) Redial(id shard.HostID) {
	if p := m.peer(id); p != nil {
		p.redial()
	}
}

func (p *peer) redial() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.endSession()
	p.newSession()
}

// DialBulk opens a connection on the bulk lane, which the peer hands to its
// Endpoint's ServeBulk. The context bounds the dial alone.
func (m *Mesh) DialBulk(ctx context.Context, id shard.HostID) (io.ReadWriteCloser, error) {
	p, err := m.await(ctx, id)
	if err != nil {
		return nil, err
	}
	l, err := p.connect(ctx, transport.Bulk, meshpb.Purpose_PURPOSE_BULK)
	if err != nil {
		return nil, p.unreachable(ctx, err)
	}
	return l, nil
}

// await finds a peer, once this host has a cluster.
func (m *Mesh) await(ctx context.Context, id shard.HostID) (*peer, error) {
	if err := m.Ready(ctx); err != nil {
		return nil, err
	}
	p := m.peer(id)
	if p == nil {
		return nil, fmt.Errorf("%w: %v", shard.ErrUnknownHost, id)
	}
	return p, nil
}

// unreachable words a failure to reach the peer. The cause is only quoted: a
// handshake's deadline must not pass for the caller's own.
func (p *peer) unreachable(ctx context.Context, cause error) error {
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case p.m.active.Err() != nil:
		return p.m.stopped()
	}
	return fmt.Errorf("%w: host %q: %s", ErrUnreachable, p.name, cause.Error())
}

// connect makes one connection. If the peer restarts meanwhile, it starts over.
func (p *peer) connect(ctx context.Context, lane transport.Lane, purpose meshpb.Purpose) (*link, error) {
	for {
		p.mu.Lock()
		boot, to := p.boot, target{addr: p.addr, name: p.name, id: p.id}
		p.mu.Unlock()
		agreed := p.m.current().agreed
		attempt, cancel := within(ctx, boot)
		conn, theirs, err := p.m.dial(attempt, to, lane, purpose)
		cancel()
		switch {
		case err == nil:
			if err := p.m.meet(theirs); err != nil {
				_ = conn.Close()
				return nil, err
			}
			return p.adopt(conn, theirs.GetFrom().GetEpoch(), agreed)
		case refusedFor(err, meshpb.Reason_REASON_REMOVED, meshpb.Reason_REASON_OLD_COPY):
			return nil, p.heed(err)
		case boot.Err() == nil || ctx.Err() != nil || p.life.Err() != nil:
			return nil, err
		}
	}
}

// heed stops this host if the peer's refusal is for good, and returns the refusal.
func (p *peer) heed(refusal error) error {
	switch {
	case refusedFor(refusal, meshpb.Reason_REASON_REMOVED) && p.life.Err() == nil:
		self := p.m.current().self()
		self.removed = true
		return errors.Join(refusal, p.m.learn(self))
	case refusedFor(refusal, meshpb.Reason_REASON_OLD_COPY):
		p.m.updating.lock()
		defer p.m.updating.unlock()
		p.m.retire(refusal)
	}
	return refusal
}

// A link is a connection that closes when its context ends.
type link struct {
	transport.Conn
	ctx context.Context
	end context.CancelFunc
}

// adopt ties a connection, made at the peer's given epoch, to the session. agreed
// is what this host knew before the handshake.
func (p *peer) adopt(conn transport.Conn, epoch uint64, agreed level.Versions) (*link, error) {
	l := &link{Conn: conn}
	p.mu.Lock()
	l.ctx, l.end = context.WithCancel(p.session)
	stale := epoch != p.epoch
	p.mu.Unlock()
	if st := p.m.current(); st.agreed != agreed && !st.members[p.id].promised.Covers(st.agreed) {
		stale = true // publish would have dropped it
	}
	context.AfterFunc(l.ctx, func() { _ = conn.Close() })
	if stale || l.ctx.Err() != nil {
		l.end()
		return nil, errors.New("the peer restarted or was removed, or the level rose")
	}
	return l, nil
}

// Close ends the link, and waits for the connection to close.
func (l *link) Close() error {
	defer l.end()
	return l.Conn.Close()
}
