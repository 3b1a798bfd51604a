package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// A ShardError is the failure of one shard among several.
type ShardError struct {
	// Shard is the shard that failed, and Err why.
	Shard shard.ID
	Err   error
}

// Error names the shard and the cause.
func (e *ShardError) Error() string { return fmt.Sprintf("shard %d: %v", e.Shard, e.Err) }

// Unwrap returns Err.
func (e *ShardError) Unwrap() error { return e.Err }

// Move gives shards new members, all at once, each by one joint change, and
// waits as [host.Shard.Change] does. It first pins the placement in the
// directory, which must have a quorum. Balancing then leaves the shard there
// until [Cluster.Unpin], and a move of its own that is under way gives way.
// [DirectoryID] can be moved too.
//
// Once started, the shards succeed or fail separately, and the error joins a
// [ShardError] for each that failed. Any other error means that none was started.
func (c *Cluster) Move(ctx context.Context, to shard.Change, ids ...shard.ID) error {
	return c.move(ctx, to, ids, host.Shard.Change)
}

// StartMove is Move, but returns once each shard has committed its target. The
// changes then go on without the caller.
func (c *Cluster) StartMove(ctx context.Context, to shard.Change, ids ...shard.ID) error {
	return c.move(ctx, to, ids, host.Shard.StartChange)
}

func (c *Cluster) move(ctx context.Context, to shard.Change, ids []shard.ID, change func(host.Shard, context.Context, shard.Change) error) error {
	ids = slices.Compact(slices.Sorted(slices.Values(ids)))
	if err := c.directory.CheckShards(ctx, ids); err != nil {
		return err
	}
	if err := c.checkMembers(to); err != nil || len(ids) == 0 {
		return err
	}
	undo, err := c.directory.Assign(ctx, pins(to.Voters, to.Learners, ids))
	if err != nil {
		return err
	}
	errs := make([]error, len(undo))
	var wg sync.WaitGroup
	for i, a := range undo {
		wg.Go(func() {
			s := c.host.Shard(shard.ID(a.Shard))
			err := c.controller.Preempt(ctx, s, a.Placement, to)
			if err == nil {
				err = change(s, ctx, to)
			}
			if errors.Is(err, shard.ErrChangeUnderWay) && a.Placement.Moving && c.controller.Preempt(ctx, s, a.Placement, to) == nil {
				err = change(s, ctx, to) // the controller began just after the first look
			}
			if err != nil {
				errs[i] = &ShardError{shard.ID(a.Shard), err}
			}
		})
	}
	wg.Wait()
	var refused []*directorypb.Assignment
	for i, err := range errs {
		if isRefusal(err) {
			refused = append(refused, undo[i])
		}
	}
	if len(refused) > 0 {
		if _, err := c.directory.Assign(ctx, refused); err != nil {
			c.log.Warn("The directory may still want a move that was refused", "shards", len(refused), "error", err)
		}
	}
	return errors.Join(errs...)
}

// isRefusal reports that a shard will not go where it was asked to.
func isRefusal(err error) bool {
	return slices.ContainsFunc(
		[]error{shard.ErrUnknownHost, shard.ErrInvalidChange, shard.ErrChangeUnderWay, shard.ErrMembershipChanged},
		func(refusal error) bool { return errors.Is(err, refusal) })
}

// CancelMove gives up a move that is still in catch-up, and pins the shard
// where it is.
func (c *Cluster) CancelMove(ctx context.Context, id shard.ID) error {
	ids := []shard.ID{id}
	if err := c.directory.CheckShards(ctx, ids); err != nil {
		return err
	}
	if err := c.host.Shard(id).CancelChange(ctx); err != nil {
		return &ShardError{id, err}
	}
	status, err := c.host.Shard(id).Status(ctx)
	// A shard that is changing again has been pinned by a later move.
	if m := status.Membership; err == nil && m.Phase == shard.Stable {
		_, err = c.directory.Assign(ctx, pins(m.Voters, m.Learners, ids))
	}
	if err != nil {
		return fmt.Errorf("shard %d: the move is cancelled, but the directory may still want it: %w", id, err)
	}
	return nil
}

func pins(voters, learners []shard.HostID, ids []shard.ID) []*directorypb.Assignment {
	placement := &directorypb.Placement{Voters: directory.HostNumbers(voters), Learners: directory.HostNumbers(learners), Pinned: true}
	list := make([]*directorypb.Assignment, len(ids))
	for i, id := range ids {
		list[i] = &directorypb.Assignment{Shard: uint64(id), Placement: placement}
	}
	return list
}

// checkMembers keeps a placement that no shard would accept out of the directory.
func (c *Cluster) checkMembers(to shard.Change) error {
	if len(to.Voters) == 0 {
		return shard.ErrNoVoters
	}
	members := c.host.Members()
	ids := slices.Concat(to.Voters, to.Learners)
	for i, id := range ids {
		at := slices.IndexFunc(members, func(m host.Member) bool { return m.ID == id && !m.Removed })
		if at < 0 {
			return fmt.Errorf("%w: %v", shard.ErrUnknownHost, id)
		}
		if slices.Contains(ids[:i], id) {
			return fmt.Errorf("%w: host %s is named twice", shard.ErrInvalidChange, members[at].Name)
		}
	}
	return nil
}
