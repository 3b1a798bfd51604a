package cluster

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/rafthost/raft-host/cluster/internal/controller"
	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/shard"
)

// Drain has a host give up all its replicas, pinned or not, and take no more. It
// returns once that is recorded, and [Cluster.LeftToDrain] tells when it is done.
//
// It is refused if too few hosts would be left. It is also refused, with their IDs,
// while the host is a member of shards that [host.Host.Create] made: the application
// placed those, and moves them with [host.Shard.Change] or hands them over with [Names.Adopt].
func (c *Cluster) Drain(ctx context.Context, id shard.HostID) error {
	if err := c.directory.Sync(ctx); err != nil {
		return err
	}
	h, err := c.hostStatus(id)
	if err != nil {
		return err
	}
	others := slices.DeleteFunc(c.Hosts(), func(o HostStatus) bool { return o.ID == id || !o.Live || o.Draining || o.LowDisk })
	if !h.Draining && len(others) < c.Replicas() {
		return fmt.Errorf("%w: each shard needs %d hosts, and without %s only %d are up and have room: add a host, or lower the number of replicas",
			shard.ErrInvalidChange, c.Replicas(), h.Name, len(others))
	}
	all, err := c.takeInventory(ctx)
	if err != nil {
		return err
	}
	if err := all.checkUnmanaged(h); err != nil || h.Draining {
		return err
	}
	return c.directory.SetPolicy(ctx, &directorypb.PolicyChange{Kind: &directorypb.PolicyChange_Drain{Drain: uint64(id)}})
}

// CancelDrain lets a host take replicas again.
func (c *Cluster) CancelDrain(ctx context.Context, id shard.HostID) error {
	return c.directory.SetPolicy(ctx, &directorypb.PolicyChange{Kind: &directorypb.PolicyChange_Undrain{Undrain: uint64(id)}})
}

// LeftToDrain lists the shards that have a replica on a host, or may yet get one from a
// move or a split under way. A drain is done when there are none. A shard that no live host
// can describe is listed too. It needs the directory's quorum.
func (c *Cluster) LeftToDrain(ctx context.Context, id shard.HostID) ([]shard.ID, error) {
	// One survey can miss a child that is split off meanwhile, if its parent then leaves. The next sees it.
	for range 2 {
		if err := c.directory.Sync(ctx); err != nil {
			return nil, err
		}
		h, err := c.hostStatus(id)
		if err != nil {
			return nil, err
		}
		all, err := c.takeInventory(ctx)
		if err != nil {
			return nil, err
		}
		if _, answered := all.seen.ByHost[id]; h.Live && !answered {
			return nil, fmt.Errorf("%w: host %s is up, but did not list its replicas", shard.ErrBusy, h.Name)
		}
		if left := all.leftOn(id); len(left) > 0 {
			return left, nil
		}
	}
	return nil, nil
}

// Expel bars a host from the cluster for good, and any replicas that it had are
// made anew on others. It is refused for a live host that holds a replica, and for
// one without which a shard would never have a quorum again.
//
// Like Drain, it is refused while the host is a member of shards that [host.Host.Create]
// made. Only their members know of those, so an application with kinds of its own in
// [host.Config.Machines] must have every other host up. A shard whose only member is the
// dead host goes unseen. [host.Host.Expel] makes none of these checks.
func (c *Cluster) Expel(ctx context.Context, id shard.HostID) error {
	h, err := c.hostStatus(id)
	if err != nil {
		return err
	}
	all, err := c.takeInventory(ctx)
	if err != nil {
		return err
	}
	if err := all.checkUnmanaged(h); err != nil {
		return err
	}
	for _, g := range all.managed {
		m, unseen := g.Status.Membership, g.Status.Host == 0
		// A split's child has no placement at first, and then takes its parent's, which may be a move ahead of it.
		mayHold := unseen && (g.Wanted == nil || g.Wanted.GetMoving() || slices.Contains(g.WantedVoters(), id))
		switch {
		case !isMember(m, id) && !mayHold:
		case unseen && all.spares(g.ID, len(c.Hosts())-len(all.seen.ByHost), c.Replicas()):
		case h.Live && !unseen:
			return fmt.Errorf("%w: host %s is up and holds a replica of shard %d: drain it first", shard.ErrInvalidChange, h.Name, g.ID)
		case !g.Status.OldSide.HasMajority() || m.Phase == shard.Joint && !g.Status.NewSide.HasMajority():
			return fmt.Errorf("%w: shard %d has no quorum, and may need host %s to get one: bring hosts back, or recover the cluster",
				shard.ErrInvalidChange, g.ID, h.Name)
		}
	}
	for _, other := range c.Hosts() {
		if _, answered := all.seen.ByHost[other.ID]; c.ownKinds && !answered && (other.ID != id || other.Live) {
			return fmt.Errorf("%w: host %s did not list its replicas, and may have shards from Host.Create that need host %s: bring it back first",
				shard.ErrInvalidChange, other.Name, h.Name)
		}
	}
	return c.host.Expel(id)
}

// An inventory is every shard that the directory or a live host knows of.
type inventory struct {
	listing directory.Listing
	seen    controller.Survey
	// managed are the directory, its shards, and those that it has begun to create or split off.
	managed []*controller.Group
	// splitting has the parent of each child whose split is recorded.
	splitting map[shard.ID]*directorypb.Shard
	// unmanaged are the best views of the rest, by ID.
	unmanaged []*shard.Status
}

func (c *Cluster) takeInventory(ctx context.Context) (*inventory, error) {
	v, seen, err := c.surveyor.Survey(ctx)
	if err != nil {
		return nil, err
	}
	all := newInventory(v, seen)
	if len(all.unmanaged) > 0 {
		// They may be named shards, or the children of splits, that this host's map lacks.
		asking, cancel := context.WithTimeout(ctx, peers.CallTimeout/2)
		defer cancel()
		if c.directory.Sync(asking) == nil {
			all = newInventory(c.directory.List(), seen)
		}
	}
	return all, nil
}

func newInventory(v directory.Listing, seen controller.Survey) *inventory {
	all, rest := &inventory{listing: v, seen: seen, splitting: map[shard.ID]*directorypb.Shard{}}, maps.Clone(seen.Best)
	add := func(id shard.ID, wanted *directorypb.Placement) {
		all.managed = append(all.managed, seen.Group(id, wanted))
		delete(rest, id)
	}
	for id, wanted := range v.Placements() {
		add(id, wanted)
	}
	for s := range directory.Shards(v.State) {
		if s.Split != nil {
			add(shard.ID(s.Split.Child), nil)
			all.splitting[shard.ID(s.Split.Child)] = s
		}
	}
	for _, r := range v.Records {
		if r.State == directory.Creating {
			add(shard.ID(r.Id), r.Placement)
		}
		delete(rest, shard.ID(r.Id)) // One that is being removed needs no host.
	}
	for _, id := range slices.Sorted(maps.Keys(rest)) {
		all.unmanaged = append(all.unmanaged, rest[id])
	}
	return all
}

// spares reports whether the child of a recorded split, which no host has shown, can do without
// the hosts that are silent. The split itself may be waiting for one of them to be expelled.
//
// A child has the members that its parent had. Those are the present ones if the parent has not
// moved since. Otherwise they are taken to be as many as it has now, or as the replication factor.
func (all *inventory) spares(child shard.ID, silent, replicas int) bool {
	s := all.splitting[child]
	if s == nil {
		return false
	}
	parent := all.seen.Group(shard.ID(s.Id), s.Placement).Status
	m := parent.Membership
	return controller.HasQuorum(parent) && (m.Index == s.Split.ConfigIndex || 2*silent < min(len(m.Voters), replicas))
}

func isMember(m shard.Membership, id shard.HostID) bool {
	return slices.Contains(m.Voters, id) || slices.Contains(m.Outgoing, id) || slices.Contains(m.Learners, id)
}

// mayInclude is isMember, allowing for a final configuration that has yet to commit, and
// so does not show who is leaving.
func mayInclude(m shard.Membership, id shard.HostID) bool {
	return isMember(m, id) || m.Phase == shard.Stable && !m.Committed
}

// maxNamed is how many shards a refusal names.
const maxNamed = 20

// checkUnmanaged refuses to let a host go that the application's own shards may count on.
func (all *inventory) checkUnmanaged(h HostStatus) error {
	var ids []string
	for _, s := range all.unmanaged {
		if mayInclude(s.Membership, h.ID) {
			ids = append(ids, fmt.Sprint(s.ID))
		}
	}
	if len(ids) == 0 {
		return nil
	} else if len(ids) > maxNamed {
		ids = append(ids[:maxNamed], fmt.Sprintf("and %d more", len(ids)-maxNamed))
	}
	return fmt.Errorf("%w: host %s is a member of shards that Host.Create made and the cluster does not place (%s): move them with Shard.Change, adopt them, or remove them",
		shard.ErrInvalidChange, h.Name, strings.Join(ids, ", "))
}

func (all *inventory) leftOn(id shard.HostID) []shard.ID {
	var left []shard.ID
	for _, g := range all.managed {
		if g.Status.Host == 0 || mayInclude(g.Status.Membership, id) || slices.Contains(g.WantedVoters(), id) {
			left = append(left, g.ID)
		}
	}
	for _, s := range all.unmanaged {
		if mayInclude(s.Membership, id) {
			left = append(left, s.ID)
		}
	}
	for _, s := range all.seen.ByHost[id] {
		// A stopped replica may never hear that it was removed, and cannot split.
		if s.Failure == "" {
			left = append(left, s.ID)
		}
	}
	slices.Sort(left)
	return slices.Compact(left)
}
