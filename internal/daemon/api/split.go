package api

import (
	"context"
	"fmt"

	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
)

func (s *clusterService) SplitShard(ctx context.Context, req *pb.SplitShardRequest) (*pb.SplitShardResponse, error) {
	slot := req.GetSlot()
	if slot < 1 || slot >= ops.Slots {
		return nil, failure(fmt.Errorf("%w: the slot must be from 1 to %d", ops.ErrInvalid, ops.Slots-1))
	}
	id, err := s.cluster.Keys(kv.Kind).Split(ctx, ops.SlotKey(int(slot)))
	return &pb.SplitShardResponse{Id: uint64(id)}, failure(err)
}
