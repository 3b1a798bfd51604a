// Package api serves the store over Connect, gRPC and gRPC-Web.
package api

import (
	"context"
	"fmt"
	"net/http"
	"slices"

	"connectrpc.com/connect/v2"
	"connectrpc.com/grpcreflect/v2"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/daemon/leaders"
	"github.com/rafthost/raft-host/internal/daemon/rights"
	"github.com/rafthost/raft-host/kv"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

// A rule is how a procedure is admitted.
type rule struct {
	role admin.Role
	// checksKeys is for a procedure that asks package rights about each key that it touches.
	// Any other is refused to a token with prefixes.
	checksKeys bool
	// long is for a call whose length depends on the data, or on the caller.
	long bool
}

// rules must list every procedure: one that it leaves out needs the admin role.
// Txn and Pipeline check again for each transaction that writes. Every route needs a valid token.
var rules = map[string]rule{
	rpc.KVServiceGetProcedure:            {role: admin.Read, checksKeys: true},
	rpc.KVServiceScanProcedure:           {role: admin.Read, checksKeys: true},
	rpc.RangeServiceScanRangeProcedure:   {role: admin.Read, checksKeys: true},
	rpc.RangeServiceCountProcedure:       {role: admin.Read, checksKeys: true, long: true},
	rpc.RangeServiceDeleteRangeProcedure: {role: admin.Write, checksKeys: true, long: true},
	rpc.KVServiceRoutesProcedure:         {role: admin.Read, checksKeys: true},
	rpc.KVServiceTxnProcedure:            {role: admin.Read, checksKeys: true},
	rpc.KVServicePipelineProcedure:       {role: admin.Read, checksKeys: true, long: true},
	rpc.WatchServiceWatchProcedure:       {role: admin.Read, checksKeys: true, long: true},
	rpc.WatchServiceWatchManyProcedure:   {role: admin.Read, checksKeys: true, long: true},
	rpc.KVServicePutProcedure:            {role: admin.Write, checksKeys: true},
	rpc.KVServiceDeleteProcedure:         {role: admin.Write, checksKeys: true},
	rpc.KVServiceIncrementProcedure:      {role: admin.Write, checksKeys: true},

	rpc.BackupServiceDumpProcedure: {role: admin.Admin, long: true},
	rpc.BackupServiceLoadProcedure: {role: admin.Admin},

	"/" + grpcreflect.ReflectV1ServiceName + "/ServerReflectionInfo":      {role: admin.None, long: true},
	"/" + grpcreflect.ReflectV1AlphaServiceName + "/ServerReflectionInfo": {role: admin.None, long: true},
}

// Config is what the API serves.
type Config struct {
	Cluster *cluster.Cluster
	Store   *kv.Store
	Leaders *leaders.Table
	// Serving returns why calls cannot be taken now, or nil.
	Serving func() error
	// Adopt puts a call under its caller's trace context, if it has one.
	Adopt func(ctx context.Context, traceparent, tracestate string) context.Context
}

// Handler returns the API's routes, for an [admin.Server] whose connections have their
// contexts from [WithClient].
// When ctx ends, pipelines take no more calls, and end once they have answered.
func Handler(ctx context.Context, cfg Config) http.Handler {
	server := apiconv.NewServer(admit(cfg.Serving))
	keys := &kvService{
		cluster: cfg.Cluster, keys: cfg.Cluster.Keys(kv.Kind), store: cfg.Store,
		leaders: cfg.Leaders, life: ctx, adopt: cfg.Adopt,
	}
	rpc.RegisterKVServiceHandler(server, keys)
	rpc.RegisterRangeServiceHandler(server, keys)
	rpc.RegisterWatchServiceHandler(server, keys)
	rpc.RegisterBackupServiceHandler(server, &backupService{cfg.Store, ctx})
	grpcreflect.Register(server, grpcreflect.WithNamer(grpcreflect.NamerFunc(services)))
	mux := http.NewServeMux()
	apiconv.Mount(meteredMux{mux}, server, chargeDecoding)
	meteredMux{mux}.Handle("GET /watch", keys.watchOverHTTP(cfg.Serving))
	return admin.RequireToken(mux)
}

// services lists all that the port serves, which includes the services of package admin.
func services() []string {
	names := []string{grpcreflect.ReflectV1ServiceName, grpcreflect.ReflectV1AlphaServiceName, "grpc.health.v1.Health"}
	protoregistry.GlobalFiles.RangeFilesByPackage(pb.File_rafthost_v1_kv_proto.Package(), func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			names = append(names, string(file.Services().Get(i).FullName()))
		}
		return true
	})
	slices.Sort(names)
	return names
}

func admit(serving func() error) connect.ServerInterceptor {
	return func(next connect.ServerFunc) connect.ServerFunc {
		return func(ctx context.Context, spec connect.Spec, stream connect.ServerStream) error {
			rule, listed := rules[spec.Procedure]
			if !listed {
				rule.role = admin.Admin
			}
			caller, check := admin.CallerOf(ctx), rights.AllKeys
			if rule.checksKeys {
				check = rights.Role
			}
			if err := check(caller, spec.Procedure, rule.role); err != nil {
				return apiconv.Failure(err)
			} else if rule.role == admin.Admin {
				caller.LogAction(spec.Procedure, "")
			}
			if err := serving(); err != nil {
				return apiconv.Failure(fmt.Errorf("%w: %w", apiconv.ErrUnavailable, err))
			}
			if err := charge(ctx, streamBytes); err != nil {
				return apiconv.Failure(err)
			}
			ctx, cancel := apiconv.CallContext(ctx, rule.long)
			defer cancel()
			return next(ctx, spec, stream)
		}
	}
}

// mayWatch returns an error unless the caller may now read a key, or all that begin with it.
func mayWatch(ctx context.Context, key []byte) error {
	return rights.Key(admin.CallerOf(ctx), "watch", admin.Read, key)
}
