package controller

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/cluster/internal/placement"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// steadyTicks is how long a host is live before it is given anything. Hosts that
// start together are then planned for together, and one that flaps gets nothing.
const steadyTicks = 6

// A Monitor knows how long each host has been live, or not. Every host keeps its own,
// so a new leader of the directory does not start to wait for the dead afresh.
type Monitor struct {
	*Config
	Disks *Disks

	mu     sync.Mutex
	states map[shard.HostID]liveness
}

// NewMonitor returns a monitor that already hears its peers' warnings of low disks.
func NewMonitor(cfg *Config) *Monitor {
	c := &Monitor{Config: cfg, Disks: &Disks{Config: cfg, heard: map[shard.HostID]time.Time{}}, states: map[shard.HostID]liveness{}}
	cfg.Host.Handle(callLowDisk, c.Disks.serveWarning)
	return c
}

type liveness struct {
	live  bool
	since time.Time
}

// observe notes a host's state, and returns how long it has lasted.
func (c *Monitor) observe(m host.Member) liveness {
	c.mu.Lock()
	defer c.mu.Unlock()
	s, known := c.states[m.ID]
	if live := m.Live && !m.Resigned; !known || s.live != live {
		s = liveness{live, time.Now()}
		c.states[m.ID] = s
	}
	return s
}

// Run keeps this host's view of the others, and theirs of its disk, current.
func (c *Monitor) Run(ctx context.Context) {
	for {
		for _, m := range c.Host.Members() {
			c.observe(m)
		}
		c.Disks.check(ctx)
		if !peers.Sleep(ctx, c.Host, c.Tick) {
			return
		}
	}
}

// Hosts describes every host ever known to the planner. One that has been live
// for less than steady counts as down.
func (c *Monitor) Hosts(policy *directorypb.Policy, steady time.Duration) []placement.Host {
	members := c.Host.Members()
	named := map[string]bool{}
	for _, m := range members {
		named[m.Name] = named[m.Name] || !m.Removed && !slices.Contains(policy.GetDraining(), uint64(m.ID))
	}
	hosts := make([]placement.Host, len(members))
	for i, m := range members {
		s := c.observe(m)
		lasted := time.Since(s.since)
		h := placement.Host{ID: m.ID, Zone: m.Labels[placement.ZoneLabel], Live: s.live && lasted >= steady, Removed: m.Removed}
		switch {
		case m.Removed && !named[m.Name]:
			h.Mode = placement.Drop
		// A host whose name was taken over waits for its successor, so that each
		// shard gets one for the other in a single change. One that drains will take none.
		case m.Removed, slices.Contains(policy.GetDraining(), uint64(m.ID)):
			h.Mode = placement.Evacuate
		case !s.live && !policy.GetManual() && c.ReplaceAfter > 0 && lasted >= c.ReplaceAfter:
			h.Mode = placement.Evacuate
		case c.Disks.Low(m.ID):
			h.Mode = placement.Full
		}
		hosts[i] = h
	}
	return hosts
}
