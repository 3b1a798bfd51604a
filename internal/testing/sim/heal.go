package sim

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

// heal ends the faults and requires recovery. Nothing is asked of the shards at
// first, except to end the changes that wait for an operator, so that no request can
// hide a shard that would have slept without a leader. Lost hosts stay lost, and
// only at the end are their replicas dropped.
func (w *world) heal() {
	w.logf("the calm begins")
	w.calm = true
	w.network.heal()
	for _, h := range w.hosts {
		h.disk.SetHook(nil)
		h.tickGap = heartbeat
	}
	w.await("settle", w.unsettled)

	pending := 0
	for _, g := range w.groups {
		if !g.live() {
			continue
		}
		for _, h := range w.survivors() {
			pending++
			g.serve(h, func() { pending-- })
		}
		// One shard at a time stays within the smallest budgets.
		w.await("serve every host", func() string {
			if pending > 0 {
				return fmt.Sprint(pending, " calls are pending")
			}
			return ""
		})
	}
	w.await("settle again", func() string { return cmp.Or(w.dropLost(), w.unsettled()) })
}

// dropLost asks a shard that has lost members to go on without them, and says which.
func (w *world) dropLost() string {
	for _, g := range w.groups {
		if !g.live() {
			continue
		}
		if change, needed := g.withoutLost(); needed {
			if h := pick(w, w.hosts...); !h.busy() {
				h.submit(g, codec.OpChange, codec.EncodeChange(change), nil, ignore)
			}
			return fmt.Sprintf("shard %d keeps a lost member", g.spec.ID)
		}
	}
	return ""
}

// serve requires a write and a read through a host to succeed. A leader may still
// move for balance, and if the table of results is too small for all the hosts, it
// may then have forgotten the write. Only then is there another.
func (g *group) serve(h *host, done func()) {
	w := g.world
	g.write(h, 1, func(err error) {
		if errors.Is(err, shard.ErrOutcomeUnknown) && w.tuning.maxClients < uint64(len(w.hosts)) {
			g.serve(h, done)
			return
		}
		g.read(h, func(readErr error) {
			if done(); err != nil || readErr != nil {
				g.failf(h, "liveness: after healing, a write gave %v and a read %v", err, readErr)
			}
		})
	})
}

// await runs until there is no obstacle left.
func (w *world) await(goal string, obstacle func() string) {
	if w.runUntil(calmTime, func() bool { return obstacle() == "" }) || w.err != nil {
		return
	}
	var views strings.Builder
	for _, h := range w.hosts {
		if h.process != nil {
			h.process.engine.Peek(func(id shard.ID, r *replica.Replica) {
				s := r.Status()
				fmt.Fprintf(&views, "\n  shard %d on host %d: r%d term %d leader %d last %d commit %d applied %d asleep %v %s",
					id, h.id, r.Raft().Self.Replica, s.Term, s.Leader, s.Last, s.Commit, s.Applied, s.Asleep, describe(r.Log().Config()))
			})
		}
	}
	w.failf("liveness: the cluster does not %s: %s%s", goal, obstacle(), views.String())
}

// unsettled says what keeps the cluster from being wholly at rest, if anything.
func (w *world) unsettled() string {
	for _, h := range w.survivors() {
		if h.process == nil || w.now < h.pausedUntil {
			return fmt.Sprintf("host %d is down or paused", h.id)
		}
	}
	for _, g := range w.groups {
		if obstacle := g.unsettled(); obstacle != "" {
			return fmt.Sprintf("shard %d: %s", g.spec.ID, obstacle)
		}
	}
	for _, h := range w.survivors() {
		if calls := len(h.process.calls); calls > 0 {
			return fmt.Sprintf("host %d has not answered %d calls", h.id, calls)
		}
		usage := h.process.engine.Usage()
		if w.awaitsLost() {
			usage.Retained = 0
		}
		if usage.Queued, usage.Log = 0, 0; usage != (engine.Usage{}) {
			return fmt.Sprintf("host %d still holds %+v", h.id, usage)
		}
		files, _ := h.disk.List(filepath.Join(dataDir, engine.ImageDir))
		if images := slices.DeleteFunc(files, func(name string) bool { return !isImage(name) }); len(images) > len(w.groups) {
			return fmt.Sprintf("host %d keeps the snapshots %v", h.id, images)
		}
	}
	return ""
}

func (g *group) unsettled() string {
	switch {
	case !g.born():
		return ""
	case g.removed:
		return g.lingering()
	}
	w, last := g.world, g.lastCommitted()
	if last.config.Phase != shard.Stable {
		g.endChange()
		return "its change has not ended"
	}
	for _, h := range w.survivors() {
		member, belongs := last.config.On(h.id)
		r := h.process.watches[g.spec.ID-1].replica
		if !belongs {
			if obstacle := g.leftOn(h); obstacle != "" {
				return obstacle
			}
			continue
		}
		if r == nil || r.Raft().Self != member.Addr {
			return fmt.Sprintf("host %d lacks its replica", h.id)
		}
		s := r.Status()
		if s.Leader == 0 || w.host(s.Leader).lost || w.host(s.Leader).process.watches[g.spec.ID-1].leadTerm != s.Term {
			return fmt.Sprintf("host %d has no leader", h.id)
		}
		if !s.Asleep || s.Last != last.Index || s.Applied != last.Index {
			return fmt.Sprintf("host %d is not level and asleep", h.id)
		}
	}
	return ""
}

// leftOn says if a host that should have nothing of the shard has something.
func (g *group) leftOn(h *host) string {
	if h.process.watches[g.spec.ID-1].replica != nil || h.stores[g.spec.ID-1].latest().holds() != holdsNothing {
		return fmt.Sprintf("host %d keeps a removed replica or its data", h.id)
	}
	return ""
}
