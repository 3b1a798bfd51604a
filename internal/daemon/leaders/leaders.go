// Package leaders follows who leads the shards of which a host has a replica.
package leaders

import (
	"context"
	"sync"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// A Table only feeds hints to clients, so a wrong entry costs a hop.
type Table struct {
	mu      sync.RWMutex
	byShard map[shard.ID]shard.HostID
}

// Watch returns a table that is kept current until ctx ends.
func Watch(ctx context.Context, h *host.Host) *Table {
	l := new(Table)
	events := h.Events(ctx)
	go func() {
		l.reload(ctx, h)
		for e := range events {
			switch e.Kind {
			case host.LeaderChanged:
				l.set(e.Shard, e.Leader)
			case host.ReplicaFailed, host.ReplicaRemoved:
				l.set(e.Shard, 0)
			case host.EventsDropped:
				l.reload(ctx, h)
			}
		}
	}()
	return l
}

func (l *Table) reload(ctx context.Context, h *host.Host) {
	replicas, _ := h.Replicas(ctx) // it fails only when the host stops
	byShard := make(map[shard.ID]shard.HostID, len(replicas))
	for _, r := range replicas {
		byShard[r.ID] = r.Leader
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.byShard = byShard
}

func (l *Table) set(id shard.ID, leader shard.HostID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.byShard[id] = leader
}

// Of returns zero when the leader is not known.
func (l *Table) Of(id shard.ID) shard.HostID {
	l.mu.RLock()
	defer l.mu.RUnlock()
	return l.byShard[id]
}
