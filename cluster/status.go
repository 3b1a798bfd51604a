package cluster

import (
	"context"
	"maps"
	"slices"

	"github.com/rafthost/raft-host/cluster/internal/controller"
	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// ShardStatus is what the directory and the replicas say about one shard.
type ShardStatus struct {
	// Kind names its state machine, and its space if it has one.
	Kind string
	// Range is its ID and its keys, and in Hosts the voters that are wanted. A named
	// shard has no keys, and a zero Generation.
	Range router.Range
	// Pinned reports that an operator chose those hosts.
	Pinned bool
	// PinnedLeader is the voter that an operator chose to lead, or zero.
	PinnedLeader shard.HostID
	// Failures says why replicas have stopped, by host.
	Failures map[shard.HostID]string
	// Status is the leader's view. When no leader answered, it is the most
	// advanced replica's, with a zero Leader. When none did, Host is zero too.
	Status shard.Status
	// Name is its name among the [Names] of its kind, or empty for a shard of a space.
	Name string
}

// HasQuorum reports whether the shard has a leader that can commit.
func (s ShardStatus) HasQuorum() bool {
	return controller.HasQuorum(s.Status)
}

// Shards lists the shards of every space, each space in key order, and then the named
// shards by ID. It asks each live host once, needs no quorum, and wakes no shard.
func (c *Cluster) Shards(ctx context.Context) ([]ShardStatus, error) {
	v, views, err := c.surveyor.Survey(ctx)
	if err != nil {
		return nil, err
	}
	return describeListed(v, views), nil
}

// AllShards is [Cluster.Shards], followed by the other shards that the live hosts run: the children
// of splits that are under way, and those that [host.Host.Create] made. These have no name,
// and their Range has only the ID. To tell them from new ones, it may wake the directory.
func (c *Cluster) AllShards(ctx context.Context) ([]ShardStatus, error) {
	all, err := c.takeInventory(ctx)
	if err != nil {
		return nil, err
	}
	list, others := describeListed(all.listing, all.seen), all.unmanaged
	for _, child := range slices.Sorted(maps.Keys(all.splitting)) {
		if status := all.seen.Best[child]; status != nil {
			others = append(others, status)
		}
	}
	for _, s := range others {
		list = append(list, describe(all.seen, s.Kind, router.Range{Shard: s.ID}, nil))
	}
	return list, nil
}

func describeListed(v directory.Listing, views controller.Survey) (list []ShardStatus) {
	for _, space := range v.State.Spaces {
		for i, r := range v.Maps[space.Kind].Ranges("", "") {
			list = append(list, describe(views, space.Kind, r, space.Shards[i].Placement))
		}
	}
	for _, r := range v.Records {
		if r.State == directory.Ready {
			s := describe(views, r.Kind, router.Range{Shard: shard.ID(r.Id), Hosts: directory.HostIDs(r.Placement.GetVoters())}, r.Placement)
			s.Name = r.Name
			list = append(list, s)
		}
	}
	return list
}

// Directory describes the directory's own shard, as Shards does the others.
func (c *Cluster) Directory(ctx context.Context) (ShardStatus, error) {
	v, views, err := c.surveyor.Survey(ctx, DirectoryID)
	if err != nil {
		return ShardStatus{}, err
	}
	p := v.State.Placement
	return describe(views, directory.Kind, router.Range{Shard: DirectoryID, Hosts: directory.HostIDs(p.GetVoters())}, p), nil
}

func describe(seen controller.Survey, kind string, r router.Range, p *directorypb.Placement) ShardStatus {
	g := seen.Group(r.Shard, p)
	if g.Status.Host == 0 {
		g.Status.Kind = kind
	}
	return ShardStatus{kind, r, p.GetPinned(), shard.HostID(p.GetLeader()), g.Failures, g.Status, ""}
}
