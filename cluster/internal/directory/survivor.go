package directory

import (
	"context"
	"fmt"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// callReplica puts a query to a host's own replica of the directory.
const callReplica = "cluster.replica"

// CheckSurvivor refuses to force a shard from a replica that lacks what the cluster has acted on.
func (c *Client) CheckSurvivor(ctx context.Context, id shard.ID, plan host.ForcePlan) error {
	for _, peer := range peers.Live(c.host) {
		if err := c.fetchFrom(ctx, peer.ID); err != nil {
			return fmt.Errorf("host %s: %w", peer.Name, err)
		}
	}
	if id == ID {
		return c.checkOwnSurvivor(ctx, plan.Survivor)
	}
	// A parent that missed its split would hold its child's keys again, in their old state.
	for _, space := range c.View().State.Spaces {
		for _, s := range space.Shards {
			if shard.ID(s.Id) == id && plan.Commit < s.SplitIndex {
				return fmt.Errorf("%w: the best survivor of shard %d may have missed a split: recover the cluster instead", shard.ErrInvalidChange, id)
			}
		}
	}
	return nil
}

// checkOwnSurvivor refuses a replica of the directory that is behind this host's copy. If
// the directory went on from there it would give out versions and IDs a second time.
func (c *Client) checkOwnSurvivor(ctx context.Context, at shard.HostID) error {
	replica := source(func(ctx context.Context, query []byte) ([]byte, error) {
		return c.host.Call(ctx, at, callReplica, query)
	})
	// Each answer is empty unless the replica has reached the copy's version.
	view, err := replica.ask(ctx, &directorypb.Query{NewerThan: max(c.Version(), 1) - 1})
	if err != nil {
		return err
	}
	behind := view.Version < c.Version()
	if version := c.Names.Version(); version > 0 && !behind {
		names, err := replica.ask(ctx, &directorypb.Query{NewerThan: view.Version, Names: &directorypb.NamesQuery{Version: version - 1}})
		if err != nil {
			return err
		}
		behind = names.Names == nil
	}
	if behind {
		return fmt.Errorf("%w: the directory's best survivor lacks changes that other hosts have acted on: recover the cluster instead", shard.ErrInvalidChange)
	}
	return nil
}
