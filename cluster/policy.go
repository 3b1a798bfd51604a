package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/shard"
)

// Balancing reports whether balancing is on, as it is in a new cluster.
func (c *Cluster) Balancing() bool { return !c.directory.Policy().GetManual() }

// SetBalance turns the automatic placement of replicas and leaders on or off.
// While it is off, no host is filled or replaced, and no shard is resized. Moves
// that have begun go on, and so do Drain, Expel and Repair.
func (c *Cluster) SetBalance(ctx context.Context, on bool) error {
	return c.directory.SetPolicy(ctx, &directorypb.PolicyChange{Kind: &directorypb.PolicyChange_Manual{Manual: !on}})
}

// SetReplicas changes how many voters a shard should have. Balancing then resizes
// those that are not pinned.
func (c *Cluster) SetReplicas(ctx context.Context, n int) error {
	if n < 1 || n > maxReplicas {
		return fmt.Errorf("%w: a shard has from 1 to %d replicas, not %d", shard.ErrInvalidChange, maxReplicas, n)
	}
	if err := c.directory.Sync(ctx); err != nil {
		return err
	}
	if hosts := slices.DeleteFunc(c.Hosts(), func(h HostStatus) bool { return h.Draining }); n > len(hosts) && n > c.Replicas() {
		return fmt.Errorf("%w: %d replicas need as many hosts, and there are %d", shard.ErrInvalidChange, n, len(hosts))
	}
	return c.directory.SetPolicy(ctx, &directorypb.PolicyChange{Kind: &directorypb.PolicyChange_Replicas{Replicas: uint32(n)}})
}

func (c *Cluster) hostStatus(id shard.HostID) (HostStatus, error) {
	for _, h := range c.Hosts() {
		if h.ID == id {
			return h, nil
		}
	}
	return HostStatus{}, fmt.Errorf("%w: %v", shard.ErrUnknownHost, id)
}

// Repair deletes one voter's replica and copies it anew from the others, which
// must be a majority by themselves. It returns once the replica votes again, and
// when ctx ends first, goes on without the caller.
func (c *Cluster) Repair(ctx context.Context, id shard.ID, at shard.HostID) error {
	h, err := c.hostStatus(at)
	if err != nil {
		return err
	}
	_, err = c.directory.Amend(ctx, []shard.ID{id}, func(p *directorypb.Placement) error {
		if p.Rebuild == uint64(at) {
			return nil
		}
		status, err := c.host.Shard(id).Status(ctx)
		if err == nil {
			err = checkRepair(status, p, h)
		}
		p.Rebuild, p.Moving = uint64(at), false
		return err
	})
	for err == nil && c.directory.Placement(id).GetRebuild() == uint64(at) {
		if !peers.Sleep(ctx, c.host, c.controller.Tick/4) {
			return fmt.Errorf("%w: the repair has begun and goes on: %w", shard.ErrOutcomeUnknown, cmp.Or(ctx.Err(), shard.ErrClosed))
		}
		_ = c.directory.Refresh(ctx) // the next try may fare better
	}
	if err == nil && !slices.Contains(c.directory.Placement(id).GetVoters(), uint64(at)) {
		return fmt.Errorf("%w: the shard has left host %s", shard.ErrMembershipChanged, h.Name)
	}
	return err
}

func checkRepair(status shard.Status, p *directorypb.Placement, h HostStatus) error {
	m := status.Membership
	others := shard.Side{Voters: len(m.Voters) - 1}
	for _, member := range status.Members {
		if member.Host != h.ID && member.Reachable && slices.Contains(m.Voters, member.Host) {
			others.Reachable++
		}
	}
	// The controller unmarks a move some time after the shard has arrived, and an operator's
	// move is pinned some time before the shard hears of it. A repair that began then would
	// bring back a replica that the move drops.
	arrived := m.Committed && sets.Equal(m.Voters, directory.HostIDs(p.Voters))
	switch {
	case m.Phase != shard.Stable || (p.Moving || p.Pinned) && !arrived || p.Rebuild != 0:
		return shard.ErrChangeUnderWay
	case !slices.Contains(m.Voters, h.ID):
		return fmt.Errorf("%w: host %s is not a voter", shard.ErrInvalidChange, h.Name)
	case !h.Live || h.Draining:
		return fmt.Errorf("%w: host %s is down or draining, and can take no replica", shard.ErrInvalidChange, h.Name)
	case !others.HasMajority():
		return fmt.Errorf("%w: %d of the %d other voters answer, which is too few to copy from", shard.ErrInvalidChange, others.Reachable, others.Voters)
	}
	return nil
}

// Lead makes a voter a shard's leader, and has balancing keep it so until
// [Cluster.Unpin] or a move. Without the directory's quorum it only hands over.
func (c *Cluster) Lead(ctx context.Context, id shard.ID, to shard.HostID) error {
	pinning, cancel := context.WithTimeout(ctx, peers.CallTimeout/2)
	defer cancel()
	undo, err := c.directory.Amend(pinning, []shard.ID{id}, func(p *directorypb.Placement) error {
		p.Leader = uint64(to)
		return nil
	})
	if err != nil {
		c.log.Warn("A chosen leader may not be recorded, so balancing may move it", "shard", id, "error", err)
	}
	err = c.host.Shard(id).TransferLeadership(ctx, to)
	if isRefusal(err) && len(undo) > 0 {
		if _, err := c.directory.Assign(ctx, undo); err != nil {
			c.log.Warn("The directory may still want a leader that was refused", "shard", id, "error", err)
		}
	}
	return err
}

// Unpin gives shards that were moved or led by hand back to balancing. With none
// given, it does so for all, and for the directory.
func (c *Cluster) Unpin(ctx context.Context, ids ...shard.ID) error {
	unpin := func(ids []shard.ID) error {
		_, err := c.directory.Amend(ctx, ids, func(p *directorypb.Placement) error {
			p.Pinned, p.Leader = false, 0
			return nil
		})
		return err
	}
	if len(ids) > 0 {
		return unpin(ids)
	}
	for {
		if err := c.directory.Sync(ctx); err != nil {
			return err
		}
		ids = nil
		for id, p := range c.directory.List().Placements() {
			if p.GetPinned() || p.GetLeader() != 0 {
				ids = append(ids, id)
			}
		}
		// A shard may be deleted meanwhile.
		err := unpin(ids[:min(len(ids), directory.MaxBatch)])
		if err == nil && len(ids) <= directory.MaxBatch || err != nil && (ctx.Err() != nil || !errors.Is(err, shard.ErrNotFound)) {
			return err
		}
	}
}
