package clusterapi

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/archive"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
	"github.com/rafthost/raft-host/shard"
)

// partBytes is the most of a backup that one message carries.
const partBytes = 256 << 10

type applicationService struct{ *clusterService }

func (s applicationService) Backup(ctx context.Context, _ *pb.BackupRequest, stream rpc.ApplicationServiceBackupServerStream) error {
	return apiconv.Failure(s.cluster.Backup(ctx, download{stream}))
}

// A download sends what is written to it.
type download struct {
	stream rpc.ApplicationServiceBackupServerStream
}

func (d download) Write(p []byte) (n int, err error) {
	for part := range slices.Chunk(p, partBytes) {
		if err := d.stream.Send(&pb.BackupResponse{Data: part}); err != nil {
			return n, err
		}
		n += len(part)
	}
	return n, nil
}

// Restore takes the caller's word for the check, since the host would otherwise need room on
// its disk for the whole backup. Each shard's own checksum is still tested before it is created.
func (s applicationService) Restore(ctx context.Context, stream rpc.ApplicationServiceRestoreServerStream) (*pb.RestoreResponse, error) {
	in := &upload{ctx: ctx, stream: stream}
	first, err := in.receive()
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err // Connect's own, which has a code and names the cause
	}
	summary, err := archive.DecodeSummary(first.GetSummary())
	if err != nil {
		return nil, apiconv.Failure(fmt.Errorf("%w: a restore must begin with the summary of its backup: %w", apiconv.ErrInvalid, err))
	}
	in.unread = first.GetData()
	err = s.cluster.Restore(ctx, archive.Checked{Reader: in, Summary: summary})
	return &pb.RestoreResponse{}, apiconv.Failure(invalidIf(err, cluster.ErrBadBackup, cluster.ErrNotEmpty))
}

// An upload reads the data of a restore's messages, and holds one of them at a time.
type upload struct {
	ctx    context.Context
	stream rpc.ApplicationServiceRestoreServerStream
	unread []byte
}

func (u *upload) receive() (*pb.RestoreRequest, error) {
	defer awaitMessage(u.ctx)()
	return u.stream.Receive()
}

func (u *upload) Read(p []byte) (int, error) {
	for len(u.unread) == 0 {
		req, err := u.receive()
		if err != nil {
			return 0, err
		}
		u.unread = req.GetData()
	}
	n := copy(p, u.unread)
	u.unread = u.unread[n:]
	return n, nil
}

// invalidIf blames the request for err, if that has one of the causes.
func invalidIf(err error, causes ...error) error {
	if slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) }) {
		return refusalError{err}
	}
	return err
}

// A refusalError is an [apiconv.ErrInvalid] that keeps its own words.
type refusalError struct{ error }

func (e refusalError) Unwrap() []error { return []error{apiconv.ErrInvalid, e.error} }

func (s applicationService) DeleteShard(ctx context.Context, req *pb.DeleteShardRequest) (*pb.DeleteShardResponse, error) {
	names := s.cluster.Names(req.GetKind())
	id, err := names.Find(ctx, req.GetName())
	if errors.Is(err, cluster.ErrNoName) {
		err = fmt.Errorf("%w: no %s is named %q", apiconv.ErrNoSuchShard, req.GetKind(), req.GetName())
	} else if err == nil {
		err = names.Delete(ctx, req.GetName())
	}
	return &pb.DeleteShardResponse{Id: uint64(id)}, apiconv.Failure(invalidIf(err, cluster.ErrInvalidName))
}

func (s applicationService) ForceShard(ctx context.Context, req *pb.ForceShardRequest) (*pb.ForceShardResponse, error) {
	ids, err := s.shardIDs(req.GetId())
	if err != nil {
		return nil, err
	}
	options := host.ForceOptions{AcceptDataLoss: req.GetAcceptDataLoss()}
	if options.Lost, err = s.hostIDs(req.GetLost()); err != nil {
		return nil, err
	}
	names := s.hostNames() // before the lost hosts are expelled, which marks their names
	plan, err := s.cluster.Force(ctx, ids[0], options)
	if err != nil && !errors.Is(err, shard.ErrDataLoss) {
		return nil, apiconv.Failure(err)
	}
	return &pb.ForceShardResponse{
		Survivor: names.of(plan.Survivor), LastIndex: plan.Last, CommitIndex: plan.Commit,
		Voters: names.sorted(plan.Voters), Learners: names.sorted(plan.Learners),
		Expelled: names.sorted(plan.Expelled), Deleted: names.sorted(plan.Deleted),
	}, nil
}

func (s applicationService) ListDoubts(ctx context.Context, _ *pb.ListDoubtsRequest) (*pb.ListDoubtsResponse, error) {
	res := new(pb.ListDoubtsResponse)
	for _, d := range s.cluster.Doubts(ctx) {
		res.Doubts = append(res.Doubts, &pb.ListDoubtsResponse_Doubt{
			Transaction: apiconv.Text(d.ID), Shard: uint64(d.Shard), Keys: d.Keys, AgeMillis: uint64(max(time.Since(d.Since).Milliseconds(), 0)),
			Cause: apiconv.Text(d.Cause), Settled: !d.Settled.IsZero(), Committed: d.Committed,
		})
	}
	return res, nil
}
