package controller

import (
	"cmp"
	"context"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/cluster/internal/placement"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/shard"
)

// A Layout is the whole cluster at one survey, as the planner takes it.
type Layout struct {
	hosts  map[shard.HostID]placement.Host
	Groups []*Group // They are in the order of Input.Shards.
	Input  placement.Input
}

// A Group is one shard, or the directory, with where it is wanted and where it is.
type Group struct {
	ID        shard.ID
	Wanted    *directorypb.Placement
	Status    shard.Status
	Failures  map[shard.HostID]string
	splitting bool
}

// WantedVoters returns the voters that the directory has for the group.
func (g *Group) WantedVoters() []shard.HostID { return directory.HostIDs(g.Wanted.GetVoters()) }

// HasQuorum reports whether a shard has a leader that can commit.
func HasQuorum(s shard.Status) bool {
	return s.Leader != 0 && s.OldSide.HasMajority() && (s.Membership.Phase != shard.Joint || s.NewSide.HasMajority())
}

// minDirectoryVoters keeps the directory safe when the replication factor is lower.
const minDirectoryVoters = 3

// Stable reports whether the Group could begin a change.
func (g *Group) Stable() bool {
	m := g.Status.Membership
	return HasQuorum(g.Status) && m.Phase == shard.Stable && m.Committed
}

// electing reports a Group that should soon have a leader.
func (g *Group) electing() bool {
	return g.Status.Leader == 0 && g.Status.OldSide.HasMajority() && len(g.Failures) == 0
}

// underWay reports whether the Group is in a change that a controller began.
func (g *Group) underWay() bool {
	m := g.Status.Membership
	return g.Wanted.GetMoving() && m.Phase != shard.Stable && sets.Equal(m.Target.Voters, g.WantedVoters())
}

// Layout surveys the cluster. It wakes no shard.
func (sv *Surveyor) Layout(ctx context.Context, hosts []placement.Host) (*Layout, error) {
	v, seen, err := sv.Survey(ctx)
	if err != nil {
		return nil, err
	}
	l := &Layout{hosts: map[shard.HostID]placement.Host{}, Input: placement.Input{Hosts: hosts, Replicas: int(v.State.Replicas)}}
	for _, h := range hosts {
		l.hosts[h.ID] = h
	}
	splitting := map[shard.ID]bool{}
	for s := range directory.Shards(v.State) {
		splitting[shard.ID(s.Id)] = s.Split != nil
	}
	for id, wanted := range v.Placements() {
		g := seen.Group(id, wanted)
		g.splitting = splitting[id]
		l.Groups, l.Input.Shards = append(l.Groups, g), append(l.Input.Shards, g.forPlanner(l.Input.Replicas))
	}
	return l, nil
}

func (g *Group) forPlanner(replicas int) placement.Shard {
	m := g.Status.Membership
	s := placement.Shard{
		ID: g.ID, Voters: m.Voters, Leader: g.Status.Leader, Size: replicas, Pinned: g.Wanted.GetPinned(), PinnedLeader: shard.HostID(g.Wanted.GetLeader()),
		Frozen: !g.Stable() || g.splitting || g.Wanted.GetMoving() || g.Wanted.GetRebuild() != 0, Directory: g.ID == directory.ID,
	}
	switch {
	case g.Wanted.GetRebuild() != 0:
		rebuild := shard.HostID(g.Wanted.GetRebuild())
		s.Voters = append(sets.Without(g.WantedVoters(), rebuild), rebuild)
	case g.Status.Host == 0:
		s.Voters = g.WantedVoters()
	case m.Phase != shard.Stable:
		s.Voters = m.Target.Voters
	case len(g.Failures) > 0:
		// It has no failure to spare for the sake of balance.
		s.Pinned, s.PinnedLeader = true, s.Leader
	}
	if s.Directory {
		s.Size = max(replicas, minDirectoryVoters, min(len(s.Voters), directory.MaxFounders))
	}
	return s
}

// Preempt waits until a shard is out of the move that the controller marked in its
// earlier placement, and cancels that if it can.
func (c *Controller) Preempt(ctx context.Context, s host.Shard, earlier *directorypb.Placement, to shard.Change) error {
	for earlier.Moving {
		status, err := s.Status(ctx)
		g := Group{Status: status, Wanted: earlier}
		switch m := status.Membership; {
		case err != nil:
			return err
		case m.Phase == shard.Stable && m.Committed, m.Phase != shard.Stable && !g.underWay():
			return nil
		case g.underWay() && sets.Equal(m.Target.Voters, to.Voters) && sets.Equal(m.Target.Learners, to.Learners) && m.Target.Hold == to.Hold:
			return nil
		case m.Phase == shard.CatchUp:
			_ = s.CancelChange(ctx) // if it has gone joint since, it ends by itself
		}
		if !peers.Sleep(ctx, c.Host, c.Tick/32) {
			return cmp.Or(ctx.Err(), shard.ErrClosed)
		}
	}
	return nil
}
