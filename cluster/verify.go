package cluster

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// A Verdict is the comparison of one shard's replicas at one log index.
type Verdict struct {
	// Shard is the shard.
	Shard shard.ID
	// Checksums has each member's hash, or why it gave none.
	Checksums []host.Checksum
	// Differing are the members whose hash is not the commonest. When no hash
	// is, they are all that gave one.
	Differing []shard.HostID
	// Err is why the shard could not be checked at all.
	Err error
}

// OK reports whether every member gave a hash, and all are equal.
func (v Verdict) OK() bool {
	return v.Err == nil && len(v.Differing) == 0 && len(v.Checksums) > 0 &&
		!slices.ContainsFunc(v.Checksums, func(c host.Checksum) bool { return c.Err != nil })
}

// Verify compares the replicas of the given shards, or with none given, of all
// that [Cluster.Shards] lists. It does not need the directory.
func (c *Cluster) Verify(ctx context.Context, ids ...shard.ID) ([]Verdict, error) {
	if err := c.directory.CheckShards(ctx, ids); err != nil {
		return nil, err
	}
	all := len(ids) == 0
	if all {
		ids = c.directory.List().ShardIDs()
	}
	verdicts := make([]Verdict, len(ids))
	var g errgroup.Group
	g.SetLimit(peers.FanOut)
	for i, id := range ids {
		g.Go(func() error {
			sums, err := c.host.Shard(id).Checksums(ctx)
			verdicts[i] = Verdict{Shard: id, Checksums: sums, Differing: differing(sums), Err: err}
			return nil
		})
	}
	err := g.Wait()
	if all && slices.ContainsFunc(verdicts, func(v Verdict) bool { return !v.OK() }) {
		// A shard that was deleted meanwhile has no verdict.
		_ = c.directory.Refresh(ctx) // without it, the verdicts stand
		verdicts = slices.DeleteFunc(verdicts, func(v Verdict) bool { return !v.OK() && c.directory.Placement(v.Shard) == nil })
	}
	return verdicts, err
}

func differing(sums []host.Checksum) []shard.HostID {
	sums = slices.DeleteFunc(slices.Clone(sums), func(c host.Checksum) bool { return c.Err != nil })
	counts := map[[32]byte]int{}
	most, tied := 0, false
	for _, c := range sums {
		counts[c.Sum]++
		if n := counts[c.Sum]; n >= most {
			most, tied = n, n == most
		}
	}
	var hosts []shard.HostID
	for _, c := range sums {
		if tied || counts[c.Sum] < most {
			hosts = append(hosts, c.Host)
		}
	}
	return hosts
}
