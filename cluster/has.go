package cluster

import (
	"context"

	"github.com/rafthost/raft-host/shard"
)

// HasShard reports whether the cluster places a shard: whether it is the directory's own,
// or one that [Cluster.Shards] lists. It asks no other host, and is false until Ready.
func (c *Cluster) HasShard(id shard.ID) bool {
	return c.directory.View() != nil && c.directory.CheckShards(context.Background(), []shard.ID{id}) == nil
}
