package client_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"

	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

// The fake cluster has two shards, and these keys are in them.
var keyIn1, keyIn2 = []byte("b"), []byte("a")

// readIndex is the index that the fake cluster's reads report.
const readIndex = 100

// A fakeCluster answers reads itself, and shows each write to the test.
type fakeCluster struct {
	t      *testing.T
	writes chan write
	addrs  []string // by host, from 1
	// greeting, once set, is that of the first host.
	greeting atomic.Pointer[pb.PipelineResponse]
	// staleAddrs, once set, is given in place of addrs in the next routes.
	staleAddrs atomic.Pointer[[]string]
}

// A write is one attempt that has reached a host.
type write struct {
	*pb.RequestId
	host    uint64
	batch   *pb.PipelineRequest
	reply   func(*pb.Reply)
	dropAll func()
}

func (w write) succeed(leader uint64) {
	w.reply(&pb.Reply{Leader: leader, Response: &pb.Reply_Txn{Txn: &pb.TxnResponse{Results: []*pb.Result{{N: 1}}, Shard: w.GetShard(), Index: readIndex + w.GetSeq()}}})
}

func (w write) fail(e *pb.Error) { w.reply(&pb.Reply{Response: &pb.Reply_Error{Error: e}}) }

// newFakeCluster starts a host for each cluster identity given.
func newFakeCluster(t *testing.T, clusters ...uint64) *fakeCluster {
	f := &fakeCluster{t: t, writes: make(chan write, 1024)}
	var servers []*httptest.Server
	for i, cluster := range clusters {
		service, mux := connect.NewServer(), http.NewServeMux()
		rpc.RegisterKVServiceHandler(service, &fakeHost{fake: f, id: uint64(i + 1), cluster: cluster})
		connecthttp.Mount(mux, service)
		server := httptest.NewUnstartedServer(mux)
		server.Config.Protocols = new(http.Protocols)
		server.Config.Protocols.SetUnencryptedHTTP2(true)
		f.addrs, servers = append(f.addrs, server.Listener.Addr().String()), append(servers, server)
	}
	for _, server := range servers {
		server.Start()
		t.Cleanup(server.Close)
	}
	return f
}

// client knows only the first host's address.
func (f *fakeCluster) client() *client.Client {
	c, err := client.New(client.Config{Endpoints: f.addrs[:1], Timeout: time.Minute})
	if err != nil {
		f.t.Fatal(err)
	}
	f.t.Cleanup(func() { _ = c.Close() })
	return c
}

func (f *fakeCluster) next() write {
	f.t.Helper()
	select {
	case w := <-f.writes:
		return w
	case <-time.After(time.Minute):
		f.t.Fatal("no write arrived")
		return write{}
	}
}

type fakeHost struct {
	rpc.UnimplementedKVServiceHandler
	fake        *fakeCluster
	id, cluster uint64
}

func (h *fakeHost) Pipeline(ctx context.Context, stream rpc.KVServicePipelineServerStream) error {
	replies := make(chan *pb.Reply, 1024)
	ctx, drop := context.WithCancel(ctx)
	defer drop()
	go func() {
		defer drop()
		for req, err := stream.Receive(); err == nil; req, err = stream.Receive() {
			for _, call := range req.GetCalls() {
				reply := func(r *pb.Reply) {
					r.Tag = call.GetTag()
					replies <- r
				}
				if id := call.GetTxn().GetId(); id != nil {
					h.fake.writes <- write{id, h.id, req, reply, drop}
				} else {
					reply(h.read(call))
				}
			}
		}
	}()
	res := h.fake.greeting.Load()
	if res == nil || h.id != 1 {
		res = &pb.PipelineResponse{Cluster: h.cluster, Host: h.id}
	}
	for stream.Send(res) == nil {
		select {
		case reply := <-replies:
			res = &pb.PipelineResponse{Replies: []*pb.Reply{reply}}
		case <-ctx.Done():
			panic(http.ErrAbortHandler)
		}
	}
	return errors.New("the client has gone")
}

func (h *fakeHost) read(call *pb.Call) *pb.Reply {
	if txn := call.GetTxn(); txn != nil {
		shard := uint64(1 + ops.Slot(txn.GetOps()[0].GetKey())/(ops.Slots/2))
		return &pb.Reply{Response: &pb.Reply_Txn{Txn: &pb.TxnResponse{Results: []*pb.Result{{}}, Shard: shard, Index: readIndex}}}
	}
	if call.GetScanRange() != nil || call.GetCount() != nil { // as the first release answers a newer call
		return &pb.Reply{Response: &pb.Reply_Error{Error: &pb.Error{Reason: pb.Reason_REASON_INVALID, Message: "invalid request: the call has no request that this host knows"}}}
	}
	routes := &pb.RoutesResponse{Version: 1}
	var hosts []uint64
	addrs := h.fake.addrs
	if stale := h.fake.staleAddrs.Swap(nil); stale != nil {
		addrs = *stale
	}
	for i, addr := range addrs {
		hosts = append(hosts, uint64(i+1))
		routes.Addresses = append(routes.Addresses, &pb.RoutesResponse_Address{Host: uint64(i + 1), ApiAddress: addr})
	}
	routes.Ranges = []*pb.RoutesResponse_Range{{Shard: 1, Hosts: hosts, Leader: 1}, {FirstSlot: ops.Slots / 2, Shard: 2, Hosts: hosts, Leader: 1}}
	return &pb.Reply{Response: &pb.Reply_Routes{Routes: routes}}
}
