package directory

import (
	"context"
	"fmt"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/shard"
)

// callReplica puts a query to a host's own replica of the directory.
const callReplica = "cluster.replica"

// CheckSurvivor refuses a replica of the directory that is behind any live host's copy. If
// the directory went on from there it would give out versions and IDs a second time.
func (c *Client) CheckSurvivor(ctx context.Context, at shard.HostID) error {
	for _, peer := range peers.Live(c.host) {
		if err := c.fetchFrom(ctx, peer.ID); err != nil {
			return fmt.Errorf("host %s: %w", peer.Name, err)
		}
	}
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
