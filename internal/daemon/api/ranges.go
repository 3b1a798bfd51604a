package api

import (
	"context"
	"fmt"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
)

// deleteRangeBytes is charged for a page of keys, and as much for their deletions in flight.
const deleteRangeBytes = 2 * scanBytes

func (s *kvService) Scan(ctx context.Context, req *pb.ScanRequest) (*pb.ScanResponse, error) {
	return s.chargedScan(ctx, req)
}

func (s *kvService) ScanRange(ctx context.Context, req *pb.ScanRangeRequest) (*pb.ScanResponse, error) {
	return s.chargedScan(ctx, req)
}

func (s *kvService) chargedScan(ctx context.Context, req apiconv.ScanMessage) (*pb.ScanResponse, error) {
	if err := charge(ctx, scanBytes); err != nil {
		return nil, failure(err)
	}
	res, err := s.scan(ctx, req)
	return res, failure(err)
}

func (s *kvService) scan(ctx context.Context, req apiconv.ScanMessage) (*pb.ScanResponse, error) {
	page, err := s.store.Scan(ctx, apiconv.ScanFromProto(req))
	return apiconv.PageToProto(page), err
}

func (s *kvService) Count(ctx context.Context, req *pb.CountRequest) (*pb.CountResponse, error) {
	// It holds less than a scan, but works as hard, and the charge bounds how many run.
	if err := charge(ctx, scanBytes); err != nil {
		return nil, failure(err)
	}
	res, err := s.count(ctx, req)
	return res, failure(err)
}

func (s *kvService) count(ctx context.Context, req *pb.CountRequest) (*pb.CountResponse, error) {
	n, err := s.store.CountRange(ctx, ops.Range{Prefix: req.GetPrefix(), From: req.GetFrom(), End: req.GetEnd()})
	return &pb.CountResponse{Keys: uint64(n)}, err
}

func (s *kvService) DeleteRange(ctx context.Context, req *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	keys := ops.Range{Prefix: req.GetPrefix(), From: req.GetFrom(), End: req.GetEnd()}
	if keys.IsZero() != req.GetAll() {
		return nil, failure(fmt.Errorf("%w: give a prefix or a bound, or else set all to delete every key", ops.ErrInvalid))
	}
	if err := charge(ctx, deleteRangeBytes); err != nil {
		return nil, failure(err)
	}
	n, err := s.store.DeleteRange(ctx, keys)
	return &pb.DeleteRangeResponse{Deleted: uint64(n)}, failure(err)
}
