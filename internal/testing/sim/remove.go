package sim

import (
	"math"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// wholeShard is the replica ID in the tombstone of a shard that was removed as a whole.
const wholeShard raft.ReplicaID = math.MaxUint64

// live reports whether a shard has been born and not removed, and so must keep its data and serve.
func (g *group) live() bool { return g.born() && !g.removed }

// askRemoval removes a shard on some hosts, and leaves it to them to tell the others.
// Like an application, it removes a parent only once its child has committed an entry.
func (g *group) askRemoval(*host) {
	w := g.world
	if !w.chance(0.3) || !g.isChild && (!g.kin.born() || g.kin.lastCommitted() == g.kin.split) {
		return
	}
	for _, id := range w.someHosts(1 + w.random.IntN(len(w.hosts))) {
		g.removeOn(w.host(id))
	}
}

func (g *group) removeOn(h *host) {
	if p := h.process; p != nil {
		g.world.logf("host %d removes shard %d", h.id, g.spec.ID)
		if !g.removed {
			g.world.reach(ShardRemoved)
		}
		g.removed = true
		p.engine.Remove([]shard.ID{g.spec.ID}, func(error) {})
		p.wakeStrands()
	}
}

// lingering finishes the removal of a shard, and says what is left of it, if anything.
func (g *group) lingering() string {
	for _, h := range g.world.survivors() {
		if h.disk.shards[g.spec.ID-1].Replica != wholeShard {
			g.removeOn(h)
			return "its removal is not stored on every host"
		}
		if obstacle := g.leftOn(h); obstacle != "" {
			return obstacle
		}
	}
	return ""
}
