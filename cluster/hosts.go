package cluster

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/placement"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// ZoneLabel is the key, in [host.Config.Labels], of a host's failure zone. A
// host without one is a zone of its own.
const ZoneLabel = "zone"

// steadyTicks is how long a host is live before it is given anything. Hosts that
// start together are then planned for together, and one that flaps gets nothing.
const steadyTicks = 6

// HostStatus is a host as placement sees it.
type HostStatus struct {
	host.Member
	// Draining reports that it was told to give up its replicas.
	Draining bool
	// LowDisk reports that it has less free space than its [Config.MinFreeBytes].
	LowDisk bool
}

// Hosts lists the hosts that belong to the cluster, by name. It needs no quorum.
func (c *Cluster) Hosts() []HostStatus {
	var list []HostStatus
	for _, m := range c.host.Members() {
		if !m.Removed {
			list = append(list, HostStatus{m, slices.Contains(c.policy().GetDraining(), uint64(m.ID)), c.LowOnDisk(m.ID)})
		}
	}
	return list
}

func (c *Cluster) policy() *directorypb.Policy {
	if v := c.view.Load(); v != nil {
		return v.directory.Policy
	}
	return nil
}

// presence is how long each host has been live, or not. Every host keeps its own,
// so a new leader of the directory does not start to wait for the dead afresh.
type presence struct {
	mu     sync.Mutex
	spells map[shard.HostID]spell
}

type spell struct {
	live  bool
	since time.Time
}

// observe notes a host's state, and returns how long it has lasted.
func (p *presence) observe(m host.Member) spell {
	p.mu.Lock()
	defer p.mu.Unlock()
	s, known := p.spells[m.ID]
	if live := m.Live && !m.Resigned; !known || s.live != live {
		s = spell{live, time.Now()}
		p.spells[m.ID] = s
	}
	return s
}

// watchHosts keeps this host's view of the others, and theirs of its disk, current.
func (c *Cluster) watchHosts(ctx context.Context) {
	for {
		for _, m := range c.host.Members() {
			c.presence.observe(m)
		}
		c.checkDisk(ctx)
		if !c.sleep(ctx, c.tick) {
			return
		}
	}
}

// places describes every host ever known to the planner. One that has been live
// for less than steady counts as down.
func (c *Cluster) places(policy *directorypb.Policy, steady time.Duration) []placement.Host {
	members := c.host.Members()
	named := map[string]bool{}
	for _, m := range members {
		named[m.Name] = named[m.Name] || !m.Removed
	}
	hosts := make([]placement.Host, len(members))
	for i, m := range members {
		s := c.presence.observe(m)
		lasted := time.Since(s.since)
		h := placement.Host{ID: m.ID, Zone: m.Labels[ZoneLabel], Live: s.live && lasted >= steady}
		switch {
		case m.Removed && !named[m.Name]:
			h.Duty = placement.Gone
		// A host whose name was taken over waits for its successor, so that each
		// shard gets one for the other in a single change.
		case m.Removed, slices.Contains(policy.GetDraining(), uint64(m.ID)):
			h.Duty = placement.Shed
		case !s.live && !policy.GetManual() && c.replaceAfter > 0 && lasted >= c.replaceAfter:
			h.Duty = placement.Shed
		case c.LowOnDisk(m.ID):
			h.Duty = placement.Keep
		}
		hosts[i] = h
	}
	return hosts
}
