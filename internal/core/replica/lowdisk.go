package replica

import (
	"slices"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// LowDisks says which hosts are low on disk. A shard that has a quorum without them
// does not let them lead. It never changes once it is shared.
//
// None of this bears on safety: to the protocol, a host that takes no entries is a slow one.
type LowDisks struct {
	Hosts []shard.HostID
	// Full is set if this host has so little room that it should store no more entries.
	Full bool
}

// SparesDisk reports whether a host is low on disk, and the shard can do without it,
// both now and after any change that is under way.
func (r *Replica) SparesDisk(h shard.HostID) bool {
	low := r.shared.LowDisks.Load()
	if low == nil || !slices.Contains(low.Hosts, h) {
		return false
	}
	hasRoom := func(m raft.Member) bool {
		return !slices.Contains(low.Hosts, m.Host) && r.worker.Silence(m.Host) < raft.ElectionTicks && r.Health(m.Host) != codec.Failed
	}
	var target shard.Side
	for _, m := range r.Log().Config().Members {
		if m.After == raft.Voter {
			if target.Voters++; hasRoom(m) {
				target.Reachable++
			}
		}
	}
	return target.HasMajority() && r.Log().Config().HasQuorum(hasRoom)
}

// needsLowHost reports whether a leader should pin its appends to a host. One that drops
// entries misses changes of members too, so it cannot tell by itself that it is needed.
func (r *Replica) needsLowHost(h shard.HostID) bool {
	low := r.shared.LowDisks.Load()
	return low != nil && slices.Contains(low.Hosts, h) && r.shared.Level() > level.First && !r.SparesDisk(h)
}

// ignoresForLowDisk reports whether to drop a message, as if it were lost. An append
// without entries is dropped too, since an answer would have the leader send them all
// again, or a snapshot. At level 1 no leader pins an append, so none is dropped.
func (r *Replica) ignoresForLowDisk(m *codec.Message) bool {
	switch low := r.shared.LowDisks.Load(); {
	case low == nil || m.Pinned:
		return false
	case m.Kind == raft.MsgAppend:
		return low.Full && r.shared.Level() > level.First && r.SparesDisk(r.shared.Host)
	}
	return m.Kind == raft.MsgTimeoutNow && r.SparesDisk(r.shared.Host)
}
