package api

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/daemon/rights"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

func (s *kvService) Scan(ctx context.Context, req *pb.ScanRequest) (*pb.ScanResponse, error) {
	return s.chargedScan(ctx, req)
}

func (s *kvService) ScanRange(ctx context.Context, req *pb.ScanRangeRequest) (*pb.ScanResponse, error) {
	return s.chargedScan(ctx, req)
}

func (s *kvService) chargedScan(ctx context.Context, req apiconv.ScanMessage) (*pb.ScanResponse, error) {
	res, err := s.scan(ctx, req)
	if err == nil {
		err = charge(ctx, 2*proto.Size(res)) // the page and its encoded copy
	}
	return res, apiconv.Failure(err)
}

func (s *kvService) scan(ctx context.Context, req apiconv.ScanMessage) (res *pb.ScanResponse, err error) {
	scan := apiconv.ScanFromProto(req)
	if err := rights.Range(admin.CallerOf(ctx), "scan", admin.Read, ops.Range{Prefix: scan.Prefix, From: scan.From, End: scan.End}); err != nil {
		return nil, err
	}
	err = clientOf(ctx).List(ctx, func() error {
		page, err := s.store.Scan(ctx, scan)
		res = apiconv.PageToProto(page)
		return err
	})
	return res, err
}

func (s *kvService) Count(ctx context.Context, req *pb.CountRequest) (*pb.CountResponse, error) {
	res, err := s.count(ctx, req)
	return res, apiconv.Failure(err)
}

func (s *kvService) count(ctx context.Context, req *pb.CountRequest) (*pb.CountResponse, error) {
	keys := ops.Range{Prefix: req.GetPrefix(), From: req.GetFrom(), End: req.GetEnd()}
	if err := rights.Range(admin.CallerOf(ctx), "count", admin.Read, keys); err != nil {
		return nil, err
	}
	var n int64
	err := clientOf(ctx).List(ctx, func() (err error) {
		n, err = s.store.CountRange(ctx, keys)
		return err
	})
	return &pb.CountResponse{Keys: uint64(n)}, err
}

func (s *kvService) DeleteRange(ctx context.Context, req *pb.DeleteRangeRequest) (*pb.DeleteRangeResponse, error) {
	keys := ops.Range{Prefix: req.GetPrefix(), From: req.GetFrom(), End: req.GetEnd()}
	if keys.IsZero() != req.GetAll() {
		return nil, apiconv.Failure(fmt.Errorf("%w: give a prefix or a bound, or else set all to delete every key", ops.ErrInvalid))
	}
	caller := admin.CallerOf(ctx)
	if err := rights.Range(caller, "delete range", admin.Write, keys); err != nil {
		return nil, apiconv.Failure(err)
	}
	if req.GetAll() { // it does what FLUSHALL does
		caller.LogAction(rpc.RangeServiceDeleteRangeProcedure, "all:true")
	}
	var n int64
	err := clientOf(ctx).List(ctx, func() (err error) {
		n, err = s.store.DeleteRange(ctx, keys)
		return err
	})
	return &pb.DeleteRangeResponse{Deleted: uint64(n)}, apiconv.Failure(err)
}
