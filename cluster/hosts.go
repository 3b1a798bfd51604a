package cluster

import (
	"slices"

	"github.com/rafthost/raft-host/cluster/internal/placement"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// ZoneLabel is the key, in [host.Config.Labels], of a host's failure zone. A
// host without one is a zone of its own.
const ZoneLabel = placement.ZoneLabel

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
			list = append(list, HostStatus{m, slices.Contains(c.directory.Policy().GetDraining(), uint64(m.ID)), c.LowOnDisk(m.ID)})
		}
	}
	return list
}

// HasRoom reports whether a shard may grow: whether a majority of its voters are live
// and not low on disk, or none is low. Give it a range's Hosts before a write that would
// make the shard grow. While no host is low, it costs an atomic load.
func (c *Cluster) HasRoom(voters ...shard.HostID) bool { return c.monitor.Disks.HaveRoom(voters) }

// LowOnDisk reports whether any of the hosts has less free space than its [Config.MinFreeBytes].
func (c *Cluster) LowOnDisk(hosts ...shard.HostID) bool { return c.monitor.Disks.Low(hosts...) }
