package sim

import (
	"errors"
	"slices"
	"time"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/core/replica"
)

// Until the level is raised, any host may be of the first release, or go back to it
// at its next start and read all that it has stored or that is still on its way to it.
// So every host is held to what that release can read, which covers every mix of
// binaries and every roll-back at once.

// startUpgrade decides when the level is raised: before the run, during it, or never.
func (w *world) startUpgrade() {
	switch at := w.tuning.raiseAt; {
	case at == 0:
		w.raised = true
		for _, h := range w.hosts {
			h.level = level.Max
		}
	case at < stormTime:
		w.after(at, func() {
			w.logf("the level is raised")
			w.raised = true
			w.reach(LevelRaised)
			for _, h := range w.hosts {
				h.hearOfLevel()
			}
		})
	}
}

// hearOfLevel has a host store the new level some time later, once it is running.
func (h *host) hearOfLevel() {
	w := h.world
	w.after(w.upTo(pick(w, 100*time.Millisecond, 8*time.Second)), func() {
		switch {
		case h.lost:
		case h.process == nil || w.now < h.pausedUntil:
			h.hearOfLevel()
		default:
			w.logf("host %d hears of level %d", h.id, level.Max)
			h.level = level.Max
		}
	})
}

// checkLevel holds bytes that a host sends or stores to a format of the first release.
func (h *host) checkLevel(verb string, check func([]byte) error, b []byte) {
	if h.world.raised {
		return
	}
	if err := check(b); err != nil {
		h.world.failf("level: host %d %s what a host of level 1 cannot read: %v", h.id, verb, err)
	}
}

// At level 1 a replica does not store where its shard's splits were, and names only the
// latest to others, so a follower can still be made to skip one. docs/deletion.md states
// this limit. A run that meets it has nothing more to show, and ends there.
var errFirstLevelLimit = errors.New("a split was skipped, as level 1 allows")

// splitRisk tracks the two conditions of that limit, for a child.
type splitRisk struct {
	// early is set if the split was carried out while some host was at level 1.
	early bool
	// unnamed is set once a replica of the parent that is past the split would not name it.
	unnamed bool
}

func (w *world) atFirstLevel() bool {
	return slices.ContainsFunc(w.survivors(), func(h *host) bool { return h.level == level.First })
}

// noteNaming looks at what a replica of a child's parent knows of the split.
func (g *group) noteNaming(parent *replica.Replica) {
	if g.risk.early && !g.risk.unnamed && g.lastCommitted() == g.split && parent.Log().Commit() >= g.split.Index {
		known := parent.Log().Splits(parent.Log().Commit())
		g.risk.unnamed = len(known) == 0 || known[len(known)-1].Term != g.split.Term
	}
}
