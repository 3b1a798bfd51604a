package host

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/shard"
)

// Change gives the shard new members, by joint consensus. It returns once the new
// configuration has committed, or with Hold once the joint one has.
func (s Shard) Change(ctx context.Context, c shard.Change) error {
	index, err := s.startChange(ctx, c)
	if err != nil {
		return err
	}
	var members []shard.Progress
	err = s.host.poll(ctx, func() (bool, error) {
		status, err := s.Status(ctx)
		if err == nil {
			members = status.Members
		}
		if m := status.Membership; err == nil && m.Committed && m.Index >= index {
			return changeEnded(m, c)
		}
		return false, err
	})
	if err != nil && !errors.Is(err, shard.ErrMembershipChanged) {
		for _, m := range members {
			if !m.Reachable {
				err = fmt.Errorf("%w; the replica on %s is unreachable or has failed", err, s.host.mesh.Name(m.Host))
			}
		}
		return fmt.Errorf("%w: the change has begun and goes on: %w", shard.ErrOutcomeUnknown, err)
	}
	return err
}

// changeEnded looks at a committed configuration from the change's start or later.
func changeEnded(m shard.Membership, c shard.Change) (bool, error) {
	switch {
	case m.Phase != shard.Stable && sets.Equal(m.Target.Voters, c.Voters) && sets.Equal(m.Target.Learners, c.Learners):
		return m.Phase == shard.Joint && c.Hold, nil
	case m.Phase == shard.Stable && hasMembers(m, c),
		m.Phase == shard.CatchUp && sets.Equal(m.Voters, c.Voters),
		m.Phase == shard.Joint && sets.Equal(m.Outgoing, c.Voters):
		return true, nil // and another change may have begun since
	}
	return true, fmt.Errorf("%w: the change was cancelled, or another has followed it", shard.ErrMembershipChanged)
}

func hasMembers(m shard.Membership, c shard.Change) bool {
	return sets.Equal(m.Voters, c.Voters) && sets.Equal(m.Learners, c.Learners)
}

// StartChange returns once the change is committed as the shard's target. It then
// goes on without the caller, through any change of leader. Asking for the change
// that is under way, or for the members that the shard has, succeeds.
func (s Shard) StartChange(ctx context.Context, c shard.Change) error {
	_, err := s.startChange(ctx, c)
	return err
}

func (s Shard) startChange(ctx context.Context, c shard.Change) (index uint64, err error) {
	if err := s.checkHosts(ctx, slices.Concat(c.Voters, c.Learners)...); err != nil {
		return 0, err
	}
	if c.IfIndex != 0 {
		return s.proposeChange(ctx, c)
	}
	// Every change is sent as a conditional one. Otherwise a retry, or a late copy,
	// could begin it again after it was cancelled or another had followed it.
	err = s.host.poll(ctx, func() (bool, error) {
		status, err := s.Status(ctx)
		if err != nil {
			return true, err
		}
		c.IfIndex = status.Membership.Index
		index, err = s.proposeChange(ctx, c)
		if errors.Is(err, shard.ErrMembershipChanged) && !errors.Is(err, shard.ErrOutcomeUnknown) {
			return false, nil
		}
		return true, err
	})
	return index, err
}

func (s Shard) proposeChange(ctx context.Context, c shard.Change) (index uint64, err error) {
	p, err := s.do(ctx, codec.OpChange, codec.EncodeChange(c), nil)
	return p.Index(), s.host.withNames(err)
}

// FinishChange leaves a joint configuration that is held, and returns once the
// new one has committed.
func (s Shard) FinishChange(ctx context.Context) error {
	return s.endChange(ctx, codec.OpFinish, func(before, after shard.Membership) bool {
		return hasMembers(after, before.Target)
	})
}

// CancelChange gives up a change that is still in catch-up.
func (s Shard) CancelChange(ctx context.Context) error {
	return s.endChange(ctx, codec.OpCancel, func(before, after shard.Membership) bool {
		return sets.Equal(after.Voters, before.Voters) && !hasMembers(after, before.Target)
	})
}

// endChange runs an operation whose retry is refused if its first attempt worked.
// The members that the shard ends up with tell the two apart.
func (s Shard) endChange(ctx context.Context, op codec.Op, worked func(before, after shard.Membership) bool) error {
	before, err := s.Status(ctx)
	if err != nil {
		return err
	}
	_, err = s.do(ctx, op, nil, &engine.Detail{Index: before.Membership.Index})
	if errors.Is(err, shard.ErrWrongPhase) && errors.Is(err, shard.ErrOutcomeUnknown) && before.Membership.Phase != shard.Stable {
		var after shard.Status
		settled := s.host.poll(ctx, func() (_ bool, err error) {
			after, err = s.Status(ctx)
			return after.Membership.Committed, err
		})
		if m := after.Membership; settled == nil && m.Phase == shard.Stable && worked(before.Membership, m) {
			return nil
		}
	}
	return s.host.withNames(err)
}
