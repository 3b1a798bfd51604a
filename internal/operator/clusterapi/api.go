// Package clusterapi serves the operator's calls on any cluster, over Connect, gRPC
// and gRPC-Web.
package clusterapi

import (
	"context"
	"fmt"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/base/budget"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/operator/access"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

// Label is the label by which a host tells the others the address of its API.
const Label = "api"

// A rule is how a procedure is admitted.
type rule struct {
	role access.Role
	// long is for a call whose length depends on the data, or on the caller.
	long bool
}

// rules must list every procedure: one that it leaves out needs the admin role.
var rules = map[string]rule{
	rpc.ClusterServiceListHostsProcedure:    {role: access.Monitor},
	rpc.ClusterServiceListShardsProcedure:   {role: access.Monitor},
	rpc.ClusterServicePlanBalanceProcedure:  {role: access.Monitor},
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

	rpc.InspectServiceInspectHostsProcedure: {role: access.Monitor},

	rpc.UpgradeServiceFinishUpgradeProcedure: {role: access.Admin},

	rpc.ApplicationServiceListDoubtsProcedure:  {role: access.Read},
	rpc.ApplicationServiceBackupProcedure:      {role: access.Admin, long: true},
	rpc.ApplicationServiceRestoreProcedure:     {role: access.Admin, long: true},
	rpc.ApplicationServiceDeleteShardProcedure: {role: access.Admin},
	rpc.ApplicationServiceForceShardProcedure:  {role: access.Admin, long: true},
}

// Config is what the API serves.
type Config struct {
	Cluster *cluster.Cluster
	// Program names the application.
	Program string
	// Slots is the key space, if any, that is shown and split by hash slots.
	Slots Slots
	// Serving returns why calls cannot be taken now, or nil.
	Serving func() error
	// Self is what the host tells the others of itself.
	Self Self
}

// Mount adds the API's routes to mux, whose requests must have passed [access.Policy.Identify].
func Mount(mux connecthttp.ServeMux, cfg Config) {
	server := apiconv.NewServer(admit(cfg.Serving))
	service := &clusterService{cfg.Cluster, cfg.Slots, cfg.Program}
	rpc.RegisterClusterServiceHandler(server, service)
	rpc.RegisterApplicationServiceHandler(server, applicationService{service})
	rpc.RegisterUpgradeServiceHandler(server, &upgradeService{cfg.Cluster.Host()})
	rpc.RegisterInspectServiceHandler(server, newInspectService(cfg.Cluster, cfg.Self))
	apiconv.Mount(meteredMux{mux, &budget.Bytes{Limit: budgetBytes}}, server, charge)
}

func admit(serving func() error) connect.ServerInterceptor {
	return func(next connect.ServerFunc) connect.ServerFunc {
		return func(ctx context.Context, spec connect.Spec, stream connect.ServerStream) error {
			rule, listed := rules[spec.Procedure]
			if !listed {
				rule.role = access.Admin
			}
			caller := access.CallerOf(ctx)
			if err := caller.Check(rule.role); err != nil {
				caller.LogRefusal(spec.Procedure, err)
				return apiconv.Failure(fmt.Errorf("%w: %w", apiconv.ErrDenied, err))
			}
			if err := serving(); err != nil {
				return apiconv.Failure(fmt.Errorf("%w: %w", apiconv.ErrUnavailable, err))
			}
			if err := charge(ctx, callBytes); err != nil {
				return apiconv.Failure(err)
			}
			ctx, cancel := apiconv.CallContext(ctx, rule.long)
			defer cancel()
			if rule.role < access.Admin {
				return next(ctx, spec, stream)
			}
			audited := &auditedStream{ServerStream: stream, caller: caller, procedure: spec.Procedure}
			return audited.finish(next(ctx, spec, audited))
		}
	}
}

func errorOrNil(err error) *pb.Error {
	if err == nil {
		return nil
	}
	return apiconv.ErrorToProto(err)
}
