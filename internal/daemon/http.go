package daemon

import (
	"context"
	"net"
	"time"

	"go.opentelemetry.io/otel"
	"golang.org/x/time/rate"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/daemon/api"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// listenForClients claims the API's port, and gives the host its telemetry and labels.
func (s *Server) listenForClients(cfg *Config) (err error) {
	// The transport needs the telemetry, so it cannot be there yet to tell its address.
	prepared := cfg.Host
	prepared.Advertise, prepared.Labels = cfg.peerAddr(), map[string]string{cluster.ZoneLabel: cfg.Zone}
	s.admin, err = admin.Listen(&prepared, admin.Config{
		Addr: cfg.API, Advertise: cfg.APIAdvertise, Access: cfg.Access, Service: "raft-host", Ready: s.serving,
		Slots:          admin.Slots{Kind: kv.Kind, Count: ops.Slots, Key: ops.SlotKey},
		Identity:       cfg.Identity,
		ShardBytes:     func(id shard.ID) (uint64, bool) { return s.db.ShardBytes(id) }, // the store opens before the port is served
		MaxConnections: s.memory.apiConnections,
		ConnContext:    func(ctx context.Context, _ net.Conn) context.Context { return api.WithClient(ctx, s.admission) },
	})
	if err != nil {
		return err
	}
	s.onClose(s.admin.Close)
	prepared.Advertise = cfg.Host.Advertise
	cfg.Host = prepared
	complaints := rate.Sometimes{Interval: time.Minute}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		complaints.Do(func() { prepared.Logger.Warn("telemetry is being lost", "error", err) })
	}))
	return nil
}

func (s *Server) serveHTTP(cfg Config) {
	store := api.Handler(s.life, api.Config{Cluster: s.cluster, Store: s.store, Leaders: s.leaders, Serving: s.serving, Adopt: s.admin.WithTrace})
	s.work.Go(func() {
		if err := s.admin.Serve(s.cluster, store); err != nil {
			s.end(explainStop(err, cfg.Host))
		}
	})
	s.onClose(s.admin.Close) // again, so that requests end before the store closes
}
