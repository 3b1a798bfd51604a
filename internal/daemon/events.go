package daemon

import (
	"iter"

	"github.com/rafthost/raft-host/host"
)

// logEvents records the comings and goings of replicas. Elections are left to
// the debug level, since one host's death can cause thousands.
func (s *Server) logEvents(events iter.Seq[host.Event]) {
	for e := range events {
		switch e.Kind {
		case host.SnapshotInstalled:
			s.log.Info("snapshot installed", "shard", e.Shard, "index", e.Index)
		case host.ReplicaRemoved:
			s.log.Info("replica removed", "shard", e.Shard)
		case host.LeaderChanged:
			s.log.Debug("leader changed", "shard", e.Shard, "leader", e.Leader.String(), "term", e.Term)
		}
	}
}
