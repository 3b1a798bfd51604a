package cluster

import (
	"context"
	"iter"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/placement"
	"github.com/rafthost/raft-host/shard"
)

// minDirectoryVoters keeps the directory safe when the replication factor is lower.
const minDirectoryVoters = 3

// A layout is one look at the whole cluster, as the planner takes it.
type layout struct {
	hosts  map[shard.HostID]placement.Host
	groups []*group // in the order of input.Shards
	input  placement.Input
}

// A group is one shard, or the directory, with where it is wanted and where it is.
type group struct {
	ShardStatus
	wanted    *directorypb.Placement
	splitting bool
}

func (g *group) id() shard.ID { return g.Range.Shard }

// resting reports whether the group could begin a change.
func (g *group) resting() bool {
	m := g.Status.Membership
	return g.HasQuorum() && m.Phase == shard.Stable && m.Committed
}

// electing reports a group that should soon have a leader.
func (g *group) electing() bool {
	return g.Status.Leader == 0 && g.Status.OldSide.HasMajority() && len(g.Failures) == 0
}

// underWay reports whether the group is in a change that a controller began.
func (g *group) underWay() bool {
	m := g.Status.Membership
	return g.wanted.GetMoving() && m.Phase != shard.Stable && sameHosts(m.Target.Voters, hostIDs(g.wanted.GetVoters()))
}

// amended returns an assignment that holds only if the placement is as it was seen.
func amended(id shard.ID, seen *directorypb.Placement, change func(*directorypb.Placement)) *directorypb.Assignment {
	p := proto.CloneOf(seen)
	change(p)
	return &directorypb.Assignment{Shard: uint64(id), Placement: p, IfVersion: seen.GetVersion()}
}

func sameHosts(a, b []shard.HostID) bool {
	return len(a) == len(b) && !slices.ContainsFunc(a, func(h shard.HostID) bool { return !slices.Contains(b, h) })
}

func without(hosts []shard.HostID, id shard.HostID) []shard.HostID {
	return slices.DeleteFunc(slices.Clone(hosts), func(h shard.HostID) bool { return h == id })
}

// placements yields where each shard is wanted, and last the directory.
func (v *view) placements() iter.Seq2[shard.ID, *directorypb.Placement] {
	return func(yield func(shard.ID, *directorypb.Placement) bool) {
		for _, space := range v.directory.Spaces {
			for _, s := range space.Shards {
				if !yield(shard.ID(s.Id), s.Placement) {
					return
				}
			}
		}
		yield(DirectoryID, v.directory.Placement)
	}
}

func (v *view) placement(id shard.ID) *directorypb.Placement {
	for each, p := range v.placements() {
		if each == id {
			return p
		}
	}
	return nil
}

// look surveys the cluster. It wakes no shard.
func (c *Cluster) look(ctx context.Context, hosts []placement.Host) (*layout, error) {
	v, seen, err := c.survey(ctx)
	if err != nil {
		return nil, err
	}
	l := &layout{hosts: map[shard.HostID]placement.Host{}, input: placement.Input{Hosts: hosts, Replicas: int(v.directory.Replicas)}}
	for _, h := range hosts {
		l.hosts[h.ID] = h
	}
	splitting := map[shard.ID]bool{}
	for _, space := range v.directory.Spaces {
		for _, s := range space.Shards {
			if s.Split != nil {
				splitting[shard.ID(s.Id)] = true
			}
		}
	}
	for id, wanted := range v.placements() {
		g := &group{seen.describe("", rangeAt(id, wanted), wanted), wanted, splitting[id]}
		l.groups, l.input.Shards = append(l.groups, g), append(l.input.Shards, g.forPlanner(l.input.Replicas))
	}
	return l, nil
}

func (g *group) forPlanner(replicas int) placement.Shard {
	m := g.Status.Membership
	s := placement.Shard{
		ID: g.id(), Voters: m.Voters, Leader: g.Status.Leader, Size: replicas, Pinned: g.Pinned, PinnedLeader: g.PinnedLeader,
		Frozen: !g.resting() || g.splitting || g.wanted.GetMoving() || g.wanted.GetRebuild() != 0, Aside: g.id() == DirectoryID,
	}
	switch {
	case g.wanted.GetRebuild() != 0:
		rebuild := shard.HostID(g.wanted.GetRebuild())
		s.Voters = append(without(g.Range.Hosts, rebuild), rebuild)
	case g.Status.Host == 0:
		s.Voters = g.Range.Hosts
	case m.Phase != shard.Stable:
		s.Voters = m.Target.Voters
	case len(g.Failures) > 0:
		// It has no failure to spare for the sake of balance.
		s.Pinned, s.PinnedLeader = true, s.Leader
	}
	if s.Aside {
		s.Size = max(replicas, minDirectoryVoters, min(len(s.Voters), directoryFounders))
	}
	return s
}

// A Step is one thing that balancing would do: give a shard other voters, in one
// joint change, or another leader.
type Step struct {
	// Shard is the shard, or [DirectoryID].
	Shard shard.ID
	// Reason is "moving" for a change that has begun, and otherwise the most
	// urgent of "replace", "resize", "zones", "replicas" and "leaders".
	Reason string
	// From and To are the voters before and after.
	From, To []shard.HostID
	// FromLeader and ToLeader are the leaders before and after, or zero.
	FromLeader, ToLeader shard.HostID
}

// Plan lists what balancing is doing and would do, the most urgent first, even
// while it is off. It changes nothing, needs no quorum and wakes no shard.
func (c *Cluster) Plan(ctx context.Context) ([]Step, error) {
	l, err := c.look(ctx, c.places(&directorypb.Policy{Draining: c.policy().GetDraining()}, 0))
	if err != nil {
		return nil, err
	}
	var steps []Step
	for _, g := range l.groups {
		if m := g.Status.Membership; g.wanted.GetMoving() || g.wanted.GetRebuild() != 0 {
			if m.Phase == shard.Joint {
				m.Voters = m.Outgoing
			}
			steps = append(steps, Step{Shard: g.id(), Reason: "moving", From: m.Voters, To: g.Range.Hosts, FromLeader: g.Status.Leader})
		}
	}
	for _, s := range placement.Plan(l.input) {
		from := l.input.Shards[s.Shard]
		steps = append(steps, Step{from.ID, s.Reason.String(), from.Voters, s.Voters, from.Leader, s.Leader})
	}
	return steps, nil
}
