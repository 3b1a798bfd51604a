package clusterapi

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/operator/access"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

type clusterService struct {
	cluster *cluster.Cluster
	slots   Slots
	program string
}

// shardIDs refuses ids that are not in the map, which the host would otherwise
// look for until the deadline.
func (s *clusterService) shardIDs(ids ...uint64) ([]shard.ID, error) {
	list := make([]shard.ID, len(ids))
	for i, id := range ids {
		if list[i] = shard.ID(id); !s.cluster.HasShard(list[i]) {
			return nil, apiconv.Failure(fmt.Errorf("%w: %d", apiconv.ErrNoSuchShard, id))
		}
	}
	slices.Sort(list)
	return slices.Compact(list), nil
}

func (s *clusterService) hostIDs(names []string) (ids []shard.HostID, _ error) {
	for _, name := range names {
		member, err := s.cluster.Host().Lookup(name)
		if err != nil {
			return nil, apiconv.Failure(err)
		}
		ids = append(ids, member.ID)
	}
	return ids, nil
}

func (s *clusterService) ListHosts(context.Context, *pb.ListHostsRequest) (*pb.ListHostsResponse, error) {
	res := &pb.ListHostsResponse{
		ClusterId: fmt.Sprintf("%016x", s.cluster.Host().ClusterID()), Balance: s.cluster.Balancing(), Replicas: uint32(s.cluster.Replicas()),
		Level: s.cluster.Host().Level(), Program: apiconv.Text(s.program), Restoring: s.cluster.Restoring(),
	}
	for _, h := range s.cluster.Hosts() {
		res.Hosts = append(res.Hosts, &pb.Host{
			Name: apiconv.Text(h.Name), Id: h.ID.String(), PeerAddress: apiconv.Text(h.Addr),
			ApiAddress: apiconv.Text(h.Labels[Label]), Zone: apiconv.Text(h.Labels[cluster.ZoneLabel]),
			Live: h.Live, Draining: h.Draining, LowDisk: h.LowDisk,
			Version: h.Version, MaxLevel: h.MaxLevel, MinLevel: h.MinLevel,
		})
	}
	return res, nil
}

func (s *clusterService) ListShards(ctx context.Context, req *pb.ListShardsRequest) (*pb.ListShardsResponse, error) {
	ids, err := s.shardIDs(req.GetIds()...)
	if err != nil {
		return nil, err
	}
	wanted := func(id shard.ID) bool {
		_, named := slices.BinarySearch(ids, id)
		return named
	}
	// Both surveys wait for a silent host, so they do it together.
	var directory cluster.ShardStatus
	directoryDone := make(chan error, 1)
	go func() {
		var err error
		if len(ids) == 0 || wanted(cluster.DirectoryID) {
			directory, err = s.cluster.Directory(ctx)
		}
		directoryDone <- err
	}()
	list := s.cluster.Shards
	if req.GetIncludeUnlisted() {
		list = s.cluster.AllShards
	}
	shards, err := list(ctx)
	if err := errors.Join(err, <-directoryDone); err != nil {
		return nil, apiconv.Failure(err)
	}
	res, names := new(pb.ListShardsResponse), s.hostNames()
	for _, status := range shards {
		if len(ids) == 0 || wanted(status.Range.Shard) {
			described := names.describe(status)
			ofSpace := status.Name == "" && status.Range.Generation > 0
			if described.Slotted = ofSpace && status.Kind == s.slots.Kind; described.GetSlotted() {
				described.FirstSlot, described.LastSlot = s.slots.span(status.Range.Start, status.Range.End)
			} else if ofSpace {
				described.Keys = &pb.KeyRange{Start: []byte(status.Range.Start), End: []byte(status.Range.End)}
			}
			res.Shards = append(res.Shards, described)
		}
	}
	if len(ids) == 0 {
		res.Directory = names.describe(directory)
	} else if wanted(cluster.DirectoryID) {
		res.Shards = append(res.Shards, names.describe(directory))
	}
	if access.CallerOf(ctx).Role() < access.Read {
		hideKeys(res)
	}
	return res, nil
}

func (s *clusterService) VerifyShards(ctx context.Context, req *pb.VerifyShardsRequest) (*pb.VerifyShardsResponse, error) {
	ids, err := s.shardIDs(req.GetIds()...)
	if err != nil {
		return nil, err
	}
	verdicts, err := s.cluster.Verify(ctx, ids...)
	res, names := new(pb.VerifyShardsResponse), s.hostNames()
	for _, v := range verdicts {
		verdict := &pb.Verdict{Id: uint64(v.Shard), Ok: v.OK(), Error: errorOrNil(v.Err)}
		for _, c := range v.Checksums {
			sum := &pb.Checksum{Host: names.of(c.Host), Failure: errorOrNil(c.Err).GetMessage(), Differs: slices.Contains(v.Differing, c.Host)}
			if c.Err == nil {
				sum.Index, sum.Sum = c.Index, c.Sum[:]
			}
			verdict.Checksums = append(verdict.Checksums, sum)
		}
		res.Verdicts = append(res.Verdicts, verdict)
	}
	return res, apiconv.Failure(err)
}

func (s *clusterService) MoveShards(ctx context.Context, req *pb.MoveShardsRequest) (*pb.MoveShardsResponse, error) {
	ids, err := s.shardIDs(req.GetIds()...)
	if err != nil {
		return nil, err
	}
	if len(ids) == 0 {
		return nil, apiconv.Failure(fmt.Errorf("%w: no shard is named", apiconv.ErrInvalid))
	}
	change := shard.Change{Hold: req.GetHold(), IfIndex: req.GetIfIndex()}
	if change.Voters, err = s.hostIDs(req.GetVoters()); err != nil {
		return nil, err
	}
	move := s.cluster.StartMove
	if req.GetWait() {
		move = s.cluster.Move
	}
	res := new(pb.MoveShardsResponse)
	err = move(ctx, change, ids...)
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, part := range joined.Unwrap() {
			if e, ok := errors.AsType[*cluster.ShardError](part); ok {
				res.Errors = append(res.Errors, &pb.ShardError{Id: uint64(e.Shard), Error: apiconv.ErrorToProto(e.Err)})
			}
		}
	}
	if len(res.GetErrors()) > 0 {
		return res, nil
	}
	return res, apiconv.Failure(err)
}

func (s *clusterService) FinishMove(ctx context.Context, req *pb.FinishMoveRequest) (*pb.FinishMoveResponse, error) {
	ids, err := s.shardIDs(req.GetId())
	if err != nil {
		return nil, err
	}
	return &pb.FinishMoveResponse{}, apiconv.Failure(s.cluster.Host().Shard(ids[0]).FinishChange(ctx))
}

func (s *clusterService) CancelMove(ctx context.Context, req *pb.CancelMoveRequest) (*pb.CancelMoveResponse, error) {
	ids, err := s.shardIDs(req.GetId())
	if err != nil {
		return nil, err
	}
	err = s.cluster.CancelMove(ctx, ids[0])
	if e, ok := errors.AsType[*cluster.ShardError](err); ok {
		err = e.Err
	}
	return &pb.CancelMoveResponse{}, apiconv.Failure(err)
}

func (s *clusterService) LeadShard(ctx context.Context, req *pb.LeadShardRequest) (*pb.LeadShardResponse, error) {
	ids, err := s.shardIDs(req.GetId())
	if err != nil {
		return nil, err
	}
	member, err := s.cluster.Host().Lookup(req.GetHost())
	if err == nil {
		err = s.cluster.Lead(ctx, ids[0], member.ID)
	}
	return &pb.LeadShardResponse{}, apiconv.Failure(err)
}
