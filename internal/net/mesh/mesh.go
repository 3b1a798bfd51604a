// Package mesh connects a host to its peers above a transport. It keeps the
// host's identity, founds or joins a cluster, spreads the member list, and
// carries frames, calls and bulk streams. It knows nothing of Raft.
//
// docs/hosts.md and docs/peers.md give the protocols.
package mesh

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

var (
	// ErrRefused is part of every error with which one host turns another away.
	ErrRefused = errors.New("refused")
	// ErrUnreachable means that no connection to the peer could be made, or
	// that it broke. If it broke during a call, the error is also
	// [shard.ErrOutcomeUnknown].
	ErrUnreachable = errors.New("peer unreachable")
	// ErrNoHandler means that the peer has no handler of that name, yet.
	ErrNoHandler = errors.New("no such handler")
)

// An Endpoint is what a Mesh carries traffic for. Its methods are called
// concurrently. They may call the Mesh's methods, except Close and Expel.
type Endpoint interface {
	// AddPeer comes before any other call about the peer, and only once
	// founding or joining is complete. It must not wait for the network.
	AddPeer(peer shard.HostID)
	// RemovePeer comes after the last Live, NextFrame and Deliver for a peer
	// that was expelled or replaced.
	RemovePeer(peer shard.HostID)
	// Live reports whether the peer was heard from lately.
	Live(peer shard.HostID) bool
	// Outgoing is signalled when NextFrame may have something. It is called
	// once for each lane, and the channel is never closed.
	Outgoing(peer shard.HostID, lane transport.Lane) <-chan struct{}
	// NextFrame takes a frame, whose first FrameHeaderBytes bytes are left
	// free, and is called until it returns nil. Either way it keeps spare,
	// which is nil or the previous frame's buffer.
	NextFrame(peer shard.HostID, lane transport.Lane, spare []byte) []byte
	// Deliver receives a frame without its header, and does not keep it. It
	// may block. An error closes the connection.
	Deliver(peer shard.HostID, lane transport.Lane, frame []byte) error
	// ServeBulk receives, on a goroutine of its own, a connection that the
	// peer opened with DialBulk. The connection is closed when it returns.
	ServeBulk(peer shard.HostID, conn io.ReadWriteCloser)
}

// A Mesh is one host's side of a cluster's connections. Its methods are safe
// for concurrent use.
type Mesh struct {
	cfg   Config
	id    shard.HostID
	epoch uint64
	fresh bool
	// formerAddr is what the host advertised in its last run, if any.
	formerAddr string
	endpoint   Endpoint
	log        *throttledLog

	// open ends at Close. active ends at a failure too: a failed host still
	// answers handshakes, so that the other side can log why.
	open, active context.Context
	close        context.CancelFunc
	deactivate   context.CancelCauseFunc
	closeOnce    func() error
	running      group

	ready      chan struct{}
	failed     chan error
	failOnce   sync.Once
	founding   foundingView
	missing    runq.Signal // a peer cannot be reached
	localCalls callBudgets
	agreed     atomic.Pointer[level.Versions]

	// updating orders changes to the identity file, and the calls of AddPeer
	// that follow from them. It is taken before mu.
	updating fairLock

	mu       sync.Mutex
	state    *state // immutable once here
	peers    map[shard.HostID]*peer
	handlers map[string]handler
}

// Open loads or creates the identity file and raises its epoch. It does not
// use the network. If it fails, the transport is still the caller's to close.
func Open(cfg Config) (*Mesh, error) {
	cfg, err := cfg.checked()
	if err != nil {
		return nil, err
	}
	st, former, err := boot(cfg)
	if err != nil {
		return nil, err
	}
	m := &Mesh{
		cfg: cfg, id: st.id, epoch: st.self().epoch, fresh: former.id == 0, formerAddr: former.addr, state: st,
		missing:    runq.NewSignal(),
		log:        newThrottledLog(cfg.Logger),
		ready:      make(chan struct{}),
		updating:   make(fairLock, 1),
		failed:     make(chan error, 1),
		founding:   foundingView{hellos: map[string]*meshpb.Hello{}, changed: runq.NewSignal()},
		localCalls: newCallBudgets(),
		peers:      map[shard.HostID]*peer{},
	}
	m.agreed.Store(&st.agreed)
	m.handlers = map[string]handler{routeGossip: m.serveGossip, routeHears: m.serveHears, routePromise: m.servePromise}
	m.open, m.close = context.WithCancel(context.Background())
	m.active, m.deactivate = context.WithCancelCause(m.open)
	m.closeOnce = sync.OnceValue(m.shutDown)
	return m, nil
}

// ID returns the identity of the host's data directory.
func (m *Mesh) ID() shard.HostID { return m.id }

// Epoch returns how many times the directory has been opened, this time included.
func (m *Mesh) Epoch() uint64 { return m.epoch }

// Fresh reports whether Open found no identity file.
func (m *Mesh) Fresh() bool { return m.fresh }

// Start begins to serve. Call it once. On a host that already belongs to a
// cluster it calls AddPeer for each member, and is ready, before it returns.
func (m *Mesh) Start(e Endpoint) {
	m.endpoint = e
	st := m.current()
	switch {
	case st.self().removed:
		m.fail(errRemoved(m.cfg))
	case st.established:
		m.updating.lock()
		m.publish(st)
		m.updating.unlock()
		m.missing.Notify() // a dial to an old address may take seconds to fail
	case st.cluster == 0 && len(m.cfg.Join) > 0 && m.cfg.Founders[m.cfg.Name] == "":
		m.running.Go(m.join)
	default:
		m.running.Go(m.found)
	}
	m.running.Go(m.acceptLoop)
	m.running.Go(m.search)
}

// Ready waits until the host has founded or joined its cluster. It returns a
// permanent refusal at once. If ctx ends first, the error says what the host
// was waiting for.
func (m *Mesh) Ready(ctx context.Context) error {
	select {
	case <-m.ready:
	case <-m.active.Done():
	case <-ctx.Done():
	}
	switch {
	case m.active.Err() != nil:
		return m.stopped()
	case m.isReady():
		return nil
	}
	if lastFailure := m.founding.lastFailure.Load(); lastFailure != nil {
		return fmt.Errorf("%w: %s", ctx.Err(), *lastFailure)
	}
	return ctx.Err()
}

// ClusterID returns the cluster's identity, or zero while the host has none.
func (m *Mesh) ClusterID() uint64 {
	if st := m.current(); st.established {
		return st.cluster
	}
	return 0
}

// Founders returns the founders' identities in the order of their names, or
// nil while the host has no cluster.
func (m *Mesh) Founders() []shard.HostID {
	st := m.current()
	if !st.established {
		return nil
	}
	ids := make([]shard.HostID, len(st.founders))
	for i, f := range st.founders {
		ids[i] = shard.HostID(f.GetId())
	}
	return ids
}

// Failed yields one error if the host stops for good: it is refused by the
// cluster, expelled or replaced, or cannot store its file. It is never closed.
func (m *Mesh) Failed() <-chan error { return m.failed }

// Close ends every connection, closes the transport, and waits for handlers
// and for calls of the Endpoint to return.
func (m *Mesh) Close() error { return m.closeOnce() }

func (m *Mesh) shutDown() error {
	m.close()
	err := m.cfg.Transport.Close()
	m.running.Wait()
	// The caller may unlock the directory next, so an Expel must not be writing.
	m.updating.lock()
	defer m.updating.unlock()
	return err
}

func (m *Mesh) fail(err error) {
	if m.open.Err() != nil {
		return
	}
	m.failOnce.Do(func() {
		m.cfg.Logger.Error("host cannot go on", "err", err)
		m.deactivate(err)
		m.failed <- err
	})
}

// stopped says why m.active ended. A host closes its mesh as soon as that fails, so
// the failure is given after Close too.
func (m *Mesh) stopped() error {
	switch cause := context.Cause(m.active); {
	case m.open.Err() == nil:
		return cause
	case cause == nil || errors.Is(cause, context.Cause(m.open)):
		return shard.ErrClosed
	default:
		return fmt.Errorf("%w: %w", shard.ErrClosed, cause)
	}
}

func (m *Mesh) isReady() bool {
	select {
	case <-m.ready:
		return true
	default:
		return false
	}
}

func (m *Mesh) current() *state {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.state
}
