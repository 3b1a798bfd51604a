package host

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/rafthost/raft-host/internal/codec"
	"github.com/rafthost/raft-host/internal/engine"
	"github.com/rafthost/raft-host/shard"
)

// Status returns the leader's view of the shard. It does not wake it.
func (s Shard) Status(ctx context.Context) (shard.Status, error) {
	b, err := s.result(ctx, codec.OpStatus, nil, nil)
	if err != nil {
		return shard.Status{}, err
	}
	return codec.DecodeStatus(b)
}

// Change gives the shard new members, by joint consensus. It returns once the new
// configuration has committed, or with Hold once the joint one has.
func (s Shard) Change(ctx context.Context, c shard.Change) error {
	index, err := s.startChange(ctx, c)
	if err != nil {
		return err
	}
	err = s.host.poll(ctx, func() (bool, error) {
		status, err := s.Status(ctx)
		if m := status.Membership; err == nil && m.Committed && m.Index >= index {
			return changeEnded(m, c)
		}
		return false, err
	})
	if err != nil && !errors.Is(err, shard.ErrMembershipChanged) {
		return fmt.Errorf("%w: the change has begun and goes on: %w", shard.ErrOutcomeUnknown, err)
	}
	return err
}

// changeEnded looks at a committed configuration from the change's start or later.
func changeEnded(m shard.Membership, c shard.Change) (bool, error) {
	switch {
	case m.Phase != shard.Stable && sameHosts(m.Target.Voters, c.Voters) && sameHosts(m.Target.Learners, c.Learners):
		return m.Phase == shard.Joint && c.Hold, nil
	case m.Phase == shard.Stable && sameHosts(m.Voters, c.Voters) && sameHosts(m.Learners, c.Learners),
		m.Phase == shard.CatchUp && sameHosts(m.Voters, c.Voters),
		m.Phase == shard.Joint && sameHosts(m.Outgoing, c.Voters):
		return true, nil // and another change may have begun since
	}
	return true, fmt.Errorf("%w: the change was cancelled, or another has followed it", shard.ErrMembershipChanged)
}

func sameHosts(a, b []shard.HostID) bool {
	return len(a) == len(b) && !slices.ContainsFunc(a, func(h shard.HostID) bool { return !slices.Contains(b, h) })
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
	p, err := s.do(ctx, codec.OpChange, codec.EncodeChange(c), nil)
	return p.Index(), s.host.withNames(err)
}

func (s Shard) checkHosts(ctx context.Context, hosts ...shard.HostID) error {
	if err := s.host.Ready(ctx); err != nil {
		return err
	}
	roster := s.host.awaitRoster(ctx, hosts)
	for _, id := range hosts {
		if !roster[id] {
			return s.host.withNames(fmt.Errorf("shard %d: %w %v", s.id, shard.ErrUnknownHost, id))
		}
	}
	return nil
}

// FinishChange leaves a joint configuration that is held, and returns once the
// new one has committed.
func (s Shard) FinishChange(ctx context.Context) error {
	return s.endChange(ctx, codec.OpFinish, func(m shard.Membership) []shard.HostID { return m.Target.Voters })
}

// CancelChange gives up a change that is still in catch-up.
func (s Shard) CancelChange(ctx context.Context) error {
	return s.endChange(ctx, codec.OpCancel, func(m shard.Membership) []shard.HostID { return m.Voters })
}

// endChange runs an operation whose retry is refused if its first attempt worked.
// The voters that the shard ends up with tell the two apart.
func (s Shard) endChange(ctx context.Context, op codec.Op, wanted func(shard.Membership) []shard.HostID) error {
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
		if m := after.Membership; settled == nil && m.Phase == shard.Stable && sameHosts(m.Voters, wanted(before.Membership)) {
			return nil
		}
	}
	return s.host.withNames(err)
}

// TransferLeadership makes a voter the leader, and returns once it is.
func (s Shard) TransferLeadership(ctx context.Context, to shard.HostID) error {
	if err := s.checkHosts(ctx, to); err != nil {
		return err
	}
	_, err := s.do(ctx, codec.OpTransfer, nil, &engine.Detail{Index: uint64(to)})
	return s.host.withNames(err)
}

// A Checksum is the hash of one replica's snapshot at one log index.
type Checksum struct {
	Host  shard.HostID
	Index uint64
	Sum   [sha256.Size]byte
	// Err says why the member gave no hash.
	Err error
}

// Checksums has every member hash its state at one and the same index. Replicas
// whose hashes differ have diverged.
func (s Shard) Checksums(ctx context.Context) ([]Checksum, error) {
	p, err := s.do(ctx, codec.OpChecksum, nil, nil)
	if err != nil {
		return nil, err
	}
	status, err := s.Status(ctx)
	if err != nil {
		return nil, err
	}
	sums := make([]Checksum, len(status.Members))
	var wg sync.WaitGroup
	for i, m := range status.Members {
		c := &sums[i]
		c.Host, c.Index = m.Host, p.Index()
		if !m.Reachable {
			c.Err = errors.New("the replica is unreachable")
			continue
		}
		wg.Go(func() {
			var sum []byte
			sum, c.Err = s.result(ctx, codec.OpChecksumAt, nil, &engine.Detail{Index: c.Index, At: c.Host})
			copy(c.Sum[:], sum)
		})
	}
	wg.Wait()
	return sums, nil
}
