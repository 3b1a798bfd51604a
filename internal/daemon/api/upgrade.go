package api

import (
	"context"

	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
)

func (s *clusterService) FinishUpgrade(ctx context.Context, _ *pb.FinishUpgradeRequest) (*pb.FinishUpgradeResponse, error) {
	h := s.cluster.Host()
	err := h.FinishUpgrade(ctx)
	return &pb.FinishUpgradeResponse{Level: h.Level()}, failure(err)
}
