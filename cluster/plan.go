package cluster

import (
	"context"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/placement"
	"github.com/rafthost/raft-host/shard"
)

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
	l, err := c.surveyor.Layout(ctx, c.monitor.Hosts(&directorypb.Policy{Draining: c.directory.Policy().GetDraining()}, 0))
	if err != nil {
		return nil, err
	}
	var steps []Step
	for _, g := range l.Groups {
		if m := g.Status.Membership; g.Wanted.GetMoving() || g.Wanted.GetRebuild() != 0 {
			if m.Phase == shard.Joint {
				m.Voters = m.Outgoing
			}
			steps = append(steps, Step{Shard: g.ID, Reason: "moving", From: m.Voters, To: g.WantedVoters(), FromLeader: g.Status.Leader})
		}
	}
	for _, s := range placement.Plan(l.Input) {
		from := l.Input.Shards[s.Shard]
		steps = append(steps, Step{from.ID, s.Reason.String(), from.Voters, s.Voters, from.Leader, s.Leader})
	}
	return steps, nil
}
