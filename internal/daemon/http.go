package daemon

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/rafthost/raft-host/internal/daemon/api"
	"github.com/rafthost/raft-host/internal/operator/console"
)

const (
	maxStreams     = 256 // on each connection
	maxHeaderBytes = 16 << 10
	headerTimeout  = 10 * time.Second
	idleTimeout    = 2 * time.Minute
	// drainTimeout is how long a stopping daemon waits for requests in flight.
	drainTimeout = 2 * time.Second
)

// routes returns everything on the API's port.
func (s *Server) routes() http.Handler {
	guarded := http.NewServeMux()
	api.Mount(s.life, guarded, api.Config{Cluster: s.cluster, Store: s.store, Leaders: s.leaders, Serving: s.serving, Adopt: s.telemetry.Adopt})
	guarded.Handle("GET /metrics", s.telemetry.Metrics())
	console.Mount(guarded, s.gatherer, s.serving)

	open := http.NewServeMux()
	open.Handle("/", s.policy.Guard(guarded))
	open.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	open.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := s.serving(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	return open
}

func newHTTPServer(handler http.Handler, config *tls.Config, log *slog.Logger) *http.Server {
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetHTTP2(true)
	protocols.SetUnencryptedHTTP2(true)
	return &http.Server{
		Handler:           handler,
		Protocols:         &protocols,
		TLSConfig:         config,
		MaxHeaderBytes:    maxHeaderBytes,
		ReadHeaderTimeout: headerTimeout,
		// These two hold for requests that never reach the API, which lifts
		// them for its own limits on each message.
		ReadTimeout:  api.SlowClient,
		WriteTimeout: api.SlowClient,
		IdleTimeout:  idleTimeout,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: maxStreams,
			SendPingTimeout:      api.SlowClient,
			WriteByteTimeout:     api.SlowClient,
		},
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
}

func (s *Server) serveHTTP(listener net.Listener) {
	server := newHTTPServer(s.routes(), s.policy.TLS(), s.log)
	server.ConnContext = func(ctx context.Context, _ net.Conn) context.Context { return api.WithClient(ctx, s.admission) }
	listener = s.limitAPI(listener)
	s.work.Go(func() {
		var err error
		if server.TLSConfig != nil {
			err = server.ServeTLS(listener, "", "")
		} else {
			err = server.Serve(listener)
		}
		if !errors.Is(err, http.ErrServerClosed) {
			s.end(fmt.Errorf("API: %w", err))
		}
	})
	s.onClose(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
		defer cancel()
		if server.Shutdown(ctx) != nil {
			return server.Close()
		}
		return nil
	})
}
