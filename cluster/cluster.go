package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/controller"
	"github.com/rafthost/raft-host/cluster/internal/coordinator"
	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/lifecycle"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/backoff"
)

// refreshInterval paces a host's one background request, whose cost does
// not depend on the number of shards.
const refreshInterval = 5 * time.Second

// A Cluster is one host's part in a cluster. It is safe for concurrent use.
type Cluster struct {
	host   *host.Host
	log    *slog.Logger
	spaces map[string]*Keys
	// nameable has the kinds whose shards may have names.
	nameable map[string]bool
	// ownKinds is set if the application has kinds of shard outside its spaces.
	ownKinds bool

	directory  *directory.Client
	monitor    *controller.Monitor
	surveyor   *controller.Surveyor
	controller *controller.Controller
	splitter   *splitter
	lifecycle  *lifecycle.Manager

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
		err = directory.CheckFormats(cfg.Host.Dir)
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
	log := cmp.Or(cfg.Host.Logger, slog.Default()).With("host", cfg.Host.Name)
	settings := &controller.Config{
		Host: h, Log: log, Dir: cfg.Host.Dir, MinFreeBytes: cfg.MinFreeBytes,
		Tick:         cmp.Or(cfg.Host.ElectionTimeout, time.Second) / 2,
		ReplaceAfter: cmp.Or(cfg.ReplaceAfter, defaultReplaceAfter),
		MaxMoves:     cmp.Or(cfg.MaxMoves, defaultMaxMoves),
	}
	c := &Cluster{host: h, log: log, spaces: map[string]*Keys{}, ownKinds: ownKinds, stopped: make(chan struct{})}
	c.directory = directory.NewClient(h, log, cfg.Host.Dir)
	c.monitor, c.surveyor = controller.NewMonitor(settings), controller.NewSurveyor(h, c.directory)
	c.lifecycle = lifecycle.New(settings, c.directory, c.monitor)
	c.controller = &controller.Controller{Config: settings, Directory: c.directory, Monitor: c.monitor, Surveyor: c.surveyor, Finish: c.lifecycle.Finish}
	c.splitter = &splitter{h, log, c.directory, c.spaces}
	// The host would lead each shard by its ID, which is even only until one moves.
	h.BalanceLeaders(false)
	for _, s := range cfg.Spaces {
		c.spaces[s.Kind] = newKeys(c, s)
	}
	h.Handle(doubtsCall, c.serveDoubts)
	h.Handle(coordinator.TurnCall, c.serveTurn)
	c.nameable = map[string]bool{}
	for kind := range cfg.Host.Machines {
		c.nameable[kind] = kind != directory.Kind && c.spaces[kind] == nil
	}
	return c, nil
}

func (c *Cluster) start(cfg Config) {
	ctx, stop := context.WithCancel(context.Background())
	c.stop = stop
	go c.run(ctx, cfg)
}

func (c *Cluster) run(ctx context.Context, cfg Config) {
	defer close(c.stopped)
	var tasks sync.WaitGroup
	defer tasks.Wait()
	tasks.Go(func() { c.monitor.Run(ctx) })
	tasks.Go(func() { c.surveyor.CountChanges(ctx) })
	for attempt := 0; c.directory.View() == nil; attempt++ {
		err := (&bootstrap{c.host, c.directory, cfg}).join(ctx)
		if err == nil {
			break
		}
		c.directory.NotReady.Store(&err)
		if !peers.Sleep(ctx, c.host, backoff.Delay(attempt, 10*time.Millisecond, time.Second)) {
			return
		}
	}
	tasks.Go(func() { c.splitter.run(ctx, cfg.Spaces) })
	tasks.Go(func() { c.controller.Run(ctx) })
	for _, k := range c.spaces {
		if k.coordinator != nil {
			tasks.Go(func() { k.coordinator.Run(ctx) })
		}
	}
	for peers.Sleep(ctx, c.host, refreshInterval) {
		if err := c.directory.Refresh(ctx); err != nil {
			c.log.Debug("The map of shards was not refreshed", "error", err)
		}
	}
}

// Ready waits until the shards exist and this host has their map. After a
// restart it returns at once, whatever the other hosts do.
func (c *Cluster) Ready(ctx context.Context) error {
	v, err := c.directory.Await(ctx)
	if err != nil {
		return err
	}
	for kind := range c.spaces {
		if v.Maps[kind] == nil {
			return errNoSpace(kind)
		}
	}
	return nil
}

func errNoSpace(kind string) error {
	return fmt.Errorf("the cluster was founded without the key space %q, and Cluster.AddSpace has not added it", kind)
}

// Host returns the host, for its members, events and shard handles.
func (c *Cluster) Host() *host.Host { return c.host }

// Replicas returns how many voters a shard should have, or zero until Ready.
func (c *Cluster) Replicas() int {
	if v := c.directory.View(); v != nil {
		return int(v.State.Replicas)
	}
	return 0
}

// Close closes the host. To hand over its leaderships first, call
// [host.Host.Resign].
func (c *Cluster) Close() error {
	c.stop()
	<-c.stopped
	return c.closeHost()
}

func (c *Cluster) closeHost() error {
	for _, k := range c.spaces {
		if k.coordinator != nil {
			k.coordinator.Close()
		}
	}
	return c.host.Close()
}
