package host

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/registry"
	"github.com/rafthost/raft-host/internal/datadir"
	"github.com/rafthost/raft-host/shard"
)

const (
	registryCall = "host/registry"
	// registryLevel is the level from which the hosts agree on a shard's ID before they use it.
	registryLevel = 2
)

// errUnregistered refuses a request of level 1 that arrives after the level has risen.
var errUnregistered = errors.New("the cluster's level has risen, so the shard's ID must be registered first")

// A registrar connects a host to the registry of shard IDs.
type registrar struct {
	*registry.Registry
	host   *Host
	opened time.Time
	// introduced is closed once a new host has taken its place among the acceptors, or has tried to.
	introduced chan struct{}
	// founding is held from a check of the level until the engine has the shards that passed
	// it, so that the registry's list of this host's shards misses none.
	founding sync.Mutex
}

func openRegistrar(h *Host) (*registrar, error) {
	r := &registrar{host: h, opened: time.Now(), introduced: make(chan struct{})}
	var err error
	r.Registry, err = registry.Open(registry.Config{
		Self: h.ID(), FS: h.dir.fs, Dir: filepath.Join(h.config.Dir, datadir.Registry), Timeout: h.config.ElectionTimeout,
		Cluster: h.ClusterID, Hosts: h.belonging, Live: h.engine.Live, Held: r.held, AllHeld: r.allHeld, Fail: h.engine.Stop,
		Call: func(ctx context.Context, to shard.HostID, request []byte) ([]byte, error) {
			return h.mesh.Call(ctx, to, registryCall, request)
		},
	})
	if h.ClusterID() != 0 {
		close(r.introduced)
	}
	return r, err
}

func (r *registrar) inUse() bool { return r.host.Level() >= registryLevel }

// run keeps the acceptors in step with the cluster's hosts, until the host stops.
func (r *registrar) run() {
	h, ctx := r.host, r.host.engine.Context()
	select {
	case <-r.introduced:
	default:
		if h.mesh.Ready(ctx) != nil {
			return
		}
		if r.inUse() && slices.Contains(h.Founders(), h.ID()) {
			_ = r.Found(h.Founders()) // a failure stops the host
		} else {
			r.update(ctx)
		}
		close(r.introduced)
	}
	maintain := r.Maintainer()
	h.everyTimeout(func(ctx context.Context) {
		if r.inUse() {
			maintain(ctx)
		}
	})
}

// update brings the acceptors up to date if every host is up. If not, run does so later.
func (r *registrar) update(ctx context.Context) {
	if r.inUse() {
		_ = r.Update(ctx)
	}
}

func (r *registrar) awaitIntroduction(ctx context.Context) error {
	select {
	case <-r.introduced:
		return nil
	default:
	}
	select {
	case <-r.introduced:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-r.host.engine.Done():
		return r.host.engine.Err()
	}
}

func (r *registrar) serve(ctx context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	return r.Serve(ctx, request)
}

// found has the engine create shards, unless they come too late to do without the registry.
func (r *registrar) found(specs []codec.NewShard, done func(error)) {
	r.founding.Lock()
	defer r.founding.Unlock()
	if r.inUse() && slices.ContainsFunc(specs, func(s codec.NewShard) bool { return s.Limits.Level == 0 }) {
		done(errUnregistered)
	} else {
		r.host.engine.Create(specs, done)
	}
}

// holdings returns what this host's replicas tell of some shards, or with nil of all.
func (h *Host) holdings(ctx context.Context, ids []shard.ID) ([]engine.Holding, error) {
	var all []engine.Holding
	if err := h.await(ctx, func(done func(error)) {
		h.engine.Holdings(ids, func(held []engine.Holding) { all = held; done(nil) })
	}); err != nil {
		return nil, err
	}
	return all, nil
}

func (r *registrar) held(ctx context.Context, ids []shard.ID) (map[shard.ID]registry.Claim, error) {
	all, err := r.host.holdings(ctx, ids)
	claims := make(map[shard.ID]registry.Claim, len(all))
	for _, held := range all {
		c := registry.ClaimOf(held.Spec)
		switch {
		case held.Removed:
			c = registry.Claim{Origin: registry.Removed}
		case held.Started || c.Voters == 0:
			c.Origin = registry.Running
		}
		claims[held.Spec.ID] = c
	}
	return claims, err
}

func (r *registrar) allHeld(ctx context.Context) (map[shard.ID]registry.Claim, error) {
	r.founding.Lock()
	inUse := r.inUse()
	r.founding.Unlock()
	if !inUse {
		return nil, errors.New("this host has yet to hear that the level has risen")
	}
	return r.held(ctx, nil)
}

// register is Register, but also gives up when the host stops.
func (r *registrar) register(ctx context.Context, claims map[shard.ID]registry.Claim) (map[shard.ID]registry.Claim, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(r.host.engine.Context(), func() { cancel(r.host.engine.Err()) })()
	return r.Register(ctx, claims)
}

// registerChild reserves an ID for a shard's child. The parameters are no part of the
// claim, so that a split which the state machine refuses can be tried with others. The
// hosts are therefore asked even about a known claim: a replica of the child shows which
// parameters it took, and a split with others would give up a part that no shard takes.
func (r *registrar) registerChild(ctx context.Context, parent, child shard.ID, params []byte) error {
	if err := r.host.Ready(ctx); err != nil || !r.inUse() {
		return err
	}
	outcome, err := r.register(ctx, map[shard.ID]registry.Claim{child: {Origin: registry.Child, Parent: parent}})
	if err != nil {
		return err
	}
	switch c := outcome[child]; {
	case c.Origin == registry.Child && c.Parent == parent:
		if c.Params != 0 && c.Params != registry.Digest(params) {
			return fmt.Errorf("%w: %w: shard %d was split off with other parameters", shard.ErrRejected, shard.ErrIDTaken, child)
		}
	case c.Origin == registry.Running && c.Params == registry.Digest(params): // a repeat of a split of level 1
	case c.Origin == registry.Removed:
		return fmt.Errorf("%w: shard %d was removed, and an ID is never used again", shard.ErrIDTaken, child)
	default:
		// This split has certainly never run, just as if the state machine had refused it.
		return fmt.Errorf("%w: %w: shard %d is not a child of shard %d", shard.ErrRejected, shard.ErrIDTaken, child, parent)
	}
	return nil
}
