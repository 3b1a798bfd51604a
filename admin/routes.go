package admin

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/operator/clusterapi"
	"github.com/rafthost/raft-host/internal/operator/console"
	"github.com/rafthost/raft-host/internal/operator/observe"
)

// A guardedMux lets only callers with a valid token through to its routes.
type guardedMux struct{ *http.ServeMux }

func (m guardedMux) Handle(pattern string, h http.Handler) {
	m.ServeMux.Handle(pattern, RequireToken(h))
}

func (s *Server) routes(c *cluster.Cluster, gatherer *observe.Gatherer, app http.Handler) http.Handler {
	serving := func() error { return s.serving(c) }
	ready := func() error {
		if err := serving(); err != nil || s.cfg.Ready == nil {
			return err
		}
		return s.cfg.Ready()
	}
	open := http.NewServeMux()
	guarded := guardedMux{open}
	clusterapi.Mount(guarded, clusterapi.Config{
		Cluster: c, Program: s.cfg.Service, Slots: clusterapi.Slots(s.cfg.Slots), Serving: serving,
		Self: clusterapi.Self{Ready: ready, Credentials: s.credentials, ShardBytes: s.cfg.ShardBytes},
	})
	clusterapi.MountHealth(s.life, open, ready)
	guarded.Handle("GET /metrics", s.telemetry.Metrics())
	pages := console.Handler(gatherer, serving)
	for _, pattern := range console.Patterns {
		guarded.Handle(pattern, pages)
	}
	open.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	open.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := ready(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	if app == nil {
		app = RequireToken(http.NotFoundHandler())
	}
	open.Handle("/", app)
	return open
}

// serving returns why the host takes no requests now, or nil.
func (s *Server) serving(c *cluster.Cluster) error {
	// A cluster that is ready says so even to a context that has ended.
	now, cancel := context.WithCancel(context.Background())
	cancel()
	select {
	case <-s.life.Done():
		return errStopping
	case <-c.Host().Done():
		return errStopping
	default:
	}
	if err := c.Ready(now); errors.Is(err, context.Canceled) {
		return errStarting
	} else if err != nil {
		return err
	}
	return nil
}
