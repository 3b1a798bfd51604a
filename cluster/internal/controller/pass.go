package controller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/cluster/internal/directory"
	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/peers"
	"github.com/rafthost/raft-host/cluster/internal/placement"
	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/sets"
	"github.com/rafthost/raft-host/shard"
)

// A move is marked in the directory, then begun in its shard, which carries it out
// alone, and then unmarked. The mark is how a later controller, or an operator's
// own move, tells it from one that an operator began.

const (
	// passTicks is how long a pass goes on before the cluster is looked at again.
	passTicks = 20
	// maxTransfers is how many leaderships are in transfer at once.
	maxTransfers = 16
	// maxTransferLag is the most entries that a leader's successor may lack, since
	// writes wait while it catches up.
	maxTransferLag = 256
)

var (
	errUnfinished = errors.New("there is more to do")
	errOutdated   = errors.New("the hosts or the policy have changed")
)

// A pass carries out the actions that one survey called for.
type pass struct {
	*Controller
	*actions
	conditions conditions
	end        time.Time
	mu         sync.Mutex // It guards retry.
}

// run returns nil if it left nothing to do.
func (r *pass) run(ctx context.Context) error {
	if err := r.transferLeaders(ctx); err != nil {
		return err
	}
	if err := r.moveAll(ctx); err != nil {
		return err
	}
	return r.retry
}

func (r *pass) retryLater(err error) {
	if err != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.retry = err
	}
}

func (r *pass) checkConditions(ctx context.Context) error {
	now, err := r.Controller.conditions(ctx)
	if err == nil && !now.equal(r.conditions) {
		return errOutdated
	}
	return err
}

// transferLeaders moves leaders, for at most half of the pass.
func (r *pass) transferLeaders(ctx context.Context) error {
	for batch := range slices.Chunk(r.transfers, maxTransfers) {
		if time.Until(r.end) < passTicks*r.Tick/2 {
			r.retryLater(errUnfinished)
			break
		}
		if err := r.checkConditions(ctx); err != nil {
			return err
		}
		peers.Each(ctx, batch, func(ctx context.Context, step placement.Step) {
			g := r.Groups[step.Shard]
			if r.Directory.Placement(g.ID).GetVersion() != g.Wanted.GetVersion() || !g.fitToLead(step.Leader) {
				r.retryLater(errUnfinished)
				return
			}
			r.retryLater(r.Host.Shard(g.ID).TransferLeadership(ctx, step.Leader))
		})
	}
	return nil
}

func (g *Group) fitToLead(id shard.HostID) bool {
	return slices.ContainsFunc(g.Status.Members, func(p shard.Progress) bool {
		return p.Host == id && p.Reachable && !p.Copying && p.Lag <= maxTransferLag
	})
}

// moveAll keeps as many moves under way as are allowed, until the pass ends.
func (r *pass) moveAll(ctx context.Context) error {
	for polls := 0; len(r.queue)+len(r.active)+len(r.records) > 0; polls++ {
		if err := r.checkConditions(ctx); err != nil {
			return err
		}
		late := time.Now().After(r.end)
		n := min(len(r.queue), max(0, r.MaxMoves-len(r.active)))
		if late {
			n = 0
		} else if n > 0 {
			polls = 0
		}
		if err := r.begin(ctx, r.queue[:n]); err != nil {
			return err
		}
		if r.queue = r.queue[n:]; late {
			return errUnfinished
		}
		if len(r.active) > 0 && !peers.Sleep(ctx, r.Host, backoff.Delay(polls, r.Tick/32, r.Tick)) {
			return shard.ErrClosed
		}
		r.pollMoves(ctx)
	}
	return nil
}

// begin marks moves in the directory, along with the records so far, and starts
// those whose placement no operator has changed meanwhile.
func (r *pass) begin(ctx context.Context, moves []move) error {
	n := min(len(r.records), directory.MaxBatch)
	list := slices.Clone(r.records[:n])
	for _, m := range moves {
		list = append(list, m.mark())
	}
	if r.records = r.records[n:]; len(list) == 0 {
		return nil
	}
	writing, cancel := context.WithTimeout(ctx, peers.CallTimeout)
	defer cancel()
	undo, err := r.Directory.AssignIf(writing, &directorypb.Assignments{List: list, IfPolicy: &r.conditions.policy})
	if err != nil {
		return err
	}
	var marked []move
	for _, m := range moves {
		if i := slices.IndexFunc(undo, func(a *directorypb.Assignment) bool { return a.Shard == uint64(m.ID) }); i >= 0 {
			m.Wanted = m.mark().Placement
			m.Wanted.Version = undo[i].IfVersion
			marked, r.active = append(marked, m), append(r.active, m.Group)
		}
	}
	peers.Each(ctx, marked, func(ctx context.Context, m move) {
		r.Log.Info("Moving a shard", "shard", m.ID, "reason", m.reason, "to", r.names(m.to))
		now := m.Status.Membership
		learners := slices.DeleteFunc(slices.Clone(now.Learners), func(h shard.HostID) bool { return r.evacuates(h) || slices.Contains(m.to, h) })
		r.retryLater(r.Host.Shard(m.ID).StartChange(ctx, shard.Change{Voters: m.to, Learners: learners, IfIndex: now.Index}))
	})
	if len(marked) > 0 {
		r.revertPinned(ctx, marked)
	}
	return nil
}

// revertPinned takes back the moves of shards that an operator pinned in place between
// the mark and the start. Such a pin changes no members, so IfIndex cannot see it.
func (r *pass) revertPinned(ctx context.Context, begun []move) {
	r.retryLater(r.Directory.FetchLatest(ctx))
	peers.Each(ctx, begun, func(ctx context.Context, m move) {
		before := m.Status.Membership
		if p := r.Directory.Placement(m.ID); p.GetPinned() && !p.GetMoving() && sets.Equal(directory.HostIDs(p.GetVoters()), before.Voters) {
			s, back := r.Host.Shard(m.ID), shard.Change{Voters: before.Voters, Learners: directory.HostIDs(p.GetLearners())}
			r.retryLater(errors.Join(r.Preempt(ctx, s, m.Wanted, back), s.StartChange(ctx, back)))
		}
	})
}

// pollMoves records the moves that have ended, and gives up those that cannot.
func (r *pass) pollMoves(ctx context.Context) {
	peers.Each(ctx, r.active, func(ctx context.Context, g *Group) {
		s := r.Host.Shard(g.ID)
		status, err := s.Status(ctx)
		if g.Status = status; err != nil {
			r.retryLater(fmt.Errorf("shard %d: %w", g.ID, err))
		} else if r.shouldCancel(g) || r.awaitsRemovedHost(g) {
			r.Log.Info("Giving up a move to a host that cannot take it", "shard", g.ID)
			r.retryLater(s.CancelChange(ctx))
		}
	})
	r.active = slices.DeleteFunc(r.active, func(g *Group) bool {
		if g.Stable() {
			r.recordMembers(g)
			return true
		}
		committing := g.Status.Membership.Phase == shard.Stable
		return !HasQuorum(g.Status) || !g.underWay() && !committing
	})
}

// shouldCancel reports a move that waits for a newcomer which should not be waited for.
func (r *pass) shouldCancel(g *Group) bool {
	m := g.Status.Membership
	return g.underWay() && m.Phase == shard.CatchUp && slices.ContainsFunc(m.Target.Voters, func(id shard.HostID) bool {
		h := r.hosts[id]
		returning := uint64(id) == g.Wanted.GetRebuild() && h.Live && !r.evacuates(id)
		return !slices.Contains(m.Voters, id) && !h.Accepts() && !returning
	}) && r.Directory.Placement(g.ID).GetVersion() == g.Wanted.GetVersion()
}

func (c *Controller) names(ids []shard.HostID) []string {
	var names []string
	for _, m := range c.Host.Members() {
		if slices.Contains(ids, m.ID) {
			names = append(names, m.Name)
		}
	}
	return names
}
