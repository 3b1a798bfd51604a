package daemon

import (
	"fmt"
	"net"

	"github.com/rafthost/raft-host/internal/base/oslimit"
	"github.com/rafthost/raft-host/internal/daemon/connlimit"
)

const (
	maxAPIConnections   = 4096
	maxRedisConnections = 10_000
)

func (s *Server) redisLimit() int {
	return min(maxRedisConnections, s.memory.redisConnections, oslimit.ClientFiles()/3*2)
}

func (s *Server) limitAPI(listener net.Listener) net.Listener {
	limit := min(maxAPIConnections, s.memory.apiConnections, oslimit.ClientFiles()/3)
	text := fmt.Sprintf("the host is at its limit of %d API connections\n", limit)
	return s.limit(listener, limit, fmt.Sprintf("HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s", len(text), text))
}

func (s *Server) limitRedis(listener net.Listener) net.Listener {
	// Clients know these words.
	return s.limit(listener, s.redisLimit(), "-ERR max number of clients reached\r\n")
}

func (s *Server) limit(listener net.Listener, limit int, refusal string) net.Listener {
	if s.policy.TLS() != nil {
		refusal = "" // a handshake would cost what the limit is there to save
	}
	return connlimit.Listener(listener, limit, refusal)
}
