package router

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/shard"
)

// ErrWrongRange means that a shard does not own the keys, and did nothing. When a
// [Send] returns or wraps it, the router gets a newer map and tries again. It is a
// rejection so that [shard.Logic] can return it for keys that it has split off.
const ErrWrongRange = shard.Rejection("the shard does not own the key")

// ErrTryAnother means that a host did not serve a request, and that sending it
// again is safe. When a [Send] returns or wraps it, the router turns to the shard's
// next host.
var ErrTryAnother = errors.New("host unavailable")

const (
	fanOut   = 64
	minPause = 2 * time.Millisecond
	maxPause = 250 * time.Millisecond
)

// A Directory supplies maps. Its methods are called concurrently, but a Router
// runs one Refresh at a time.
type Directory interface {
	// Map returns the newest map at hand, at once, or nil before the first.
	Map() *Map
	// Refresh makes one attempt to get a newer map.
	Refresh(ctx context.Context) error
}

// A Target is where one attempt goes.
type Target struct {
	// Range is the whole of the shard's range.
	Range
	// From and To are the part of the range that [Router.Each] was asked for,
	// as Start and End are.
	From, To string
	// Host is the shard's leader if that is known, and otherwise one of Hosts.
	// It is zero when there are none.
	Host shard.HostID
}

// A Send makes one attempt at a request.
type Send func(ctx context.Context, to Target) error

// A Router sends requests to the shards that own their keys. It is safe for
// concurrent use, and has no goroutine of its own.
type Router struct {
	directory  Directory
	refreshing chan struct{}
	refreshes  atomic.Uint64

	mu      sync.RWMutex
	leaders map[shard.ID]shard.HostID
}

// New returns a router that takes its maps from d.
func New(d Directory) *Router {
	return &Router{directory: d, refreshing: make(chan struct{}, 1), leaders: map[shard.ID]shard.HostID{}}
}

// Route returns the target for a key, for callers that batch or pipeline their
// first attempts. It waits only when there is no map yet.
func (r *Router) Route(ctx context.Context, key string) (Target, error) {
	m, err := r.firstMap(ctx)
	if err != nil {
		return Target{}, err
	}
	return r.target(m.Find(key)), nil
}

// SetLeader records which host leads a shard. Zero forgets it.
func (r *Router) SetLeader(id shard.ID, host shard.HostID) {
	r.mu.RLock()
	known := r.leaders[id] == host
	r.mu.RUnlock()
	if !known {
		r.mu.Lock()
		r.leaders[id] = host
		r.mu.Unlock()
	}
}

// Do sends a request to the owner of a key, and again, with pauses, for as long
// as send asks for it and ctx lasts. If it fails after any attempt whose error
// was a [shard.ErrOutcomeUnknown], so is its own.
func (r *Router) Do(ctx context.Context, key string, send Send) error {
	var a attempts
	for {
		m, err := r.firstMap(ctx)
		if err != nil {
			return err
		}
		to := r.target(m.Find(key))
		if again, err := r.attempt(ctx, &a, m, to, send); !again {
			return err
		}
	}
}

// Each sends a request to every shard that owns keys from start up to but not
// including end, at most 64 at a time. An empty end is no bound. It retries as
// Do does, and the parts for which send succeeds cover those keys exactly once,
// even while ranges change. The first error ends it.
func (r *Router) Each(ctx context.Context, start, end string, send Send) error {
	m, err := r.firstMap(ctx)
	if err != nil {
		return err
	}
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(fanOut)
	for _, rng := range m.Ranges(start, end) {
		g.Go(func() error { return r.cover(ctx, max(start, rng.Start), earlierEnd(end, rng.End), send) })
	}
	return g.Wait()
}

// cover serves what was one range, piece by piece if it has since been split.
func (r *Router) cover(ctx context.Context, start, end string, send Send) error {
	var a attempts
	for ctx.Err() == nil {
		m := r.directory.Map()
		to := r.target(m.Find(start))
		to.From, to.To = start, earlierEnd(end, to.End)
		again, err := r.attempt(ctx, &a, m, to, send)
		if again {
			continue
		}
		if err != nil || to.To == end {
			return err
		}
		start, a = to.To, attempts{}
	}
	return a.failure(ctx.Err())
}

func earlierEnd(a, b string) string {
	if a == "" || b == "" {
		return a + b
	}
	return min(a, b)
}

// attempt sends once and, if that calls for another attempt, prepares for it.
func (r *Router) attempt(ctx context.Context, a *attempts, m *Map, to Target, send Send) (again bool, err error) {
	switch err = send(ctx, to); {
	case err == nil:
		return false, nil
	case errors.Is(err, ErrWrongRange):
		err = errors.Join(err, r.refresh(ctx, m))
	case errors.Is(err, ErrTryAnother):
		r.skipHost(to)
		// When every listed host has failed, the shard may have moved.
		if a.count > 0 && a.count%max(len(to.Hosts), 1) == 0 {
			err = errors.Join(err, r.refresh(ctx, m))
		}
	default:
		return false, a.failure(err)
	}
	if err := a.pause(ctx, err); err != nil {
		return false, err
	}
	return true, nil
}

func (r *Router) target(rng Range) Target {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return Target{Range: rng, From: rng.Start, To: rng.End, Host: r.choice(rng)}
}

func (r *Router) choice(rng Range) shard.HostID {
	if host := r.leaders[rng.Shard]; host != 0 || len(rng.Hosts) == 0 {
		return host
	}
	return rng.Hosts[uint64(rng.Shard)%uint64(len(rng.Hosts))]
}

// skipHost moves on from a failed host, unless another request already has.
func (r *Router) skipHost(to Target) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.choice(to.Range) != to.Host {
		return
	}
	delete(r.leaders, to.Shard)
	if n := len(to.Hosts); n > 0 {
		r.leaders[to.Shard] = to.Hosts[(slices.Index(to.Hosts, to.Host)+1)%n]
	}
}

func (r *Router) firstMap(ctx context.Context) (*Map, error) {
	var a attempts
	for {
		if m := r.directory.Map(); m != nil {
			return m, nil
		}
		err := r.refresh(ctx, nil)
		if m := r.directory.Map(); m != nil {
			return m, nil
		}
		if err := a.pause(ctx, errors.Join(errors.New("no map of the shards yet"), err)); err != nil {
			return nil, err
		}
	}
}

// refresh asks for a map to replace stale. Callers that wait together share one
// call to the directory.
func (r *Router) refresh(ctx context.Context, stale *Map) error {
	seen := r.refreshes.Load()
	select {
	case r.refreshing <- struct{}{}:
		defer func() { <-r.refreshing }()
	case <-ctx.Done():
		return nil
	}
	if r.directory.Map() != stale || r.refreshes.Load() != seen {
		return nil
	}
	defer r.refreshes.Add(1)
	return r.directory.Refresh(ctx)
}

// attempts is the history of one request.
type attempts struct {
	count   int
	unknown bool
}

// pause waits before another attempt. The first retry is immediate.
func (a *attempts) pause(ctx context.Context, cause error) error {
	a.unknown = a.unknown || errors.Is(cause, shard.ErrOutcomeUnknown)
	if a.count++; a.count > 1 {
		backoff.Sleep(ctx, backoff.Jitter(backoff.Delay(a.count-2, minPause, maxPause)))
	}
	if ctx.Err() != nil {
		return a.failure(fmt.Errorf("%w: %w", ctx.Err(), cause))
	}
	return nil
}

func (a *attempts) failure(err error) error {
	if a.unknown && !errors.Is(err, shard.ErrOutcomeUnknown) {
		return fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, err)
	}
	return err
}
