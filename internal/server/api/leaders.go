package api

import (
	"context"
	"sync"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// leaders is who leads the shards of which this host has a replica. It only
// feeds hints to clients, so a wrong entry costs a hop.
type leaders struct {
	mu      sync.RWMutex
	byShard map[shard.ID]shard.HostID
}

func watchLeaders(ctx context.Context, h *host.Host) *leaders {
	l := new(leaders)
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

func (l *leaders) reload(ctx context.Context, h *host.Host) {
	replicas, _ := h.Replicas(ctx) // it fails only when the host stops
	byShard := make(map[shard.ID]shard.HostID, len(replicas))
	for _, r := range replicas {
		byShard[r.ID] = r.Leader
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.byShard = byShard
}

func (l *leaders) set(id shard.ID, leader shard.HostID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.byShard[id] = leader
}

// of returns zero when the leader is not known.
func (l *leaders) of(id shard.ID) uint64 {
	l.mu.RLock()
	defer l.mu.RUnlock()
	return uint64(l.byShard[id])
}
