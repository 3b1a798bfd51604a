package clusterapi

import (
	"context"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/rafthost/raft-host/internal/base/budget"
)

const (
	// livenessService is served for as long as the process answers, like /healthz. The empty
	// name is served while the host is ready, like /readyz.
	livenessService = "liveness"
	// These calls need no token, so their requests are small and their streams few.
	maxHealthRequestBytes, maxHealthWatches = 1 << 10, 1024
	healthWatchInterval                     = 250 * time.Millisecond
)

type healthService struct {
	life    context.Context
	ready   func() error
	watches chan struct{}
}

// MountHealth adds the service grpc.health.v1.Health to mux. Its streams end with life.
func MountHealth(life context.Context, mux connecthttp.ServeMux, ready func() error) {
	h := &healthService{life, ready, make(chan struct{}, maxHealthWatches)}
	service := healthpb.File_grpc_health_v1_health_proto.Services().ByName("Health")
	method := func(name protoreflect.Name, streams connect.StreamType, handler connect.ServerFunc) connect.Method {
		procedure := "/" + string(service.FullName()) + "/" + string(name)
		return connect.Method{Spec: connect.Spec{StreamType: streams, Schema: service.Methods().ByName(name), Procedure: procedure}, Handler: handler}
	}
	server := connect.NewServer()
	server.Register(
		method("Check", connect.StreamTypeUnary, h.check),
		method("List", connect.StreamTypeUnary, h.list),
		method("Watch", connect.StreamTypeServer, h.watch))
	connecthttp.Mount(meteredMux{mux, &budget.Bytes{Limit: budgetBytes}}, server,
		connecthttp.WithReadMaxBytes(maxHealthRequestBytes), connecthttp.WithCompressors())
}

func (h *healthService) status(service string) *healthpb.HealthCheckResponse {
	status := healthpb.HealthCheckResponse_SERVICE_UNKNOWN
	switch {
	case service == livenessService, service == "" && h.ready() == nil:
		status = healthpb.HealthCheckResponse_SERVING
	case service == "":
		status = healthpb.HealthCheckResponse_NOT_SERVING
	}
	return &healthpb.HealthCheckResponse{Status: status}
}

func (h *healthService) check(_ context.Context, _ connect.Spec, stream connect.ServerStream) error {
	var req healthpb.HealthCheckRequest
	if err := stream.Receive(&req); err != nil {
		return err
	}
	res := h.status(req.GetService())
	if res.GetStatus() == healthpb.HealthCheckResponse_SERVICE_UNKNOWN {
		return connect.Errorf(connect.CodeNotFound, "the service must be empty, for readiness, or %q", livenessService)
	}
	return stream.Send(res)
}

func (h *healthService) list(_ context.Context, _ connect.Spec, stream connect.ServerStream) error {
	if err := stream.Receive(new(healthpb.HealthListRequest)); err != nil {
		return err
	}
	return stream.Send(&healthpb.HealthListResponse{Statuses: map[string]*healthpb.HealthCheckResponse{
		"": h.status(""), livenessService: h.status(livenessService),
	}})
}

func (h *healthService) watch(ctx context.Context, _ connect.Spec, stream connect.ServerStream) error {
	var req healthpb.HealthCheckRequest
	if err := stream.Receive(&req); err != nil {
		return err
	}
	select {
	case h.watches <- struct{}{}:
		defer func() { <-h.watches }()
	default:
		return connect.Errorf(connect.CodeResourceExhausted, "the host is at its limit of %d watches of its health", maxHealthWatches)
	}
	ticker := time.NewTicker(healthWatchInterval)
	defer ticker.Stop()
	for sent := healthpb.HealthCheckResponse_UNKNOWN; ; {
		stopping := h.life.Err() != nil
		if res := h.status(req.GetService()); res.GetStatus() != sent {
			if err := stream.Send(res); err != nil {
				return err
			}
			sent = res.GetStatus()
		}
		if stopping {
			return connect.NewError(connect.CodeUnavailable, "the host is stopping")
		}
		select {
		case <-ticker.C:
		case <-h.life.Done():
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
