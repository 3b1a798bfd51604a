package sim

import (
	"time"

	"github.com/rafthost/raft-host/internal/testing/swarm"
)

// A step is something that a host does in a shard.
type step int

const (
	entryAppended step = iota
	configAppended
	configCommitted
	splitCommitted
	splitCarriedOut
	snapshotInstalled
	steps
)

// strike aims a fault at a moment that random ones would seldom hit: a host has just
// taken a step in a shard, and no other host has heard of it yet.
func (g *group) strike(h *host, after step) {
	w := g.world
	if w.calm || !w.chance(w.tuning.spite[after]) {
		return
	}
	do, d := w.tuning.strikes.Draw(w.random).Do, time.Second+w.upTo(w.tuning.longest)
	// The host is in the middle of a stage, and its frames leave after this event.
	w.after(0, func() { do(g, h, d) })
	if w.chance(w.tuning.mortality) {
		w.after(w.upTo(4*time.Second), h.lose)
	}
}

// A strike is a fault for a host that has just taken a step in a shard.
type strike func(g *group, h *host, d time.Duration)

func strikes() []swarm.Choice[strike] {
	return []swarm.Choice[strike]{
		{Name: "crash", Weight: 3, Do: func(g *group, h *host, _ time.Duration) { g.world.after(g.world.upTo(4*time.Millisecond), h.kill) }},
		{Name: "isolate", Weight: 1, Do: func(_ *group, h *host, d time.Duration) { h.isolate(d) }},
		{Name: "partition", Weight: 1, Do: func(g *group, _ *host, d time.Duration) { g.world.partition(d) }},
		{Name: "freeze", Weight: 3, Do: (*group).freeze},
		{Name: "lose", Weight: 1, Do: func(_ *group, h *host, _ time.Duration) { h.lose() }},
		{Name: "isolate a member", Weight: 1, Do: func(g *group, _ *host, d time.Duration) {
			g.world.host(pick(g.world, g.lastCommitted().config.Members...).Host).isolate(d)
		}},
		{Name: "swap the majority", Weight: 3, Do: (*group).swapMajority},
	}
}

func (g *group) freeze(h *host, d time.Duration) {
	g.world.reach(FrozenUnheard)
	h.pause(d)
}

// swapMajority cuts off the other members that have the last committed entry, and
// brings back those that lack it, so that the shard goes on with another majority.
func (g *group) swapMajority(h *host, d time.Duration) {
	w, e := g.world, g.lastCommitted()
	d = pick(w, d, 3*time.Second)
	for _, m := range e.config.Members {
		switch member := w.host(m.Host); {
		case member == h:
		case g.onDisk(member, m.Replica, e):
			w.logf("host %d is cut off for up to %v", member.id, d)
			member.cutOff(w.upTo(d))
		default:
			w.logf("host %d is reconnected", member.id)
			member.cutOff(0)
		}
	}
}
