package apiconv

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"connectrpc.com/connect/v2/connectproto"
	"google.golang.org/protobuf/proto"

	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
	"github.com/rafthost/raft-host/shard"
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

func TestARefusalDuringDecodingKeepsItsCodeAndReason(t *testing.T) {
	server, mux := NewServer(func(next connect.ServerFunc) connect.ServerFunc { return next }), http.NewServeMux()
	rpc.RegisterKVServiceHandler(server, rpc.UnimplementedKVServiceHandler{})
	Mount(mux, server, func(context.Context, int) error { return shard.ErrBusy })
	host := httptest.NewServer(mux)
	defer host.Close()
	client := rpc.NewKVServiceClient(connect.NewClient(connecthttp.NewTransport(host.Client(), host.URL)))

	_, err := client.Put(t.Context(), &pb.PutRequest{Value: make([]byte, countedBytes)})
	if connect.CodeOf(err) != connect.CodeResourceExhausted || !errors.Is(FromConnect("host", err), shard.ErrBusy) {
		t.Errorf("with no memory to decode the request: %v", err)
	}
	newer := new(pb.PutRequest)
	newer.ProtoReflect().SetUnknown([]byte{0xf8, 0x07, 0x01}) // field 127
	_, err = client.Put(t.Context(), newer)
	if connect.CodeOf(err) != connect.CodeInvalidArgument || !errors.Is(FromConnect("host", err), ErrInvalid) {
		t.Errorf("with an unknown field: %v", err)
	}
}
