package daemon

import (
	"net"

	"github.com/rafthost/raft-host/internal/base/connlimit"
	"github.com/rafthost/raft-host/internal/base/oslimit"
)

const maxRedisConnections = 10_000

func (s *Server) redisLimit() int {
	return min(maxRedisConnections, s.memory.redisConnections, oslimit.ClientFiles()/3*2)
}

func (s *Server) limitRedis(listener net.Listener) net.Listener {
	refusal := "-ERR max number of clients reached\r\n" // clients know these words
	if s.admin.TLS() != nil {
		refusal = "" // a handshake would cost what the limit is there to save
	}
	return connlimit.Listener(listener, s.redisLimit(), refusal)
}
