package cluster

import (
	"context"
	"sync/atomic"

	"github.com/rafthost/raft-host/cluster/internal/controller"
	"github.com/rafthost/raft-host/shard"
)

// CountSurveys counts the times that this host is asked for its replicas.
func (c *Cluster) CountSurveys(n *atomic.Int64) {
	c.host.Handle(controller.CallReplicas, func(ctx context.Context, from shard.HostID, request []byte) ([]byte, error) {
		n.Add(1)
		return c.surveyor.ServeReplicas(ctx, from, request)
	})
}
