package api

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/daemon/admission"
	"github.com/rafthost/raft-host/kv"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
	"github.com/rafthost/raft-host/shard"
)

type backupService struct {
	store *kv.Store
	life  context.Context
}

// dumpWriter sends a dump in messages of bounded size.
type dumpWriter struct {
	life   context.Context
	stream rpc.BackupServiceDumpServerStream
}

func (w dumpWriter) Write(p []byte) (int, error) {
	for data := range slices.Chunk(p, responseBytes) {
		if w.life.Err() != nil {
			return 0, fmt.Errorf("%w: the host is stopping", apiconv.ErrUnavailable)
		}
		if err := w.stream.Send(&pb.DumpResponse{Data: data}); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

func (s *backupService) Dump(ctx context.Context, req *pb.DumpRequest, stream rpc.BackupServiceDumpServerStream) error {
	meter, ok := ctx.Value(meterKey{}).(*meter)
	if !ok {
		return errors.New("a dump needs a metered route")
	}
	meter.rest()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.life, cancel)()
	if req.GetAll() {
		return apiconv.Failure(s.dumpAll(ctx, stream))
	}
	index, err := s.store.Dump(ctx, shard.ID(req.GetShard()), dumpWriter{s.life, stream})
	if err != nil {
		return apiconv.Failure(err)
	}
	return stream.Send(&pb.DumpResponse{Index: index, Shard: req.GetShard()})
}

func (s *backupService) dumpAll(ctx context.Context, stream rpc.BackupServiceDumpServerStream) error {
	taken, err := s.store.Capture(ctx)
	if err != nil {
		return err
	}
	defer taken.Close()
	for _, id := range taken.Shards() {
		index, err := taken.Dump(ctx, id, dumpWriter{s.life, stream})
		if err != nil {
			return fmt.Errorf("%w: %w", apiconv.ErrUnavailable, err)
		}
		if err := stream.Send(&pb.DumpResponse{Index: index, Shard: uint64(id), HeldMicros: uint64(taken.Held().Microseconds())}); err != nil {
			return err
		}
	}
	return nil
}

func (s *backupService) Load(ctx context.Context, req *pb.LoadRequest) (*pb.LoadResponse, error) {
	// The parts of a restore take turns with the clients, as if they were all for one shard.
	client, claim := clientOf(ctx), admission.Claim{Cost: len(req.GetPart())}
	if err := client.Enter(ctx, claim); err != nil {
		return nil, apiconv.Failure(err)
	}
	defer client.Leave(claim)
	return &pb.LoadResponse{}, apiconv.Failure(s.store.Load(ctx, req.GetPart()))
}
