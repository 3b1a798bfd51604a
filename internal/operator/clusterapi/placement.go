package clusterapi

import (
	"context"
	"slices"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

func (s *clusterService) PlanBalance(ctx context.Context, _ *pb.PlanBalanceRequest) (*pb.PlanBalanceResponse, error) {
	steps, err := s.cluster.Plan(ctx)
	res, names := &pb.PlanBalanceResponse{Balance: s.cluster.Balancing()}, s.hostNames()
	for _, step := range steps {
		res.Steps = append(res.Steps, &pb.PlannedStep{
			Id: uint64(step.Shard), Reason: step.Reason, From: names.sorted(step.From), To: names.sorted(step.To),
			FromLeader: names.of(step.FromLeader), ToLeader: names.of(step.ToLeader),
		})
	}
	return res, apiconv.Failure(err)
}

func (s *clusterService) SetBalance(ctx context.Context, req *pb.SetBalanceRequest) (*pb.SetBalanceResponse, error) {
	return &pb.SetBalanceResponse{}, apiconv.Failure(s.cluster.SetBalance(ctx, req.GetOn()))
}

func (s *clusterService) SetReplicas(ctx context.Context, req *pb.SetReplicasRequest) (*pb.SetReplicasResponse, error) {
	return &pb.SetReplicasResponse{}, apiconv.Failure(s.cluster.SetReplicas(ctx, int(req.GetReplicas())))
}

func (s *clusterService) DrainHost(ctx context.Context, req *pb.DrainHostRequest) (*pb.DrainHostResponse, error) {
	member, err := s.cluster.Host().Lookup(req.GetHost())
	res := &pb.DrainHostResponse{}
	switch {
	case err != nil:
	case req.GetCheck():
		var left []shard.ID
		left, err = s.cluster.LeftToDrain(ctx, member.ID)
		for _, id := range left {
			res.ShardsLeft = append(res.ShardsLeft, uint64(id))
		}
	case req.GetCancel():
		err = s.cluster.CancelDrain(ctx, member.ID)
	default:
		err = s.cluster.Drain(ctx, member.ID)
	}
	return res, apiconv.Failure(err)
}

func (s *clusterService) RemoveHost(ctx context.Context, req *pb.RemoveHostRequest) (*pb.RemoveHostResponse, error) {
	member, err := s.cluster.Host().Lookup(req.GetHost())
	if err == nil {
		err = s.cluster.Expel(ctx, member.ID)
	} else if slices.ContainsFunc(s.cluster.Host().Members(), func(m host.Member) bool { return m.Name == req.GetHost() }) {
		err = nil // an earlier call removed it
	}
	return &pb.RemoveHostResponse{}, apiconv.Failure(err)
}

func (s *clusterService) RepairShard(ctx context.Context, req *pb.RepairShardRequest) (*pb.RepairShardResponse, error) {
	ids, err := s.shardIDs(req.GetId())
	if err != nil {
		return nil, err
	}
	member, err := s.cluster.Host().Lookup(req.GetHost())
	if err == nil {
		err = s.cluster.Repair(ctx, ids[0], member.ID)
	}
	return &pb.RepairShardResponse{}, apiconv.Failure(err)
}

func (s *clusterService) UnpinShards(ctx context.Context, req *pb.UnpinShardsRequest) (*pb.UnpinShardsResponse, error) {
	ids, err := s.shardIDs(req.GetIds()...)
	if err != nil {
		return nil, err
	}
	return &pb.UnpinShardsResponse{}, apiconv.Failure(s.cluster.Unpin(ctx, ids...))
}
