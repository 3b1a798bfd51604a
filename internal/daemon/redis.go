package daemon

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"net"
	"time"

	"github.com/rafthost/raft-host/internal/base/netaddr"
	"github.com/rafthost/raft-host/internal/daemon/redis"
)

// drainTimeout is how long a stopping daemon waits for Redis commands in flight.
const drainTimeout = 2 * time.Second

// listenForRedis returns nil unless there is a Redis address, which it adds to
// the host's labels.
func (s *Server) listenForRedis(cfg Config) (net.Listener, error) {
	if cfg.Redis == "" {
		return nil, nil
	}
	listener, err := s.admin.ListenTCP(cfg.Redis)
	if err != nil {
		return nil, fmt.Errorf("address for Redis: %w", err)
	}
	s.onClose(func() error {
		_ = listener.Close() // the front may have closed it
		return nil
	})
	cfg.Host.Labels[redis.Label] = cmp.Or(cfg.RedisAdvertise, netaddr.Advertised(cfg.Redis, listener.Addr().String(), netaddr.Machine(cfg.peerAddr())))
	return listener, nil
}

func (s *Server) serveRedis(listener net.Listener, redirect bool) {
	listener = s.limitRedis(listener)
	if config := s.admin.TLS(); config != nil {
		listener = tls.NewListener(listener, config)
	}
	front := redis.Serve(listener, redis.Config{
		Cluster: s.cluster, Store: s.store, Leaders: s.leaders, Policy: s.admin, Redirect: redirect, Log: s.log,
		MaxClients: s.redisLimit(), Admission: s.admission,
	})
	s.onClose(func() error {
		front.Close(drainTimeout)
		return nil
	})
	s.log.Info("listening", "redis", listener.Addr().String())
}
