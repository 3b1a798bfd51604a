package api

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/daemon/admission"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
	"github.com/rafthost/raft-host/shard"
)

// The client resumes its watches only after an error that is temporary.
func TestAStreamOfWatchesThatFindsNoMemoryEndsAsBusy(t *testing.T) {
	control, mux := admission.New(budgetBytes, budgetBytes), http.NewServeMux()
	control.Memory.Take(budgetBytes - streamBytes)
	server := apiconv.NewServer(admit(func() error { return nil }))
	rpc.RegisterWatchServiceHandler(server, &kvService{life: t.Context()})
	apiconv.Mount(meteredMux{mux}, server, chargeDecoding)
	host := httptest.NewUnstartedServer(behindAdmin(mux))
	host.EnableHTTP2 = true
	host.Config.BaseContext = func(net.Listener) context.Context { return WithClient(context.Background(), control) }
	host.StartTLS()
	defer host.Close()

	stream, err := rpc.NewWatchServiceClient(connect.NewClient(connecthttp.NewTransport(host.Client(), host.URL))).WatchMany(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = stream.Close() }()                                                // it has ended
	_ = stream.Send(&pb.WatchManyRequest{Cancel: make([]uint64, largeMessageBytes-100)}) // if it fails, Receive says why
	if _, err := stream.Receive(); err != nil {
		t.Fatalf("the greeting: %v", err)
	}
	_, err = stream.Receive()
	if failure := apiconv.FromConnect("host", err); !errors.Is(failure, shard.ErrBusy) || !failure.Temporary() {
		t.Errorf("the stream ended with %v", err)
	}
}
