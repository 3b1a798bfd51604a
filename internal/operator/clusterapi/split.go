package clusterapi

import (
	"cmp"
	"context"
	"fmt"
	"sort"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
)

// Slots is a key space whose shards are runs of hash slots. The zero value is none.
type Slots struct {
	Kind  string
	Count int
	Key   func(slot int) string
}

// span returns the first and the last slot of a range of keys.
func (s Slots) span(start, end string) (first, last uint32) {
	slotAt := func(key string) int { return sort.Search(s.Count, func(slot int) bool { return s.Key(slot) >= key }) }
	if end == "" {
		return uint32(slotAt(start)), uint32(s.Count - 1)
	}
	return uint32(slotAt(start)), uint32(slotAt(end) - 1)
}

func (s *clusterService) SplitShard(ctx context.Context, req *pb.SplitShardRequest) (*pb.SplitShardResponse, error) {
	kind, key, err := s.splitPoint(req)
	if err != nil {
		return nil, apiconv.Failure(fmt.Errorf("%w: %w", apiconv.ErrInvalid, err))
	}
	id, err := s.cluster.Keys(kind).Split(ctx, key)
	return &pb.SplitShardResponse{Id: uint64(id)}, apiconv.Failure(err)
}

func (s *clusterService) splitPoint(req *pb.SplitShardRequest) (kind, key string, err error) {
	kind, slot := cmp.Or(req.GetKind(), s.slots.Kind), int(req.GetSlot())
	switch {
	case s.cluster.Keys(kind).Map() == nil:
		return "", "", fmt.Errorf("the cluster has no key space %.100q", kind)
	case kind != s.slots.Kind && (slot != 0 || len(req.GetKey()) == 0):
		return "", "", fmt.Errorf("the key space %q is split at a key, and not at a slot", kind)
	case kind != s.slots.Kind:
		return kind, string(req.GetKey()), nil
	case len(req.GetKey()) > 0:
		return "", "", fmt.Errorf("the key space %q is split at a slot, and not at a key", kind)
	case slot < 1 || slot >= s.slots.Count:
		return "", "", fmt.Errorf("the slot must be from 1 to %d", s.slots.Count-1)
	}
	return kind, s.slots.Key(slot), nil
}
