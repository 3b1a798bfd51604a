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
// The directory is refused if its best survivor lacks a change that any live host has seen.
//
// Force does not notice a survivor that has missed a split, which would hold its child's keys
// again. Use [Recover] if the shard was split while the survivor was down.
func (c *Cluster) Force(ctx context.Context, id shard.ID, o host.ForceOptions) (host.ForcePlan, error) {
	if _, err := c.directory.Await(ctx); err != nil {
		return host.ForcePlan{}, err
	}
	if id == DirectoryID {
		plan, err := c.host.Shard(id).Force(ctx, host.ForceOptions{Lost: o.Lost})
		if !errors.Is(err, shard.ErrDataLoss) {
			return plan, err
		}
		if refusal := c.directory.CheckSurvivor(ctx, plan.Survivor); refusal != nil {
			return host.ForcePlan{}, refusal
		} else if !o.AcceptDataLoss {
			return plan, err
		}
	}
	plan, err := c.host.Shard(id).Force(ctx, o)
	if p := c.directory.Placement(id); err == nil && (p.GetPinned() || p.GetLeader() != 0) {
		unpinning, cancel := context.WithTimeout(ctx, peers.CallTimeout)
		defer cancel()
		if err := c.Unpin(unpinning, id); err != nil {
			c.log.Warn("A forced shard is still pinned, and gets no new replicas until it is unpinned", "shard", id, "error", err)
		}
	}
	return plan, err
}
