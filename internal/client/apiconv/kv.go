package apiconv

import (
	"bytes"
	"math"

	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

// The API's enumerations have the numbers of their counterparts in ops.

// narrow turns a number that does not fit into one that the store refuses, and
// not into some other valid one.
func narrow[To ~uint8, From ~int32](n From) To { return To(min(uint32(n), math.MaxUint8)) }

// TxnToProto copies the keys and values, and leaves out the ID.
func TxnToProto(t *ops.Txn) *pb.TxnRequest {
	req := &pb.TxnRequest{Ops: make([]*pb.Op, len(t.Ops)), Partial: t.Partial, Consistency: pb.Consistency(t.Consistency), Turn: t.Turn}
	for _, g := range t.Guards {
		req.Guards = append(req.Guards, &pb.Guard{Key: bytes.Clone(g.Key), Test: pb.Guard_Test(g.Test), N: g.N})
	}
	for i, op := range t.Ops {
		req.Ops[i] = &pb.Op{
			Kind: pb.Op_Kind(op.Kind), Key: bytes.Clone(op.Key), Value: bytes.Clone(op.Value), N: op.N, End: op.End,
			ReturnPrevious: op.Return, Expiry: pb.Op_Expiry(op.Expiry.Mode), ExpiryMillis: op.Expiry.Millis,
		}
		for rest := op.If; rest != 0; rest &= rest - 1 {
			req.Ops[i].Conditions = append(req.Ops[i].Conditions, pb.Op_Condition(rest&-rest))
		}
	}
	return req
}

// TxnFromProto shares the keys and values, and leaves out the ID.
func TxnFromProto(req *pb.TxnRequest) ops.Txn {
	t := ops.Txn{Ops: make([]ops.Op, len(req.GetOps())), Partial: req.GetPartial(), Consistency: narrow[ops.Consistency](req.GetConsistency()), Turn: req.GetTurn()}
	for _, g := range req.GetGuards() {
		t.Guards = append(t.Guards, ops.Guard{Key: g.GetKey(), Test: narrow[ops.Test](g.GetTest()), N: g.GetN()})
	}
	for i, op := range req.GetOps() {
		t.Ops[i] = ops.Op{
			Kind: narrow[ops.Kind](op.GetKind()), Key: op.GetKey(), Value: op.GetValue(), N: op.GetN(), End: op.GetEnd(),
			Return: op.GetReturnPrevious(), Expiry: ops.Expiry{Mode: narrow[ops.ExpiryMode](op.GetExpiry()), Millis: op.GetExpiryMillis()},
		}
		for _, c := range op.GetConditions() {
			t.Ops[i].If |= narrow[ops.Condition](c)
		}
	}
	return t
}

// OutcomeToProto shares the values.
func OutcomeToProto(o ops.Outcome) *pb.TxnResponse {
	res := &pb.TxnResponse{Results: make([]*pb.Result, len(o.Results)), Time: o.Time, Shard: uint64(o.Shard), Index: o.Index, Turn: o.Turn}
	for i, r := range o.Results {
		res.Results[i] = &pb.Result{Failure: pb.Reason(r.Err), Found: r.Found, Changed: r.Changed, Value: r.Value, Version: r.Version, N: r.N, Expires: r.Expires}
	}
	return res
}

// OutcomeFromProto shares the values.
func OutcomeFromProto(res *pb.TxnResponse) ops.Outcome {
	o := ops.Outcome{Results: make([]ops.Result, len(res.GetResults())), Time: res.GetTime(), Shard: shard.ID(res.GetShard()), Index: res.GetIndex(), Turn: res.GetTurn()}
	for i, r := range res.GetResults() {
		o.Results[i] = ops.Result{
			Err: narrow[ops.Refusal](r.GetFailure()), Found: r.GetFound(), Changed: r.GetChanged(),
			Value: r.GetValue(), Version: r.GetVersion(), N: r.GetN(), Expires: r.GetExpires(),
		}
	}
	return o
}

// ScanToCall copies the keys. It asks for a ScanRange only if a Scan will not do, since
// hosts of the first release refuse one.
func ScanToCall(s ops.Scan) *pb.Call {
	plain := &pb.ScanRequest{
		Prefix: bytes.Clone(s.Prefix), From: bytes.Clone(s.From), Limit: uint32(min(s.Limit, ops.MaxPageEntries)),
		KeysOnly: s.KeysOnly || s.Bare, Bare: s.Bare, Stale: s.Stale,
		FirstSlot: uint32(min(s.FirstSlot, math.MaxInt32)), SlotCount: uint32(min(s.SlotCount, math.MaxInt32)),
	}
	if !s.Reverse && len(s.End) == 0 {
		return &pb.Call{Request: &pb.Call_Scan{Scan: plain}}
	}
	return &pb.Call{Request: &pb.Call_ScanRange{ScanRange: &pb.ScanRangeRequest{
		Prefix: plain.Prefix, From: plain.From, Limit: plain.Limit, KeysOnly: plain.KeysOnly, Bare: plain.Bare, Stale: plain.Stale,
		FirstSlot: plain.FirstSlot, SlotCount: plain.SlotCount, End: bytes.Clone(s.End), Reverse: s.Reverse,
	}}}
}

// A ScanMessage is a ScanRequest or a ScanRangeRequest.
type ScanMessage interface {
	GetPrefix() []byte
	GetFrom() []byte
	GetLimit() uint32
	GetKeysOnly() bool
	GetBare() bool
	GetStale() bool
	GetFirstSlot() uint32
	GetSlotCount() uint32
}

// ScanFromProto shares the keys.
func ScanFromProto(req ScanMessage) ops.Scan {
	scan := ops.Scan{
		Prefix: req.GetPrefix(), From: req.GetFrom(), Limit: int(req.GetLimit()),
		KeysOnly: req.GetKeysOnly(), Bare: req.GetKeysOnly() && req.GetBare(), Stale: req.GetStale(),
		FirstSlot: int(req.GetFirstSlot()), SlotCount: int(req.GetSlotCount()),
	}
	if req, ok := req.(*pb.ScanRangeRequest); ok {
		scan.End, scan.Reverse = req.GetEnd(), req.GetReverse()
	}
	return scan
}

// PageToProto shares the keys and values.
func PageToProto(p ops.Page) *pb.ScanResponse {
	res := &pb.ScanResponse{Entries: make([]*pb.Entry, len(p.Entries)), Next: p.Next}
	for i, e := range p.Entries {
		res.Entries[i] = &pb.Entry{Key: e.Key, Value: e.Value, Version: e.Version, Expires: e.Expires}
	}
	return res
}

// PageFromProto shares the keys and values.
func PageFromProto(res *pb.ScanResponse) ops.Page {
	p := ops.Page{Entries: make([]ops.Entry, len(res.GetEntries())), Next: res.GetNext()}
	for i, e := range res.GetEntries() {
		p.Entries[i] = ops.Entry{Key: e.GetKey(), Value: e.GetValue(), Version: e.GetVersion(), Expires: e.GetExpires()}
	}
	return p
}

// partBytes is more than a guard or an operation takes beside its key and value.
const partBytes = 64

// TxnBytes is an upper bound on a transaction's encoded size.
func TxnBytes(t *ops.Txn) int {
	n := partBytes
	for i := range t.Guards {
		n += partBytes + len(t.Guards[i].Key)
	}
	for i := range t.Ops {
		n += partBytes + len(t.Ops[i].Key) + len(t.Ops[i].Value)
	}
	return n
}

// MaxRequestBytes is the size limit of a message to the API. It leaves room for
// the largest transaction in JSON.
const MaxRequestBytes = 16 << 20
