package raft

import "github.com/rafthost/raft-host/internal/base/prefetch"

// PrefetchParts asks for the memory outside the Node itself that the common messages use.
func (n *Node) PrefetchParts() {
	prefetch.Slice(n.log.entries)
	prefetch.At(n.log.entries, len(n.log.entries))
	prefetch.At(n.log.configs, 0)
	prefetch.At(n.disk.unsynced, 0)
	prefetch.Value(n.lead)
}

// PrefetchDetails comes after PrefetchParts, and asks for what those parts point to.
func (n *Node) PrefetchDetails() {
	if n.lead != nil {
		prefetch.Slice(n.lead.followers)
		prefetch.Value(n.log.Config())
	}
}
