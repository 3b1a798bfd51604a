package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/placement"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

const (
	defaultReplicas = 3
	// directoryFounders is fixed, so that founders whose configurations differ
	// still create the same group.
	directoryFounders = 5
	foundTimeout      = 2 * time.Minute
)

// enter makes one attempt to get this host its first map.
func (c *Cluster) enter(ctx context.Context, cfg Config) error {
	if err := c.host.Ready(ctx); err != nil {
		return err
	}
	err := c.fetchFromPeers(ctx)
	switch {
	case c.view.Load() != nil:
		return nil
	case slices.Contains(c.host.Founders(), c.host.ID()):
		return c.found(ctx, cfg)
	}
	return cmp.Or(err, errors.New("the founders have not yet created the shards"))
}

// found is run by every founder. Each step is idempotent and works from the
// directory's state, so any founder can finish what another began.
func (c *Cluster) found(ctx context.Context, cfg Config) error {
	ctx, cancel := context.WithTimeout(ctx, foundTimeout)
	defer cancel()
	proposal := plan(cfg, c.host.Founders())
	c.spreadOverZones(proposal)
	err := c.host.Create(ctx, host.Spec{ID: DirectoryID, Kind: directoryKind, Voters: hostIDs(proposal.Placement.Voters)})
	if err != nil {
		return fmt.Errorf("creating the directory: %w", err)
	}
	if _, err := c.command(ctx, &directorypb.Command{Kind: &directorypb.Command_Found{Found: proposal}}); err != nil {
		return err
	}
	d, err := c.query(ctx, c.host.Shard(DirectoryID).Read)
	if err != nil {
		return err
	}
	// No placement changes until the directory is open, so these specs are the
	// same for every founder.
	if !d.Open {
		specs, err := specsOf(d)
		if err != nil {
			return err
		}
		if err := c.host.Create(ctx, specs...); err != nil {
			return fmt.Errorf("creating the shards: %w", err)
		}
		if _, err := c.command(ctx, &directorypb.Command{Kind: &directorypb.Command_Open{Open: true}}); err != nil {
			return err
		}
	}
	return c.fetch(ctx, c.host.Shard(DirectoryID).Read)
}

// plan deals the replicas out to the founders in turn, so that their counts
// differ by at most one.
func plan(cfg Config, founders []shard.HostID) *directorypb.Directory {
	replicas := cmp.Or(cfg.Replicas, defaultReplicas)
	d := &directorypb.Directory{
		Replicas:  uint32(replicas),
		Placement: &directorypb.Placement{Voters: hostNumbers(founders[:min(len(founders), directoryFounders)])},
	}
	size := min(replicas, len(founders))
	leads := map[uint64]int{}
	dealt := 0
	for _, s := range cfg.Spaces {
		space := &directorypb.Space{Kind: s.Kind}
		for _, start := range append([]string{""}, s.Splits...) {
			voters := make([]uint64, size)
			for i := range voters {
				voters[i] = uint64(founders[dealt%len(founders)])
				dealt++
			}
			// A shard is led by voter number id mod size: put the least busy there.
			leader := slices.MinFunc(voters, func(a, b uint64) int { return leads[a] - leads[b] })
			leads[leader]++
			from, to := slices.Index(voters, leader), dealt/size%size
			voters[from], voters[to] = voters[to], voters[from]
			space.Shards = append(space.Shards, &directorypb.Shard{
				Start: []byte(start), Generation: 1, Placement: &directorypb.Placement{Voters: voters},
			})
		}
		d.Spaces = append(d.Spaces, space)
	}
	return d
}

// spreadOverZones spares a new cluster the moves that its zones would call for.
func (c *Cluster) spreadOverZones(d *directorypb.Directory) {
	in := placement.Input{Replicas: int(d.Replicas)}
	for _, m := range c.host.Members() {
		if slices.Contains(c.host.Founders(), m.ID) {
			in.Hosts = append(in.Hosts, placement.Host{ID: m.ID, Zone: m.Labels[ZoneLabel], Live: true})
		}
	}
	var wanted []*directorypb.Placement
	for _, space := range d.Spaces {
		for _, s := range space.Shards {
			wanted = append(wanted, s.Placement)
			in.Shards = append(in.Shards, placement.Shard{ID: shard.ID(len(wanted)), Voters: hostIDs(s.Placement.Voters), Size: len(s.Placement.Voters)})
		}
	}
	for _, step := range placement.Plan(in) {
		wanted[step.Shard].Voters = hostNumbers(step.Voters)
	}
}

func specsOf(d *directorypb.Directory) ([]host.Spec, error) {
	var specs []host.Spec
	for _, space := range d.Spaces {
		for _, r := range rangesOf(space) {
			params, err := proto.Marshal(&directorypb.Params{Start: []byte(r.Start), End: []byte(r.End), Generation: r.Generation})
			if err != nil {
				return nil, err
			}
			specs = append(specs, host.Spec{ID: r.Shard, Kind: space.Kind, Params: params, Voters: r.Hosts})
		}
	}
	return specs, nil
}
