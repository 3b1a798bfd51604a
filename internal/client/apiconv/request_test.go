package apiconv

import (
	"bytes"
	"context"
	"testing"

	"connectrpc.com/connect/v2/connectproto"
	"google.golang.org/protobuf/proto"

	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
)

func TestPartsAreCountedBeforeDecoding(t *testing.T) {
	for ops, refused := range map[int]bool{MaxParts - 2: false, MaxParts - 1: true} {
		txn := &pb.TxnRequest{Ops: make([]*pb.Op, ops)}
		data, err := proto.Marshal(&pb.PipelineRequest{Calls: []*pb.Call{{Request: &pb.Call_Txn{Txn: txn}}}})
		if err != nil {
			t.Fatal(err)
		}
		var req pb.PipelineRequest
		err = boundedCodec{connectproto.NewBinaryCodec(), func(context.Context, int) error { return nil }}.UnmarshalRead(t.Context(), bytes.NewReader(data), &req)
		if (err != nil) != refused || (len(req.GetCalls()) == 0) != refused {
			t.Errorf("%d operations: %v", ops, err)
		}
	}
}
