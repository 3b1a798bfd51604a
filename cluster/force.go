package cluster

import (
	"context"
	"errors"

	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// Force is [host.Shard.Force], the last resort for a shard whose quorum is gone for good. It
// may lose acknowledged writes, and expels the lost hosts. It also unpins the shard, which
// then regains its replicas by itself.
//
// That takes the directory's quorum, so if [DirectoryID] has lost its own, force it first.
//
// Force refuses a survivor that has missed what other shards depend on. For the directory that
// is any change that a live host has seen, and for a shard of a key space it is a split.
func (c *Cluster) Force(ctx context.Context, id shard.ID, o host.ForceOptions) (host.ForcePlan, error) {
	if _, err := c.directory.Await(ctx); err != nil {
		return host.ForcePlan{}, err
	}
	plan, err := c.host.Shard(id).Force(ctx, host.ForceOptions{Lost: o.Lost})
	if !errors.Is(err, shard.ErrDataLoss) {
		return plan, err
	}
	if refusal := c.directory.CheckSurvivor(ctx, id, plan); refusal != nil {
		return host.ForcePlan{}, refusal
	} else if !o.AcceptDataLoss {
		return plan, err
	}
	plan, err = c.host.Shard(id).Force(ctx, o)
	if p := c.directory.Placement(id); err == nil && (p.GetPinned() || p.GetLeader() != 0) {
		unpinning, cancel := context.WithTimeout(ctx, peers.CallTimeout)
		defer cancel()
		if err := c.Unpin(unpinning, id); err != nil {
			c.log.Warn("A forced shard is still pinned, and gets no new replicas until it is unpinned", "shard", id, "error", err)
		}
	}
	return plan, err
}
