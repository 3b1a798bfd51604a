package clusterapi

import (
	"cmp"
	"slices"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

// hostNames turns identities into what people call the hosts.
type hostNames map[shard.HostID]string

func (s *clusterService) hostNames() hostNames {
	names := hostNames{0: ""}
	for _, m := range s.cluster.Host().Members() {
		names[m.ID] = apiconv.Text(m.Name)
		if m.Removed { // another host may have the name now
			names[m.ID] += "~" + m.ID.String()[:4]
		}
	}
	return names
}

func (n hostNames) of(id shard.HostID) string {
	if name, ok := n[id]; ok {
		return name
	}
	return id.String()
}

func (n hostNames) sorted(ids []shard.HostID) []string {
	names := make([]string, len(ids))
	for i, id := range ids {
		names[i] = n.of(id)
	}
	slices.Sort(names)
	return names
}

var phases = map[shard.Phase]pb.Phase{
	shard.Stable:  pb.Phase_PHASE_STABLE,
	shard.CatchUp: pb.Phase_PHASE_CATCH_UP,
	shard.Joint:   pb.Phase_PHASE_JOINT,
}

func (n hostNames) describe(s cluster.ShardStatus) *pb.Shard {
	status, m := s.Status, s.Status.Membership
	if status.Host == 0 {
		return &pb.Shard{
			Id: uint64(s.Range.Shard), Kind: apiconv.Text(s.Kind), Name: s.Name,
			Voters: n.sorted(s.Range.Hosts), OldSide: side(shard.Side{Voters: len(s.Range.Hosts)}),
			Pinned: s.Pinned, PinnedLeader: n.of(s.PinnedLeader),
		}
	}
	described := &pb.Shard{
		Id: uint64(s.Range.Shard), Kind: apiconv.Text(s.Kind), Name: s.Name, Leader: n.of(status.Leader), Term: status.Term,
		Voters: n.sorted(m.Voters), Outgoing: n.sorted(m.Outgoing), Learners: n.sorted(m.Learners),
		Phase: phases[m.Phase], Target: n.sorted(m.Target.Voters), Hold: m.Target.Hold,
		ConfigIndex: m.Index, ConfigCommitted: m.Committed, CommitIndex: status.Commit, Asleep: status.Asleep,
		OldSide: side(status.OldSide), NewSide: side(status.NewSide), Quorum: s.HasQuorum(),
		Pinned: s.Pinned, PinnedLeader: n.of(s.PinnedLeader),
	}
	for _, p := range status.Members {
		r := &pb.Replica{Host: n.of(p.Host), Reachable: p.Reachable, Lag: p.Lag, Copying: p.Copying, CopiedBytes: uint64(p.CopiedBytes)}
		r.Failure, r.Stuck, r.Outpaced = apiconv.Text(s.Failures[p.Host]), p.Stuck, p.Outpaced
		described.Replicas = append(described.Replicas, r)
	}
	slices.SortFunc(described.Replicas, func(a, b *pb.Replica) int { return cmp.Compare(a.GetHost(), b.GetHost()) })
	return described
}

func side(s shard.Side) *pb.Side {
	return &pb.Side{Voters: uint32(s.Voters), Reachable: uint32(s.Reachable)}
}

// hideKeys leaves out the bounds and names of shards, which are keys, and the causes of
// failures, which may quote any data.
func hideKeys(res *pb.ListShardsResponse) {
	res.KeysHidden = true
	for _, s := range append(slices.Clip(res.GetShards()), res.GetDirectory()) {
		if s == nil {
			continue
		}
		s.Keys, s.Name = nil, ""
		for _, r := range s.GetReplicas() {
			if r.GetFailure() != "" {
				r.Failure = "its host's log says why"
			}
		}
	}
}
