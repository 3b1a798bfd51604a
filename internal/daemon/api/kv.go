package api

import (
	"context"
	"fmt"
	"math"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/daemon/admission"
	"github.com/rafthost/raft-host/internal/daemon/leaders"
	"github.com/rafthost/raft-host/internal/daemon/rights"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

type kvService struct {
	cluster *cluster.Cluster
	keys    *cluster.Keys
	store   *kv.Store
	leaders *leaders.Table
	life    context.Context
	adopt   func(ctx context.Context, traceparent, tracestate string) context.Context
}

func (s *kvService) Get(ctx context.Context, req *pb.GetRequest) (*pb.GetResponse, error) {
	txn := ops.Txn{Ops: []ops.Op{{Kind: ops.Get, Key: req.GetKey()}}}
	if req.GetStale() {
		txn.Consistency = ops.Stale
	}
	r, err := s.one(ctx, txn, nil)
	if err == nil && !r.Found {
		err = apiconv.Failure(ops.ErrNotFound)
	}
	return &pb.GetResponse{Value: r.Value, Version: r.Version, Expires: r.Expires}, err
}

func (s *kvService) Put(ctx context.Context, req *pb.PutRequest) (*pb.PutResponse, error) {
	op := ops.Op{Kind: ops.Put, Key: req.GetKey(), Value: req.GetValue()}
	if ttl := req.GetTtlMillis(); ttl != 0 {
		op.Expiry = ops.Expiry{Mode: ops.Relative, Millis: int64(min(ttl, math.MaxInt64))}
	}
	r, err := s.one(ctx, guarded(op, req.IfVersion), req.GetId())
	return &pb.PutResponse{Version: r.Version}, err
}

func (s *kvService) Delete(ctx context.Context, req *pb.DeleteRequest) (*pb.DeleteResponse, error) {
	r, err := s.one(ctx, guarded(ops.Op{Kind: ops.Delete, Key: req.GetKey()}, req.IfVersion), req.GetId())
	return &pb.DeleteResponse{Found: r.Found}, err
}

func (s *kvService) Increment(ctx context.Context, req *pb.IncrementRequest) (*pb.IncrementResponse, error) {
	op := ops.Op{Kind: ops.Increment, Key: req.GetKey(), N: 1}
	if req.By != nil {
		op.N = req.GetBy()
	}
	r, err := s.one(ctx, guarded(op, nil), req.GetId())
	return &pb.IncrementResponse{Value: r.N, Version: r.Version}, err
}

func guarded(op ops.Op, version *uint64) ops.Txn {
	txn := ops.Txn{Ops: []ops.Op{op}}
	if version != nil {
		txn.Guards = []ops.Guard{{Key: op.Key, N: *version}}
	}
	return txn
}

func (s *kvService) Txn(ctx context.Context, req *pb.TxnRequest) (*pb.TxnResponse, error) {
	outcome, err := s.do(ctx, apiconv.TxnFromProto(req), req.GetId())
	return apiconv.OutcomeToProto(outcome), err
}

func (s *kvService) one(ctx context.Context, txn ops.Txn, id *pb.RequestId) (ops.Result, error) {
	outcome, err := s.do(ctx, txn, id)
	if err != nil {
		return ops.Result{}, err
	}
	return outcome.Results[0], nil
}

func (s *kvService) do(ctx context.Context, txn ops.Txn, id *pb.RequestId) (outcome ops.Outcome, err error) {
	err = s.authorize(admin.CallerOf(ctx), &txn, id)
	if err == nil {
		outcome, err = s.admitAndRun(ctx, txn)
	}
	if err != nil {
		return ops.Outcome{}, apiconv.ToConnect(txnError(outcome, err))
	}
	return outcome, nil
}

// admitAndRun charges for the expected reply beforehand, so that a refusal is of a
// transaction that did not run.
func (s *kvService) admitAndRun(ctx context.Context, txn ops.Txn) (ops.Outcome, error) {
	claim, replyBytes, err := s.claimOf(&txn)
	if err != nil {
		return ops.Outcome{}, err
	}
	client := clientOf(ctx)
	if err := client.Enter(ctx, claim); err != nil {
		return ops.Outcome{Shard: claim.Shard}, err
	}
	defer client.Leave(claim)
	if err := charge(ctx, replyBytes); err != nil {
		return ops.Outcome{Shard: claim.Shard}, err
	}
	outcome, err := s.store.Do(ctx, txn)
	if err != nil {
		return outcome, err
	}
	if err = charge(ctx, max(valueBytes(outcome)-replyBytes, 0)); err != nil && txn.Writes() {
		err = fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, err)
	}
	return outcome, err
}

// claimOf also returns the bytes of the values that the transaction is expected to
// return, and of their encoded copy.
func (s *kvService) claimOf(txn *ops.Txn) (_ admission.Claim, replyBytes int, err error) {
	slot, _, err := txn.FirstSlot()
	if err != nil {
		return admission.Claim{}, 0, err
	}
	cost := s.store.Cost(txn)
	return admission.Claim{Shard: s.keys.Map().Find(ops.SlotKey(slot)).Shard, Cost: cost.Work}, 2 * cost.Reply, nil
}

func valueBytes(outcome ops.Outcome) (bytes int) {
	for i := range outcome.Results {
		bytes += len(outcome.Results[i].Value)
	}
	return bytes
}

// authorize checks that the caller may run a transaction, and gives it the request's identity, if there is one.
func (s *kvService) authorize(caller admin.Caller, txn *ops.Txn, id *pb.RequestId) error {
	if err := rights.Txn(caller, txn); err != nil || id == nil {
		return err
	}
	if id.GetClient() == 0 || id.GetSeq() == 0 || id.GetFloor() > id.GetSeq() {
		return fmt.Errorf("%w: a request's id needs a client, a seq, and a floor that is not above the seq", ops.ErrInvalid)
	}
	txn.ID = shard.RequestID{Client: caller.ClientID(id.GetClient()), Seq: id.GetSeq(), Floor: id.GetFloor(), Since: id.GetSince()}
	txn.SinceShard = shard.ID(id.GetShard())
	return nil
}

func txnError(outcome ops.Outcome, err error) *pb.Error {
	e := apiconv.ErrorToProto(err)
	e.Shard, e.Index = uint64(outcome.Shard), max(e.GetIndex(), outcome.Index)
	return e
}

func (s *kvService) Routes(_ context.Context, req *pb.RoutesRequest) (*pb.RoutesResponse, error) {
	return s.routes(req), nil
}

func (s *kvService) routes(req *pb.RoutesRequest) *pb.RoutesResponse {
	m := s.keys.Map()
	res := &pb.RoutesResponse{Version: m.Version()}
	for _, member := range s.cluster.Host().Members() {
		if !member.Removed {
			res.Addresses = append(res.Addresses, &pb.RoutesResponse_Address{Host: uint64(member.ID), ApiAddress: apiconv.Text(member.Labels[admin.AddrLabel])})
		}
	}
	if known := req.GetKnownVersion(); known != 0 && known >= m.Version() {
		return res
	}
	for _, r := range m.Ranges("", "") {
		first, _ := ops.SlotSpan(r.Start, r.End)
		route := &pb.RoutesResponse_Range{FirstSlot: uint32(first), Shard: uint64(r.Shard), Leader: uint64(s.leaders.Of(r.Shard))}
		for _, host := range r.Hosts {
			route.Hosts = append(route.Hosts, uint64(host))
		}
		res.Ranges = append(res.Ranges, route)
	}
	return res
}
