// Package api serves the store and the cluster over Connect, gRPC and gRPC-Web.
package api

import (
	"context"
	"fmt"
	"net/http"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"connectrpc.com/connect/v2/connectproto"
	"connectrpc.com/grpcreflect/v2"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/daemon/leaders"
	"github.com/rafthost/raft-host/internal/operator/access"
	"github.com/rafthost/raft-host/kv"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

// The labels by which a host tells the others about itself.
const (
	LabelAPI  = "api"
	LabelZone = cluster.ZoneLabel
)

// defaultTimeout bounds a call whose caller gave no deadline.
const defaultTimeout = 10 * time.Second

// A rule is how a procedure is admitted.
type rule struct {
	role access.Role
	// long is for a call whose length depends on the data, or on the caller.
	long bool
}

// rules must list every procedure: one that it leaves out needs the admin role.
// Txn and Pipeline check again for each transaction that writes.
var rules = map[string]rule{
	rpc.KVServiceGetProcedure:            {role: access.Read},
	rpc.KVServiceScanProcedure:           {role: access.Read},
	rpc.RangeServiceScanRangeProcedure:   {role: access.Read},
	rpc.RangeServiceCountProcedure:       {role: access.Read, long: true},
	rpc.RangeServiceDeleteRangeProcedure: {role: access.Write, long: true},
	rpc.KVServiceRoutesProcedure:         {role: access.Read},
	rpc.KVServiceTxnProcedure:            {role: access.Read},
	rpc.KVServicePipelineProcedure:       {role: access.Read, long: true},
	rpc.KVServicePutProcedure:            {role: access.Write},
	rpc.KVServiceDeleteProcedure:         {role: access.Write},
	rpc.KVServiceIncrementProcedure:      {role: access.Write},

	rpc.ClusterServiceListHostsProcedure:    {role: access.Read},
	rpc.ClusterServiceListShardsProcedure:   {role: access.Read},
	rpc.ClusterServicePlanBalanceProcedure:  {role: access.Read},
	rpc.ClusterServiceSetBalanceProcedure:   {role: access.Admin},
	rpc.ClusterServiceSetReplicasProcedure:  {role: access.Admin},
	rpc.ClusterServiceDrainHostProcedure:    {role: access.Admin},
	rpc.ClusterServiceRemoveHostProcedure:   {role: access.Admin},
	rpc.ClusterServiceUnpinShardsProcedure:  {role: access.Admin},
	rpc.ClusterServiceRepairShardProcedure:  {role: access.Admin, long: true},
	rpc.ClusterServiceVerifyShardsProcedure: {role: access.Admin, long: true},
	rpc.ClusterServiceMoveShardsProcedure:   {role: access.Admin, long: true},
	rpc.ClusterServiceSplitShardProcedure:   {role: access.Admin},
	rpc.ClusterServiceFinishMoveProcedure:   {role: access.Admin},
	rpc.ClusterServiceCancelMoveProcedure:   {role: access.Admin},
	rpc.ClusterServiceLeadShardProcedure:    {role: access.Admin},

	rpc.UpgradeServiceFinishUpgradeProcedure: {role: access.Admin},

	rpc.BackupServiceDumpProcedure: {role: access.Admin, long: true},
	rpc.BackupServiceLoadProcedure: {role: access.Admin},

	"/" + grpcreflect.ReflectV1ServiceName + "/ServerReflectionInfo":      {role: access.Read, long: true},
	"/" + grpcreflect.ReflectV1AlphaServiceName + "/ServerReflectionInfo": {role: access.Read, long: true},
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

// Mount adds the API's routes to mux, which must be behind [access.Policy.Guard],
// on connections whose contexts come from [WithClient].
// When ctx ends, pipelines take no more calls, and end once they have answered.
func Mount(ctx context.Context, mux *http.ServeMux, cfg Config) {
	server := connect.NewServer(admit(cfg.Serving), adopt(cfg))
	keys := &kvService{
		cluster: cfg.Cluster, keys: cfg.Cluster.Keys(kv.Kind), store: cfg.Store,
		leaders: cfg.Leaders, life: ctx, adopt: cfg.Adopt,
	}
	rpc.RegisterKVServiceHandler(server, keys)
	rpc.RegisterRangeServiceHandler(server, keys)
	rpc.RegisterClusterServiceHandler(server, &clusterService{cfg.Cluster})
	rpc.RegisterUpgradeServiceHandler(server, &upgradeService{cfg.Cluster.Host()})
	rpc.RegisterBackupServiceHandler(server, &backupService{cfg.Store, ctx})
	grpcreflect.Register(server)

	// A misspelt field must not be dropped: it may be a write's condition.
	json := connectproto.NewJSONCodec()
	json.UnmarshalOptions.DiscardUnknown = false
	connecthttp.Mount(meteredMux{mux}, server,
		connecthttp.WithReadMaxBytes(apiconv.MaxRequestBytes),
		connecthttp.WithCodecs(boundedCodec{connectproto.NewBinaryCodec()}, boundedCodec{json}),
		// Compression would let a request take more memory than it is charged.
		connecthttp.WithCompressors())
}

func admit(serving func() error) connect.ServerInterceptor {
	return func(next connect.ServerFunc) connect.ServerFunc {
		return func(ctx context.Context, spec connect.Spec, stream connect.ServerStream) error {
			rule, listed := rules[spec.Procedure]
			if !listed {
				rule.role = access.Admin
			}
			if err := require(ctx, rule.role); err != nil {
				return failure(err)
			}
			if err := serving(); err != nil {
				return failure(fmt.Errorf("%w: %w", apiconv.ErrUnavailable, err))
			}
			if err := charge(ctx, streamBytes); err != nil {
				return failure(err)
			}
			var cancel context.CancelFunc = func() {}
			if deadline, ok := ctx.Deadline(); ok {
				// Giving up a little early lets the caller hear why.
				ctx, cancel = context.WithDeadline(ctx, deadline.Add(-min(time.Until(deadline)/10, 250*time.Millisecond)))
			} else if !rule.long {
				ctx, cancel = context.WithTimeout(ctx, defaultTimeout)
			}
			defer cancel()
			return next(ctx, spec, stream)
		}
	}
}

// adopt reads the trace headers. A pipeline's calls each bring their own.
func adopt(cfg Config) connect.ServerInterceptor {
	return func(next connect.ServerFunc) connect.ServerFunc {
		return func(ctx context.Context, spec connect.Spec, stream connect.ServerStream) error {
			if info, ok := connect.CallInfoForServerContext(ctx); ok && spec.Procedure != rpc.KVServicePipelineProcedure {
				ctx = cfg.Adopt(ctx, info.RequestHeader().Get("Traceparent"), info.RequestHeader().Get("Tracestate"))
			}
			return next(ctx, spec, stream)
		}
	}
}

func require(ctx context.Context, role access.Role) error {
	if has := access.RoleOf(ctx); has < role {
		return fmt.Errorf("%w: this needs a token with the %s role, not %s", apiconv.ErrDenied, role, has)
	}
	return nil
}

// failure makes the error of a unary call, or nil.
func failure(err error) error {
	if err == nil {
		return nil
	}
	return apiconv.ToConnect(apiconv.ErrorToProto(err))
}

func errorOrNil(err error) *pb.Error {
	if err == nil {
		return nil
	}
	return apiconv.ErrorToProto(err)
}
