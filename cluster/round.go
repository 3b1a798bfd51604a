package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rafthost/raft-host/cluster/internal/directorypb"
	"github.com/rafthost/raft-host/cluster/internal/placement"
	"github.com/rafthost/raft-host/shard"
)

// A move is marked in the directory, then begun in its shard, which carries it out
// alone, and then unmarked. The mark is how a later controller, or an operator's
// own move, tells it from one that an operator began.

const (
	// roundTicks is how long a round goes on before the cluster is looked at again.
	roundTicks = 20
	// handOvers is how many leaderships are in transfer at once.
	handOvers = 16
	// maxHandOverLag is the most entries that a leader's successor may lack, since
	// writes wait while it draws level.
	maxHandOverLag = 256
)

var (
	errUnfinished = errors.New("there is more to do")
	errOutdated   = errors.New("the hosts or the policy have changed")
)

// A round acts on one look at the cluster.
type round struct {
	*Cluster
	*layout
	premises premises
	end      time.Time

	strayed, straying strays // in the last round, and in this one

	queue   []move                    // not yet begun, the most urgent first
	flying  []*group                  // in a change, and counted against the limit
	records []*directorypb.Assignment // not yet written to the directory

	mu       sync.Mutex
	obstacle error // the last reason for another round
}

type move struct {
	*group
	to     []shard.HostID
	reason string
}

func newRound(c *Cluster, p premises, l *layout, strayed strays) *round {
	return &round{Cluster: c, layout: l, premises: p, end: time.Now().Add(roundTicks * c.tick), strayed: strayed, straying: strays{}}
}

// run returns nil if it left nothing to do.
func (r *round) run(ctx context.Context) error {
	for _, g := range r.groups {
		r.tend(g)
	}
	r.input.ShedOnly = r.policy().GetManual()
	var leaders []placement.Step
	for _, step := range placement.Plan(r.input) {
		if step.Reason == placement.Leaders {
			leaders = append(leaders, step)
		} else {
			r.queue = append(r.queue, move{r.groups[step.Shard], step.Voters, step.Reason.String()})
		}
	}
	if slices.ContainsFunc(r.groups, (*group).electing) {
		// The count of leaders is about to change.
		r.postpone(shard.ErrNoLeader)
	} else if err := r.handOver(ctx, leaders); err != nil {
		return err
	}
	if err := r.moveAll(ctx); err != nil {
		return err
	}
	return r.obstacle
}

func (r *round) postpone(err error) {
	if err != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.obstacle = err
	}
}

func (r *round) checkPremises(ctx context.Context) error {
	now, err := r.Cluster.premises(ctx)
	if err == nil && !now.equal(r.premises) {
		return errOutdated
	}
	return err
}

// tend finds what a group needs that is no matter for the planner.
func (r *round) tend(g *group) {
	m, rebuild := g.Status.Membership, shard.HostID(g.wanted.GetRebuild())
	switch {
	case g.underWay() && g.HasQuorum():
		r.flying = append(r.flying, g)
	case !g.resting():
		if g.wanted.GetMoving() {
			r.postpone(errUnfinished)
		}
	case g.splitting: // its end changes the directory, which brings another round
	case g.wanted.GetMoving(), rebuild != 0 && r.hosts[rebuild].Duty >= placement.Shed:
		r.settle(g)
	case rebuild != 0 && slices.Contains(m.Voters, rebuild):
		r.queue = append(r.queue, move{g, without(m.Voters, rebuild), "repair"})
	case rebuild != 0:
		if r.hosts[rebuild].Live {
			r.queue = append(r.queue, move{g, append(slices.Clone(m.Voters), rebuild), "repair"})
		}
	case slices.ContainsFunc(m.Learners, r.sheds):
		r.input.Shards[slices.Index(r.groups, g)].Frozen = true
		r.queue = append(r.queue, move{g, m.Voters, placement.Replace.String()})
	case !sameHosts(m.Voters, g.Range.Hosts):
		r.tendStray(g)
	}
}

// strays holds the placement's version for each pinned shard that rests elsewhere.
type strays map[shard.ID]uint64

// tendStray records where a shard really is: its members were changed past the
// directory, or it was split off during its parent's move, or the host that pinned
// it died. An operator's move may just be about to begin, so a pin gets a second look.
func (r *round) tendStray(g *group) {
	if version := g.wanted.GetVersion(); g.Pinned && r.strayed[g.id()] != version {
		r.straying[g.id()] = version
		r.postpone(errUnfinished)
		return
	}
	r.settle(g)
}

func (r *round) sheds(id shard.HostID) bool { return r.hosts[id].Duty >= placement.Shed }

// settle records where a resting group is. A repair is two moves, and is over once
// the second has brought the replica back, or its host is going.
func (r *round) settle(g *group) {
	voters, rebuild := g.Status.Membership.Voters, shard.HostID(g.wanted.GetRebuild())
	r.records = append(r.records, amended(g.id(), g.wanted, func(p *directorypb.Placement) {
		back := slices.Contains(g.wanted.GetVoters(), uint64(rebuild)) && slices.Contains(voters, rebuild)
		p.Voters, p.Learners, p.Moving = hostNumbers(voters), hostNumbers(g.Status.Membership.Learners), false
		if back || r.sheds(rebuild) {
			p.Rebuild = 0
		}
		if !slices.Contains(p.Voters, p.Leader) {
			p.Leader = 0
		}
	}))
}

// handOver moves leaders, for at most half of the round.
func (r *round) handOver(ctx context.Context, steps []placement.Step) error {
	for batch := range slices.Chunk(steps, handOvers) {
		if time.Until(r.end) < roundTicks*r.tick/2 {
			r.postpone(errUnfinished)
			break
		}
		if err := r.checkPremises(ctx); err != nil {
			return err
		}
		v := r.view.Load()
		each(ctx, batch, func(ctx context.Context, step placement.Step) {
			g := r.groups[step.Shard]
			if v.placement(g.id()).GetVersion() != g.wanted.GetVersion() || !g.fitToLead(step.Leader) {
				r.postpone(errUnfinished)
				return
			}
			r.postpone(r.host.Shard(g.id()).TransferLeadership(ctx, step.Leader))
		})
	}
	return nil
}

func (g *group) fitToLead(id shard.HostID) bool {
	return slices.ContainsFunc(g.Status.Members, func(p shard.Progress) bool {
		return p.Host == id && p.Reachable && !p.Copying && p.Lag <= maxHandOverLag
	})
}

// each does something brief for all the items at once.
func each[T any](ctx context.Context, items []T, do func(context.Context, T)) {
	var g errgroup.Group
	g.SetLimit(fanOut)
	for _, item := range items {
		g.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, callTimeout)
			defer cancel()
			do(ctx, item)
			return nil
		})
	}
	_ = g.Wait() // no part fails
}

// moveAll keeps as many moves under way as are allowed, until the round ends.
func (r *round) moveAll(ctx context.Context) error {
	for pause := r.tick / 32; len(r.queue)+len(r.flying)+len(r.records) > 0; pause = min(2*pause, r.tick) {
		if err := r.checkPremises(ctx); err != nil {
			return err
		}
		late := time.Now().After(r.end)
		n := min(len(r.queue), max(0, r.maxMoves-len(r.flying)))
		if late {
			n = 0
		} else if n > 0 {
			pause = r.tick / 32
		}
		if err := r.begin(ctx, r.queue[:n]); err != nil {
			return err
		}
		if r.queue = r.queue[n:]; late {
			return errUnfinished
		}
		if len(r.flying) > 0 && !r.sleep(ctx, pause) {
			return shard.ErrClosed
		}
		r.follow(ctx)
	}
	return nil
}

// begin marks moves in the directory, along with the records so far, and starts
// those whose placement no operator has changed meanwhile.
func (r *round) begin(ctx context.Context, moves []move) error {
	list := r.records
	for _, m := range moves {
		list = append(list, m.mark())
	}
	if r.records = nil; len(list) == 0 {
		return nil
	}
	writing, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	undo, err := r.assignIf(writing, &directorypb.Assignments{List: list, IfPolicy: &r.premises.policy})
	if err != nil {
		return err
	}
	var marked []move
	for _, m := range moves {
		if i := slices.IndexFunc(undo, func(a *directorypb.Assignment) bool { return a.Shard == uint64(m.id()) }); i >= 0 {
			m.wanted = m.mark().Placement
			m.wanted.Version = undo[i].IfVersion
			marked, r.flying = append(marked, m), append(r.flying, m.group)
		}
	}
	each(ctx, marked, func(ctx context.Context, m move) {
		r.log.Info("Moving a shard", "shard", m.id(), "reason", m.reason, "to", r.names(m.to))
		now := m.Status.Membership
		learners := slices.DeleteFunc(slices.Clone(now.Learners), func(h shard.HostID) bool { return r.sheds(h) || slices.Contains(m.to, h) })
		r.postpone(r.host.Shard(m.id()).StartChange(ctx, shard.Change{Voters: m.to, Learners: learners, IfIndex: now.Index}))
	})
	if len(marked) > 0 {
		r.yield(ctx, marked)
	}
	return nil
}

// yield takes back the moves of shards that an operator pinned in place between
// the mark and the start. Such a pin changes no members, so IfIndex cannot see it.
func (r *round) yield(ctx context.Context, begun []move) {
	r.postpone(r.fetch(ctx, r.host.Shard(DirectoryID).Read))
	v := r.view.Load()
	each(ctx, begun, func(ctx context.Context, m move) {
		before := m.Status.Membership
		if p := v.placement(m.id()); p.GetPinned() && !p.GetMoving() && sameHosts(hostIDs(p.GetVoters()), before.Voters) {
			s, back := r.host.Shard(m.id()), shard.Change{Voters: before.Voters, Learners: hostIDs(p.GetLearners())}
			r.postpone(errors.Join(r.preempt(ctx, s, m.wanted, back), s.StartChange(ctx, back)))
		}
	})
}

func (m move) mark() *directorypb.Assignment {
	return amended(m.id(), m.wanted, func(p *directorypb.Placement) { p.Voters, p.Moving = hostNumbers(m.to), true })
}

// follow settles the moves that have ended, and gives up those that cannot.
func (r *round) follow(ctx context.Context) {
	each(ctx, r.flying, func(ctx context.Context, g *group) {
		s := r.host.Shard(g.id())
		status, err := s.Status(ctx)
		if g.Status = status; err != nil {
			r.postpone(fmt.Errorf("shard %d: %w", g.id(), err))
		} else if r.hopeless(g) {
			r.log.Info("Giving up a move to a host that cannot take it", "shard", g.id())
			r.postpone(s.CancelChange(ctx))
		}
	})
	r.flying = slices.DeleteFunc(r.flying, func(g *group) bool {
		if g.resting() {
			r.settle(g)
			return true
		}
		committing := g.Status.Membership.Phase == shard.Stable
		return !g.HasQuorum() || !g.underWay() && !committing
	})
}

// hopeless reports a move that waits for a newcomer which should not be waited for.
func (r *round) hopeless(g *group) bool {
	m := g.Status.Membership
	return g.underWay() && m.Phase == shard.CatchUp && slices.ContainsFunc(m.Target.Voters, func(id shard.HostID) bool {
		h := r.hosts[id]
		returning := uint64(id) == g.wanted.GetRebuild() && h.Live && !r.sheds(id)
		return !slices.Contains(m.Voters, id) && !h.Takes() && !returning
	}) && r.view.Load().placement(g.id()).GetVersion() == g.wanted.GetVersion()
}

func (c *Cluster) names(ids []shard.HostID) []string {
	var names []string
	for _, m := range c.host.Members() {
		if slices.Contains(ids, m.ID) {
			names = append(names, m.Name)
		}
	}
	return names
}
