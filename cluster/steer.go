package cluster

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/shard"
)

// Balancing reports whether balancing is on, as it is in a new cluster.
func (c *Cluster) Balancing() bool { return !c.policy().GetManual() }

// SetBalance turns the automatic placement of replicas and leaders on or off.
// While it is off, no host is filled or replaced, and no shard is resized. Moves
// that have begun go on, and so do Drain, Expel and Repair.
func (c *Cluster) SetBalance(ctx context.Context, on bool) error {
	return c.setPolicy(ctx, &directorypb.PolicyChange{Kind: &directorypb.PolicyChange_Manual{Manual: !on}})
}

// SetReplicas changes how many voters a shard should have. Balancing then resizes
// those that are not pinned.
func (c *Cluster) SetReplicas(ctx context.Context, n int) error {
	if n < 1 || n > maxReplicas {
		return fmt.Errorf("%w: a shard has from 1 to %d replicas, not %d", shard.ErrInvalidChange, maxReplicas, n)
	}
	if err := c.catchUp(ctx); err != nil {
		return err
	}
	if hosts := slices.DeleteFunc(c.Hosts(), func(h HostStatus) bool { return h.Draining }); n > len(hosts) && n > c.Replicas() {
		return fmt.Errorf("%w: %d replicas need as many hosts, and there are %d", shard.ErrInvalidChange, n, len(hosts))
	}
	return c.setPolicy(ctx, &directorypb.PolicyChange{Kind: &directorypb.PolicyChange_Replicas{Replicas: uint32(n)}})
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
	_, err = c.amend(ctx, []shard.ID{id}, func(p *directorypb.Placement) error {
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
	for err == nil && c.view.Load().placement(id).GetRebuild() == uint64(at) {
		if !c.sleep(ctx, c.tick/4) {
			return fmt.Errorf("%w: the repair has begun and goes on: %w", shard.ErrOutcomeUnknown, cmp.Or(ctx.Err(), shard.ErrClosed))
		}
		_ = c.refresh(ctx) // the next try may fare better
	}
	if err == nil && !slices.Contains(c.view.Load().placement(id).GetVoters(), uint64(at)) {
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
	// The controller unmarks a move some time after the shard has arrived.
	arrived := m.Committed && sameHosts(m.Voters, hostIDs(p.Voters))
	switch {
	case m.Phase != shard.Stable || p.Moving && !arrived || p.Rebuild != 0:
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
	pinning, cancel := context.WithTimeout(ctx, callTimeout/2)
	defer cancel()
	undo, err := c.amend(pinning, []shard.ID{id}, func(p *directorypb.Placement) error {
		p.Leader = uint64(to)
		return nil
	})
	if err != nil {
		c.log.Warn("A chosen leader may not be recorded, so balancing may move it", "shard", id, "error", err)
	}
	err = c.host.Shard(id).TransferLeadership(ctx, to)
	if isRefusal(err) && len(undo) > 0 {
		if _, err := c.assign(ctx, undo); err != nil {
			c.log.Warn("The directory may still want a leader that was refused", "shard", id, "error", err)
		}
	}
	return err
}

// Unpin gives shards that were moved or led by hand back to balancing. With none
// given, it does so for all, and for the directory.
func (c *Cluster) Unpin(ctx context.Context, ids ...shard.ID) error {
	if len(ids) == 0 {
		if err := c.catchUp(ctx); err != nil {
			return err
		}
		ids = append(c.view.Load().shards(), DirectoryID)
	}
	_, err := c.amend(ctx, ids, func(p *directorypb.Placement) error {
		p.Pinned, p.Leader = false, 0
		return nil
	})
	return err
}

// amend changes part of some placements, starting over for those that another
// changes meanwhile. It returns the assignments that would undo it.
func (c *Cluster) amend(ctx context.Context, ids []shard.ID, change func(*directorypb.Placement) error) (undo []*directorypb.Assignment, err error) {
	if err := cmp.Or(c.catchUp(ctx), c.checkShards(ctx, ids)); err != nil {
		return nil, err
	}
	left := map[shard.ID]bool{}
	for _, id := range ids {
		left[id] = true
	}
	for len(left) > 0 {
		var list []*directorypb.Assignment
		for id, p := range c.view.Load().placements() {
			if left[id] {
				a := amended(id, p, func(p *directorypb.Placement) { err = change(p) })
				if list = append(list, a); err != nil {
					return undo, err
				}
			}
		}
		done, err := c.assign(ctx, list)
		if err == nil {
			err = c.catchUp(ctx)
		}
		if undo = append(undo, done...); err != nil {
			return undo, err
		}
		for _, a := range done {
			delete(left, shard.ID(a.Shard))
		}
	}
	return undo, nil
}

func (c *Cluster) setPolicy(ctx context.Context, change *directorypb.PolicyChange) error {
	if _, err := c.awaitView(ctx); err != nil {
		return err
	}
	if _, err := c.command(ctx, &directorypb.Command{Kind: &directorypb.Command_Policy{Policy: change}}); err != nil {
		return err
	}
	if err := c.catchUp(ctx); err != nil {
		c.log.Debug("The new policy is left to the next refresh", "error", err)
	}
	c.announce(ctx)
	return nil
}

// catchUp gives this host the directory as it is now, which takes its quorum.
func (c *Cluster) catchUp(ctx context.Context) error {
	if _, err := c.awaitView(ctx); err != nil {
		return err
	}
	d, err := c.query(ctx, c.host.Shard(DirectoryID).Read)
	if err != nil {
		return err
	}
	return c.install(d)
}
