package admin

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/base/connlimit"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/shard"
)

const (
	maxConnections = 4096
	maxStreams     = 256 // on each connection
	maxHeaderBytes = 16 << 10
	headerTimeout  = 10 * time.Second
	idleTimeout    = 2 * time.Minute
	// These are how much an HTTP/2 client may send ahead of what the host has read.
	largeBufferBytes, smallBufferBytes = 1 << 20, 64 << 10
	// drainTimeout is how long Close waits for requests in flight.
	drainTimeout = 2 * time.Second
	// resignTimeout bounds the hand-over of leaderships at the end of Run.
	resignTimeout = 5 * time.Second
)

// Run opens one host of a cluster and serves it until ctx ends. It then hands the host's
// leaderships over, closes everything and returns nil. It returns earlier, with the
// cause, if the host cannot start or stops by itself.
//
// Run calls app, unless that is nil, once the cluster is open, which may be before it is
// ready. The result serves every request that is not the operator's.
func Run(ctx context.Context, node cluster.Config, cfg Config, app func(*cluster.Cluster) http.Handler) error {
	s, err := Listen(&node.Host, cfg)
	if err != nil {
		if node.Host.Transport != nil { // as cluster.Open does when it fails
			err = errors.Join(err, node.Host.Transport.Close())
		}
		return err
	}
	c, err := cluster.Open(node)
	if err != nil {
		return errors.Join(err, s.Close())
	}
	var routes http.Handler
	if app != nil {
		routes = app(c)
	}
	served := make(chan error, 1)
	go func() { served <- s.Serve(c, routes) }()
	select {
	case err = <-served:
	case <-ctx.Done():
		// The host serves on meanwhile, by forwarding.
		resigning, cancel := context.WithTimeout(context.WithoutCancel(ctx), resignTimeout)
		defer cancel()
		if err := c.Host().Resign(resigning); err != nil {
			s.log.Warn("stopping with leaderships that no other host took", "error", err)
		}
	}
	return errors.Join(err, s.Close(), c.Close())
}

// Serve serves [Server.Handler] on the port that [Listen] claimed, over HTTP/1 and HTTP/2,
// with or without TLS. It returns nil once [Server.Close] is called. If the host, the port
// or Config.Storage stops first, it returns the cause, and the caller must still close the server.
//
// A request has 30 seconds to arrive and to be answered. A route of app that needs longer
// moves those deadlines with an [http.ResponseController].
func (s *Server) Serve(c *cluster.Cluster, app http.Handler) error {
	failed, err := s.start(c, app)
	if err == nil {
		var storageDone <-chan struct{}
		if s.cfg.Storage != nil {
			storageDone = s.cfg.Storage.Done()
		}
		select {
		case err = <-failed:
		case <-storageDone:
			err = cmp.Or(s.cfg.Storage.Err(), errors.New("the storage has stopped"))
		case <-c.Host().Done():
			err = cmp.Or(c.Host().Err(), shard.ErrClosed)
		}
	}
	if s.life.Err() != nil {
		return nil
	}
	return err
}

func (s *Server) start(c *cluster.Cluster, app http.Handler) (<-chan error, error) {
	if s.listener == nil {
		return nil, errors.New("a server from admin.New has no port: mount its Handler, or use admin.Listen")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	handler, err := s.attach(c, app)
	if err != nil {
		return nil, err
	}
	// What a client may send ahead of its handler lies in a buffer that no budget counts.
	// So only some connections get the large buffer that a long link needs.
	roomy, tight := connlimit.Split(s.limitedListener(), max(s.cfg.MaxConnections/32, 1))
	failed := make(chan error, 2)
	for bufferBytes, listener := range map[int]net.Listener{largeBufferBytes: roomy, smallBufferBytes: tight} {
		server := newHTTPServer(handler, s.TLS(), bufferBytes, s.log)
		server.ConnContext, s.http = s.cfg.ConnContext, append(s.http, server)
		s.work.Go(func() { failed <- fmt.Errorf("API: %w", accept(server, listener)) })
	}
	return failed, nil
}

func (s *Server) limitedListener() net.Listener {
	limit := s.cfg.MaxConnections
	if s.TLS() != nil {
		// A refusal would need a handshake, which costs what the limit is there to save.
		return connlimit.Listener(s.listener, limit, "")
	}
	text := fmt.Sprintf("the host is at its limit of %d API connections\n", limit)
	refusal := fmt.Sprintf("HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s", len(text), text)
	return connlimit.Listener(s.listener, limit, refusal)
}

func accept(server *http.Server, listener net.Listener) error {
	if server.TLSConfig != nil {
		return server.ServeTLS(listener, "", "")
	}
	return server.Serve(listener)
}

func drain(servers []*http.Server) error {
	ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	var draining errgroup.Group
	for _, server := range servers {
		draining.Go(func() error {
			if server.Shutdown(ctx) != nil {
				return server.Close()
			}
			return nil
		})
	}
	return draining.Wait()
}

func newHTTPServer(handler http.Handler, config *tls.Config, bufferBytes int, log *slog.Logger) *http.Server {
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
		ReadTimeout:  apiconv.SlowClient,
		WriteTimeout: apiconv.SlowClient,
		IdleTimeout:  idleTimeout,
		HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams:          maxStreams,
			MaxReceiveBufferPerConnection: bufferBytes,
			MaxReadFrameSize:              bufferBytes / 4,
			SendPingTimeout:               apiconv.SlowClient,
			WriteByteTimeout:              apiconv.SlowClient,
		},
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
}
