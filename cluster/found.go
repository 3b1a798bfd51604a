package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/placement"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

const (
	defaultReplicas = 3
	foundTimeout    = 2 * time.Minute
)

// A bootstrap gets a host its first map: from its peers, by founding the cluster, or by recovering it.
type bootstrap struct {
	host      *host.Host
	directory *directory.Client
	cfg       Config
}

// join makes one attempt to get this host its first map.
func (b *bootstrap) join(ctx context.Context) error {
	if err := b.host.Ready(ctx); err != nil {
		return err
	}
	err := b.directory.FetchFromPeers(ctx)
	switch {
	case b.directory.View() != nil:
		return nil
	case slices.Contains(b.host.Founders(), b.host.ID()):
		return b.found(ctx)
	}
	return cmp.Or(err, errors.New("the founders have not yet created the shards"))
}

// found is run by every founder. Each step is idempotent and works from the
// directory's state, so any founder can finish what another began.
func (b *bootstrap) found(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, foundTimeout)
	defer cancel()
	proposal := firstDirectory(b.cfg, b.host.Founders())
	b.spreadOverZones(proposal)
	err := b.host.Create(ctx, host.Spec{ID: DirectoryID, Kind: directory.Kind, Voters: directory.HostIDs(proposal.Placement.Voters)})
	if err != nil {
		return fmt.Errorf("creating the directory: %w", err)
	}
	if _, err := b.directory.Write(ctx, &directorypb.Command{Kind: &directorypb.Command_Found{Found: proposal}}); err != nil {
		return err
	}
	d, err := b.directory.Read(ctx)
	if err != nil {
		return err
	}
	// No placement changes until the directory is open, so these specs are the
	// same for every founder.
	if !d.Open {
		if err := b.host.Create(ctx, specsOf(d)...); err != nil {
			return fmt.Errorf("creating the shards: %w", err)
		}
		if _, err := b.directory.Write(ctx, &directorypb.Command{Kind: &directorypb.Command_Open{Open: true}}); err != nil {
			return err
		}
	}
	return b.directory.FetchLatest(ctx)
}

// firstDirectory deals the replicas out to the founders in turn, so that their counts
// differ by at most one.
func firstDirectory(cfg Config, founders []shard.HostID) *directorypb.Directory {
	replicas := cmp.Or(cfg.Replicas, defaultReplicas)
	d := &directorypb.Directory{
		Replicas:  uint32(replicas),
		Placement: &directorypb.Placement{Voters: directory.HostNumbers(founders[:min(len(founders), directory.MaxFounders)])},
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
func (b *bootstrap) spreadOverZones(d *directorypb.Directory) {
	in := placement.Input{Replicas: int(d.Replicas)}
	for _, m := range b.host.Members() {
		if slices.Contains(b.host.Founders(), m.ID) {
			in.Hosts = append(in.Hosts, placement.Host{ID: m.ID, Zone: m.Labels[ZoneLabel], Live: true})
		}
	}
	var wanted []*directorypb.Placement
	for s := range directory.Shards(d) {
		wanted = append(wanted, s.Placement)
		in.Shards = append(in.Shards, placement.Shard{ID: shard.ID(len(wanted)), Voters: directory.HostIDs(s.Placement.Voters), Size: len(s.Placement.Voters)})
	}
	for _, step := range placement.Plan(in) {
		wanted[step.Shard].Voters = directory.HostNumbers(step.Voters)
	}
}

func specsOf(d *directorypb.Directory) (specs []host.Spec) {
	for _, space := range d.Spaces {
		for _, r := range directory.Ranges(space) {
			specs = append(specs, host.Spec{ID: r.Shard, Kind: space.Kind, Params: directory.RangeParams(r), Voters: r.Hosts})
		}
	}
	return specs
}
