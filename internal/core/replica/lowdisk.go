package replica

import (
	"slices"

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

// SparesDisk reports whether a host is low on disk, and the shard can do without it.
func (r *Replica) SparesDisk(h shard.HostID) bool {
	low := r.shared.LowDisks.Load()
	return low != nil && slices.Contains(low.Hosts, h) && r.Log().Config().HasQuorum(func(m raft.Member) bool {
		return !slices.Contains(low.Hosts, m.Host) && r.worker.Silence(m.Host) < raft.ElectionTicks && r.Health(m.Host) != codec.Failed
	})
}

// ignoresForLowDisk reports whether to drop a message, as if it were lost. An append
// without entries is dropped too, since an answer would have the leader send them all again.
func (r *Replica) ignoresForLowDisk(m *codec.Message) bool {
	switch low := r.shared.LowDisks.Load(); {
	case low == nil:
		return false
	case m.Kind == raft.MsgAppend:
		return low.Full && r.SparesDisk(r.shared.Host)
	}
	return m.Kind == raft.MsgTimeoutNow && !m.Pinned && r.SparesDisk(r.shared.Host)
}
