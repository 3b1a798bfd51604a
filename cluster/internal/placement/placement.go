// Package placement decides where replicas and leaders belong. [Plan] is a pure
// function: it has no clock and no I/O, and equal inputs give equal plans.
package placement

import (
	"cmp"
	"slices"

	"github.com/rafthost/raft-host/shard"
)

// ZoneLabel is the label that names a host's failure zone.
const ZoneLabel = "zone"

// A Mode is what a host should do with replicas.
type Mode uint8

// The modes.
const (
	// Accept means that it keeps its replicas, and takes more while it is live.
	Accept Mode = iota
	// Full means that it takes no more.
	Full
	// Evacuate means that it gives up each replica for which there is another place.
	Evacuate
	// Drop means that its replicas are dropped, whether or not they are replaced.
	Drop
)

// A Host is a place for replicas.
type Host struct {
	ID shard.HostID
	// Zone is its failure zone. A host with none is a zone of its own.
	Zone string
	Live bool
	Mode Mode
	// Removed reports that it will never be live again.
	Removed bool
}

// Accepts reports whether the host can be given a new replica.
func (h Host) Accepts() bool { return h.Live && h.Mode == Accept }

// A Shard is a Raft group as it is now.
type Shard struct {
	ID     shard.ID
	Voters []shard.HostID
	Leader shard.HostID
	// Size is how many voters it should have, unless it is pinned.
	Size int
	// Pinned voters change only to leave a host that is evacuated.
	Pinned bool
	// PinnedLeader, unless zero, keeps its replica and leads while it can.
	PinnedLeader shard.HostID
	// Frozen shards count towards their hosts' loads, and get no step.
	Frozen bool
	// Directory marks the directory's group. It is placed after the others, on the
	// hosts that they leave lightest, so that the hosts are even both with it and
	// without. Its leader is left alone.
	Directory bool
}

// Input is all that a plan depends on. A voter that is not among the hosts
// counts as down.
type Input struct {
	Hosts  []Host
	Shards []Shard
	// Replicas is the replication factor, below which evacuation takes no shard.
	Replicas int
	// EvacuateOnly plans nothing but leaving the hosts that are Evacuate or Drop.
	EvacuateOnly bool
}

// A Reason is the most urgent cause of a step.
type Reason uint8

// The reasons, most urgent first.
const (
	Replace Reason = iota
	Resize
	Zones
	Replicas
	Leaders
)

func (r Reason) String() string {
	return [...]string{"replace", "resize", "zones", "replicas", "leaders"}[r]
}

// A Step is where one shard should end up. Unless its reason is Leaders, it is
// one joint change.
type Step struct {
	// Shard is an index into Input.Shards.
	Shard  int
	Reason Reason
	Voters []shard.HostID
	Leader shard.HostID
}

// noHost is the index of no host.
const noHost = -1

// A planner holds the layout as it is being improved. Hosts, zones and shards
// are indexes.
type planner struct {
	in     Input
	hosts  []Host
	index  map[shard.HostID]int
	zone   []int // of each host
	load   []int // replicas on each host
	groups []group
	turns  int
}

type group struct {
	*Shard
	voters       []int
	leader       int
	pinnedLeader int
	reason       Reason
	turn         int // orders the steps of one reason
}

// Plan returns the steps to the best layout, the most urgent first. Its aims, in
// order, are: no replica on a host that is evacuated, the right number of voters, as
// many zones as there can be in each shard, even replicas, and even leaders.
// Any of the steps is safe alone, the first few make progress, and a layout with
// all taken needs no more than a move of the directory's group.
func Plan(in Input) []Step {
	p := newPlanner(in)
	for i := range p.groups {
		if g := &p.groups[i]; !g.Directory {
			p.satisfyConstraints(g)
		}
	}
	if !in.EvacuateOnly {
		p.evenReplicas()
	}
	settled := !slices.ContainsFunc(p.groups, func(g group) bool { return p.moved(&g) })
	for i := range p.groups {
		if g := &p.groups[i]; g.Directory {
			p.addLoad(g)
			if p.satisfyConstraints(g); settled && !in.EvacuateOnly {
				p.lighten(g)
			}
		}
	}
	if !in.EvacuateOnly {
		p.evenLeaders()
	}
	return p.steps()
}

func newPlanner(in Input) *planner {
	p := &planner{in: in, index: map[shard.HostID]int{0: noHost}, groups: make([]group, len(in.Shards))}
	zones := map[string]int{}
	add := func(h Host) int {
		i, known := p.index[h.ID]
		if known {
			return i
		}
		i = len(p.hosts)
		if _, seen := zones[h.Zone]; !seen || h.Zone == "" {
			zones[h.Zone] = i
		}
		p.index[h.ID], p.hosts, p.zone, p.load = i, append(p.hosts, h), append(p.zone, zones[h.Zone]), append(p.load, 0)
		return i
	}
	for _, h := range in.Hosts {
		add(h)
	}
	for i := range in.Shards {
		s, g := &in.Shards[i], &p.groups[i]
		*g = group{s, make([]int, len(s.Voters)), add(Host{ID: s.Leader}), add(Host{ID: s.PinnedLeader}), Leaders, 0}
		for j, v := range s.Voters {
			g.voters[j] = add(Host{ID: v})
		}
		if !s.Directory {
			p.addLoad(g)
		}
	}
	return p
}

func (p *planner) addLoad(g *group) {
	for _, v := range g.voters {
		p.load[v]++
	}
}

func (p *planner) moved(g *group) bool {
	return len(g.voters) != len(g.Voters) ||
		slices.ContainsFunc(g.voters, func(v int) bool { return !slices.Contains(g.Voters, p.hosts[v].ID) })
}

func (p *planner) steps() []Step {
	var steps []Step
	for i := range p.groups {
		g := &p.groups[i]
		step := Step{Shard: i, Reason: g.reason}
		if slices.Contains(g.voters, g.leader) {
			step.Leader = p.hosts[g.leader].ID
		}
		if !p.moved(g) {
			if step.Reason = Leaders; step.Leader == g.Leader || step.Leader == 0 {
				continue
			}
		}
		for _, v := range g.voters {
			step.Voters = append(step.Voters, p.hosts[v].ID)
		}
		steps = append(steps, step)
	}
	slices.SortStableFunc(steps, func(a, b Step) int {
		return cmp.Or(cmp.Compare(a.Reason, b.Reason), p.groups[a.Shard].turn-p.groups[b.Shard].turn)
	})
	return steps
}
