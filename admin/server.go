package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"slices"
	"sync"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/netaddr"
	"github.com/rafthost/raft-host/internal/operator/access"
	"github.com/rafthost/raft-host/internal/operator/observe"
)

var (
	errStarting = errors.New("the host is still founding or joining its cluster")
	errStopping = errors.New("the host is stopping")
)

// A Server serves the operator's routes of one host. It is made before the host opens,
// because a host takes its telemetry and its labels from its configuration. It is safe
// for concurrent use.
type Server struct {
	cfg       Config
	log       *slog.Logger
	policy    *access.Policy
	telemetry *observe.Telemetry
	listener  net.Listener // nil unless it was made by Listen

	// life ends when Close begins.
	life context.Context
	end  context.CancelFunc
	work sync.WaitGroup

	mu       sync.Mutex
	attached bool
	http     []*http.Server // none until Serve
	close    func() error
}

// Listen claims the port, and gives the host's configuration its telemetry providers
// and the label that tells the other hosts this address. Open the cluster with that
// configuration, and then call [Server.Serve].
func Listen(h *host.Config, cfg Config) (*Server, error) { return newServer(h, cfg, true) }

// New is [Listen] for an application that has an HTTP server of its own, in which it
// mounts [Server.Handler]. It opens no port: Config.Addr is where that server listens.
func New(h *host.Config, cfg Config) (*Server, error) { return newServer(h, cfg, false) }

func newServer(h *host.Config, cfg Config, listen bool) (_ *Server, err error) {
	cfg = cfg.withDefaults()
	if err := cfg.check(h); err != nil {
		return nil, err
	}
	logger := cmp.Or(h.Logger, slog.Default())
	s := &Server{cfg: cfg, log: logger.With("host", h.Name)}
	rules := access.Config(cfg.Access)
	rules.HostNames = slices.Concat(rules.HostNames, []string{netaddr.Machine(cfg.Addr), netaddr.Machine(cfg.Advertise), peerMachine(h)})
	if s.policy, err = access.Load(rules, s.log); err != nil {
		return nil, err
	}
	bound := cfg.Addr
	if listen {
		if s.listener, err = s.policy.Listen(cfg.Addr); err != nil {
			return nil, fmt.Errorf("API: %w", err)
		}
		bound = s.listener.Addr().String()
	}
	if s.telemetry, err = observe.Open(h, cfg.Service, logger); err != nil {
		s.closeListener()
		return nil, fmt.Errorf("telemetry: %w", err)
	}
	if storage, ok := cfg.Storage.(interface {
		Meter(metric.MeterProvider) error
	}); ok {
		if err := storage.Meter(h.MeterProvider); err != nil {
			s.closeListener()
			return nil, errors.Join(fmt.Errorf("the storage's metrics: %w", err), s.telemetry.Close())
		}
	}
	if err := s.meterAccess(h.MeterProvider); err != nil {
		s.closeListener()
		return nil, errors.Join(fmt.Errorf("the metrics of access: %w", err), s.telemetry.Close())
	}
	s.cfg.Advertise = cmp.Or(cfg.Advertise, netaddr.Advertised(cfg.Addr, bound, peerMachine(h)))
	labels := map[string]string{} // several hosts' configurations may share the old map
	maps.Copy(labels, h.Labels)
	h.Labels, labels[AddrLabel] = labels, s.cfg.Advertise
	s.life, s.end = context.WithCancel(context.Background())
	s.close = sync.OnceValue(s.shutDown)
	return s, nil
}

// Addr returns the address at which clients reach the server.
func (s *Server) Addr() string { return s.cfg.Advertise }

// ListenAddr returns the address that [Listen] bound, or nil for a server from [New].
func (s *Server) ListenAddr() net.Addr {
	if s.listener == nil {
		return nil
	}
	return s.listener.Addr()
}

// Handler returns the operator's routes for c, which must be mounted at the root of
// their server. Every other request goes to app, unless that is nil. It goes unchecked,
// but with its caller's role and trace in its context. A Server has one Handler, so call
// either this or [Server.Serve], once.
func (s *Server) Handler(c *cluster.Cluster, app http.Handler) (http.Handler, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.attach(c, app)
}

func (s *Server) attach(c *cluster.Cluster, app http.Handler) (http.Handler, error) {
	switch {
	case s.life.Err() != nil:
		return nil, http.ErrServerClosed
	case s.attached:
		return nil, errors.New("the server has its cluster already")
	case !slices.ContainsFunc(c.Host().Members(), func(m host.Member) bool { return m.ID == c.Host().ID() && m.Labels[AddrLabel] == s.Addr() }):
		return nil, errors.New("the cluster must be opened with the host configuration that admin.Listen or admin.New prepared")
	}
	s.attached = true
	gatherer := s.telemetry.Attach(c)
	s.work.Go(func() { gatherer.SaveSlowTraces(s.life) })
	routes := s.routes(c, gatherer, app)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx := s.policy.Identify(r)
		if !trace.SpanContextFromContext(ctx).IsValid() { // the application's own middleware may have begun a span
			ctx = s.WithTrace(ctx, r.Header.Get("Traceparent"), r.Header.Get("Tracestate"))
		}
		routes.ServeHTTP(w, r.WithContext(ctx))
	}), nil
}

// WithTrace puts ctx under a caller's W3C trace context, if that is well formed and the
// OTEL_* variables allow it. The Handler does so for HTTP requests, so this is for
// requests that come another way.
func (s *Server) WithTrace(ctx context.Context, traceparent, tracestate string) context.Context {
	return s.telemetry.Adopt(ctx, traceparent, tracestate)
}

// Close gives the requests in flight two seconds, closes the port and exports the last
// telemetry. It leaves the cluster open.
func (s *Server) Close() error { return s.close() }

func (s *Server) shutDown() error {
	s.mu.Lock()
	s.end()
	servers := s.http
	s.mu.Unlock()
	err := drain(servers)
	s.closeListener()
	s.work.Wait()
	return errors.Join(err, s.telemetry.Close())
}

func (s *Server) closeListener() {
	if s.listener != nil {
		_ = s.listener.Close() // the HTTP server may have closed it
	}
}
