package clusterapi

import (
	"context"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
)

type upgradeService struct{ host *host.Host }

func (s *upgradeService) FinishUpgrade(ctx context.Context, _ *pb.FinishUpgradeRequest) (*pb.FinishUpgradeResponse, error) {
	err := s.host.FinishUpgrade(ctx)
	return &pb.FinishUpgradeResponse{Level: s.host.Level()}, apiconv.Failure(err)
}
