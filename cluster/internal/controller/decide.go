package controller

import (
	"slices"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/placement"
	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/shard"
)

// actions are what one layout calls for.
type actions struct {
	*Layout
	transfers []placement.Step          // These move only a leader.
	queue     []move                    // These have not begun. The most urgent is first.
	active    []*Group                  // These are in a change, and count against the limit.
	records   []*directorypb.Assignment // These are not yet in the directory.
	misplaced misplaced
	retry     error // It is the last reason for another pass.
}

// decide has no clock and no I/O. previous is what the last pass found misplaced.
func decide(l *Layout, manual bool, previous misplaced) *actions {
	a := &actions{Layout: l, misplaced: misplaced{}}
	for i := range l.Groups {
		a.inspect(i, previous)
	}
	l.Input.EvacuateOnly = manual
	for _, step := range placement.Plan(l.Input) {
		if step.Reason == placement.Leaders {
			a.transfers = append(a.transfers, step)
		} else {
			a.queue = append(a.queue, move{l.Groups[step.Shard], step.Voters, step.Reason.String()})
		}
	}
	for i, m := range a.queue {
		// A shard refuses a target that names a removed host, even one that is its voter now.
		a.queue[i].to = slices.DeleteFunc(slices.Clone(m.to), a.removed)
	}
	if slices.ContainsFunc(l.Groups, (*Group).electing) {
		// The count of leaders is about to change.
		a.transfers, a.retry = nil, shard.ErrNoLeader
	}
	return a
}

type move struct {
	*Group
	to     []shard.HostID
	reason string
}

// inspect finds what the ith Group needs that is no matter for the planner.
func (a *actions) inspect(i int, previous misplaced) {
	g := a.Groups[i]
	m, rebuild := g.Status.Membership, shard.HostID(g.Wanted.GetRebuild())
	switch {
	case (g.underWay() || a.awaitsRemovedHost(g)) && HasQuorum(g.Status):
		a.active = append(a.active, g)
	case !g.Stable():
		if g.Wanted.GetMoving() {
			a.retry = errUnfinished
		}
	case g.splitting: // The end of the split changes the directory, which brings another pass.
	case g.Wanted.GetMoving(), rebuild != 0 && a.hosts[rebuild].Mode >= placement.Evacuate:
		a.recordMembers(g)
	case rebuild != 0 && slices.Contains(m.Voters, rebuild):
		a.queue = append(a.queue, move{g, sets.Without(m.Voters, rebuild), "repair"})
	case rebuild != 0:
		if a.hosts[rebuild].Live {
			a.queue = append(a.queue, move{g, append(slices.Clone(m.Voters), rebuild), "repair"})
		}
	case slices.ContainsFunc(m.Learners, a.evacuates):
		a.Input.Shards[i].Frozen = true
		a.queue = append(a.queue, move{g, m.Voters, placement.Replace.String()})
	case !sets.Equal(m.Voters, g.WantedVoters()):
		a.inspectMisplaced(g, previous)
	}
}

// misplaced holds the placement's version for each pinned shard that is stable on other hosts.
type misplaced map[shard.ID]uint64

// inspectMisplaced records where a shard really is: its members were changed past the
// directory, or it was split off during its parent's move, or the host that pinned
// it died. An operator's move may just be about to begin, so a pin gets a second look.
func (a *actions) inspectMisplaced(g *Group, previous misplaced) {
	if version := g.Wanted.GetVersion(); g.Wanted.GetPinned() && previous[g.ID] != version {
		a.misplaced[g.ID] = version
		a.retry = errUnfinished
		return
	}
	a.recordMembers(g)
}

func (a *actions) evacuates(id shard.HostID) bool { return a.hosts[id].Mode >= placement.Evacuate }

func (a *actions) removed(id shard.HostID) bool { return a.hosts[id].Removed }

// awaitsRemovedHost reports a move that can never end, whoever began it.
func (a *actions) awaitsRemovedHost(g *Group) bool {
	m := g.Status.Membership
	return m.Phase == shard.CatchUp && slices.ContainsFunc(m.Target.Voters, func(id shard.HostID) bool {
		return a.removed(id) && !slices.Contains(m.Voters, id)
	})
}

// recordMembers records where a stable Group is. A repair is two moves, and is over once
// the second has brought the replica back, or its host is going.
func (a *actions) recordMembers(g *Group) {
	voters, rebuild := g.Status.Membership.Voters, shard.HostID(g.Wanted.GetRebuild())
	a.records = append(a.records, directory.Amended(g.ID, g.Wanted, func(p *directorypb.Placement) {
		back := slices.Contains(g.Wanted.GetVoters(), uint64(rebuild)) && slices.Contains(voters, rebuild)
		p.Voters, p.Learners, p.Moving = directory.HostNumbers(voters), directory.HostNumbers(g.Status.Membership.Learners), false
		if back || a.evacuates(rebuild) {
			p.Rebuild = 0
		}
		if !slices.Contains(p.Voters, p.Leader) {
			p.Leader = 0
		}
	}))
}

func (m move) mark() *directorypb.Assignment {
	return directory.Amended(m.ID, m.Wanted, func(p *directorypb.Placement) { p.Voters, p.Moving = directory.HostNumbers(m.to), true })
}
