package daemon

import (
	"iter"
	"log/slog"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// logEvents records the comings and goings of replicas. Elections are left to
// the debug level, since one host's death can cause thousands.
func (s *Server) logEvents(h *host.Host, events iter.Seq[host.Event]) {
	for e := range events {
		switch e.Kind {
		case host.SnapshotInstalled:
			s.log.Info("snapshot installed", "shard", e.Shard, "index", e.Index)
		case host.ReplicaRemoved:
			s.log.Info("replica removed", "shard", e.Shard)
		case host.LeaderChanged:
			if s.log.Enabled(s.life, slog.LevelDebug) {
				s.log.Debug("leader changed", "shard", e.Shard, "leader", nameOf(h, e.Leader), "term", e.Term)
			}
		}
	}
}

// nameOf is empty for a host that is not a member, such as the zero of no leader.
func nameOf(h *host.Host, id shard.HostID) string {
	for _, m := range h.Members() {
		if m.ID == id {
			return m.Name
		}
	}
	return ""
}
