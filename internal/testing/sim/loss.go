package sim

import (
	"slices"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// lose ends a host for good, disks and all, if every shard can do without it.
func (h *host) lose() {
	w := h.world
	if w.calm || h.lost {
		return
	}
	h.lost = true
	if slices.ContainsFunc(w.groups, func(g *group) bool { return g.live() && !g.survives() }) {
		h.lost = false
		return
	}
	w.logf("host %d is lost for good", h.id)
	if slices.ContainsFunc(w.groups, func(g *group) bool { return g.live() && g.hasLostVoter() }) {
		w.reach(VoterLost)
	}
	h.kill()
}

// survives reports whether the hosts that are left are a majority of both sides of
// every configuration that may yet be in effect. The new side of a catch-up counts,
// since the leader may have seen enough of it to go joint. A change that is asked for
// later is the protocol's concern: it must not go joint with hosts that are gone.
//
// A child that is not yet born will have a configuration that its parent has now.
func (g *group) survives() bool {
	majorities := func(c *raft.Config) bool { return g.majorityLeft(c, before) && g.majorityLeft(c, after) }
	committed := g.lastCommitted().config
	return majorities(committed) && !slices.ContainsFunc(g.configs, func(e *entry) bool {
		return e.prev.config == committed && !majorities(e.config)
	})
}

func (g *group) majorityLeft(c *raft.Config, side func(raft.Member) raft.Role) bool {
	all := voters(c, side)
	return 2*len(slices.DeleteFunc(slices.Clone(all), g.world.isLost)) > len(all)
}

// hasLostVoter reports whether a lost host will be a voter when any change under way has ended.
func (g *group) hasLostVoter() bool {
	return slices.ContainsFunc(voters(g.lastCommitted().config, after), g.world.isLost)
}

func (w *world) isLost(a raft.Addr) bool { return w.host(a.Host).lost }

// survivors returns the hosts that are not lost.
func (w *world) survivors() []*host {
	return slices.DeleteFunc(slices.Clone(w.hosts), func(h *host) bool { return h.lost })
}

// withoutLost returns the change that drops the lost members of a stable shard, if it has any.
func (g *group) withoutLost() (change shard.Change, needed bool) {
	for _, m := range g.lastCommitted().config.Members {
		switch {
		case g.world.isLost(m.Addr):
			needed = true
		case m.After == raft.Voter:
			change.Voters = append(change.Voters, m.Host)
		default:
			change.Learners = append(change.Learners, m.Host)
		}
	}
	return change, needed
}

// awaitsLost reports whether a shard has a lost member, for which the others keep log.
func (w *world) awaitsLost() bool {
	return slices.ContainsFunc(w.groups, func(g *group) bool {
		return g.live() && slices.ContainsFunc(g.lastCommitted().config.Members, func(m raft.Member) bool { return w.isLost(m.Addr) })
	})
}
