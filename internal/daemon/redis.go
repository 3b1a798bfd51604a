package daemon

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"net"

	"github.com/rafthost/raft-host/internal/daemon/redis"
)

// listenForRedis returns nil unless there is a Redis address, which it adds to
// the host's labels.
func (s *Server) listenForRedis(cfg Config) (net.Listener, error) {
	if cfg.Redis == "" {
		return nil, nil
	}
	listener, err := s.policy.Listen(cfg.Redis)
	if err != nil {
		return nil, fmt.Errorf("address for Redis: %w", err)
	}
	s.onClose(func() error {
		_ = listener.Close() // the front may have closed it
		return nil
	})
	cfg.Host.Labels[redis.Label] = cmp.Or(cfg.RedisAdvertise, advertised(cfg.Redis, listener.Addr(), cmp.Or(cfg.Host.Advertise, cfg.Listen)))
	return listener, nil
}

func (s *Server) serveRedis(listener net.Listener, redirect bool) {
	listener = s.limitRedis(listener)
	if config := s.policy.TLS(); config != nil {
		listener = tls.NewListener(listener, config)
	}
	front := redis.Serve(listener, redis.Config{
		Cluster: s.cluster, Store: s.store, Leaders: s.leaders, Policy: s.policy, Redirect: redirect, Log: s.log,
		MaxClients: s.redisLimit(), Admission: s.admission,
	})
	s.onClose(func() error {
		front.Close(drainTimeout)
		return nil
	})
	s.log.Info("listening", "redis", listener.Addr().String())
}
