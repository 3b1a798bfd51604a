package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

const (
	// refreshInterval paces a host's one background request, whose cost does
	// not depend on the number of shards.
	refreshInterval = 5 * time.Second
	// callTimeout bounds a question to a host that seems live but may not be.
	callTimeout = 3 * time.Second
)

// A Cluster is one host's part in a cluster. It is safe for concurrent use.
type Cluster struct {
	host    *host.Host
	log     *slog.Logger
	mapPath string
	spaces  map[string]*Keys
	// ownKinds is set if the application has kinds of shard outside its spaces.
	ownKinds bool

	// tick is half an election timeout, and paces placement.
	tick         time.Duration
	replaceAfter time.Duration
	maxMoves     int
	dir          string
	minFreeBytes int64
	presence     presence
	warnings     diskWarnings
	changes      atomic.Uint64

	view       atomic.Pointer[view]
	installing sync.Mutex
	ready      chan struct{} // closed once view is set
	obstacle   atomic.Pointer[error]

	stop    context.CancelFunc
	stopped chan struct{}
}

// Open opens the host, and founds or joins the cluster in the background. The
// founders' first proposal of Splits and Replicas holds for good, and a founding
// that a crash interrupts goes on at the next Open.
func Open(cfg Config) (*Cluster, error) {
	c, err := open(cfg)
	if err == nil {
		c.start(cfg)
	}
	return c, err
}

// open returns a cluster that does nothing by itself until start.
func open(cfg Config) (*Cluster, error) {
	var err error
	ownKinds := len(cfg.Host.Machines) > 0
	if cfg.Host.Machines, err = cfg.machines(); err == nil {
		err = checkMapFormat(cfg.Host.Dir)
	}
	if err != nil {
		if cfg.Host.Transport != nil {
			err = errors.Join(err, cfg.Host.Transport.Close())
		}
		return nil, err
	}
	h, err := host.Open(cfg.Host)
	if err != nil {
		return nil, err
	}
	c := &Cluster{
		host:    h,
		log:     cmp.Or(cfg.Host.Logger, slog.Default()).With("host", cfg.Host.Name),
		mapPath: filepath.Join(cfg.Host.Dir, mapName),
		spaces:  map[string]*Keys{},
		ready:   make(chan struct{}),
		stopped: make(chan struct{}),

		ownKinds:     ownKinds,
		tick:         cmp.Or(cfg.Host.ElectionTimeout, time.Second) / 2,
		replaceAfter: cmp.Or(cfg.ReplaceAfter, defaultReplaceAfter),
		maxMoves:     cmp.Or(cfg.MaxMoves, defaultMaxMoves),
		dir:          cfg.Host.Dir,
		minFreeBytes: cfg.MinFreeBytes,
		presence:     presence{spells: map[shard.HostID]spell{}},
		warnings:     diskWarnings{heard: map[shard.HostID]time.Time{}},
	}
	// The host would lead each shard by its ID, which is even only until one moves.
	h.BalanceLeaders(false)
	for _, s := range cfg.Spaces {
		c.spaces[s.Kind] = newKeys(c, s.Kind)
	}
	if err := c.loadMap(); err != nil {
		c.log.Warn("The stored map of shards is unusable; fetching it again", "file", c.mapPath, "error", err)
	}
	h.Handle(callMap, c.serveMap)
	h.Handle(callReplicas, c.serveReplicas)
	h.Handle(callNews, c.serveNews)
	h.Handle(callChanges, c.serveChanges)
	h.Handle(callLowDisk, c.serveLowDisk)
	return c, nil
}

func (c *Cluster) start(cfg Config) {
	ctx, stop := context.WithCancel(context.Background())
	c.stop = stop
	go c.run(ctx, cfg)
}

func (c *Cluster) run(ctx context.Context, cfg Config) {
	defer close(c.stopped)
	var chores sync.WaitGroup
	defer chores.Wait()
	chores.Go(func() { c.watchHosts(ctx) })
	chores.Go(func() { c.countChanges(ctx) })
	for pause := 10 * time.Millisecond; c.view.Load() == nil; pause = min(2*pause, time.Second) {
		err := c.enter(ctx, cfg)
		if err == nil {
			break
		}
		c.obstacle.Store(&err)
		if !c.sleep(ctx, pause) {
			return
		}
	}
	chores.Go(func() { c.tendSplits(ctx, cfg.Spaces) })
	chores.Go(func() { c.control(ctx) })
	for c.sleep(ctx, refreshInterval) {
		if err := c.refresh(ctx); err != nil {
			c.log.Debug("The map of shards was not refreshed", "error", err)
		}
	}
}

// sleep reports false if the cluster or its host stops first.
func (c *Cluster) sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
	case <-c.host.Done():
	}
	return false
}

// Ready waits until the shards exist and this host has their map. After a
// restart it returns at once, whatever the other hosts do.
func (c *Cluster) Ready(ctx context.Context) error {
	v, err := c.awaitView(ctx)
	if err != nil {
		return err
	}
	for kind := range c.spaces {
		if v.maps[kind] == nil {
			return errNoSpace(kind)
		}
	}
	return nil
}

func errNoSpace(kind string) error {
	return fmt.Errorf("the cluster was founded without the key space %q", kind)
}

func (c *Cluster) awaitView(ctx context.Context) (*view, error) {
	if v := c.view.Load(); v != nil {
		return v, nil
	}
	select {
	case <-c.ready:
		return c.view.Load(), nil
	case <-c.host.Done():
		return nil, cmp.Or(c.host.Err(), shard.ErrClosed)
	case <-ctx.Done():
		if cause := c.obstacle.Load(); cause != nil {
			return nil, fmt.Errorf("the cluster is not ready: %w (%s)", ctx.Err(), (*cause).Error())
		}
		return nil, fmt.Errorf("the cluster is not ready: %w", ctx.Err())
	}
}

// Host returns the host, for its members, events and shard handles.
func (c *Cluster) Host() *host.Host { return c.host }

// Replicas returns how many voters a shard should have, or zero until Ready.
func (c *Cluster) Replicas() int {
	if v := c.view.Load(); v != nil {
		return int(v.directory.Replicas)
	}
	return 0
}

// Close closes the host. To hand over its leaderships first, call
// [host.Host.Resign].
func (c *Cluster) Close() error {
	c.stop()
	<-c.stopped
	return c.host.Close()
}
