package clustersim

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// A layout is what the replicas themselves have shown of the shards, against which the
// directory and the controller are checked while the faults go on.
type layout struct {
	mu sync.Mutex
	// starts has the first key of each shard that any replica has made.
	starts map[shard.ID]string
	// committed has the latest configuration of each shard that is known to be committed.
	committed map[shard.ID]shard.Membership
	// maps has the ranges in each version of the map that any host has held.
	maps       map[uint64][]router.Range
	controller shard.HostID
}

func newLayout() *layout {
	return &layout{starts: map[shard.ID]string{}, committed: map[shard.ID]shard.Membership{}, maps: map[uint64][]router.Range{}}
}

// directory returns the last known leader and voters of the directory.
func (l *layout) directory() (leader shard.HostID, voters []shard.HostID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.controller, l.committed[cluster.DirectoryID].Voters
}

// voters returns the last known voters of a shard.
func (l *layout) voters(id shard.ID) []shard.HostID {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.committed[id].Voters
}

func (l *layout) lastMade() (last shard.ID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for id := range l.starts {
		last = max(last, id)
	}
	return last
}

func (l *layout) noteController(leader shard.HostID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.controller = cmp.Or(leader, l.controller)
}

func (l *layout) noteConfiguration(id shard.ID, m shard.Membership) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if m.Committed && len(m.Voters) > 0 && m.Index >= l.committed[id].Index {
		l.committed[id] = m
	}
}

// noteShard checks that no ID is given to two shards.
func (w *world) noteShard(info shard.Info) {
	r, err := cluster.RangeOf(info)
	if err != nil {
		return // a newcomer's replica, before its first snapshot
	}
	w.layout.mu.Lock()
	defer w.layout.mu.Unlock()
	if start, known := w.layout.starts[info.ID]; known && start != r.Start {
		w.failf("ranges: shard %d starts at both %q and %q", info.ID, start, r.Start)
	}
	w.layout.starts[info.ID] = r.Start
}

// checkMaps checks that each host's map gives every key to one shard which exists, and
// that all hosts mean the same by a version.
func (w *world) checkMaps() {
	for _, p := range w.processes() {
		if m := p.cluster.Keys(kv.Kind).Map(); m != nil {
			if err := w.layout.checkMap(m); err != nil {
				w.failf("ranges: version %d of the map, on %s: %w", m.Version(), p.name, err)
			}
		}
	}
}

func (l *layout) checkMap(m *router.Map) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	ranges := m.Ranges("", "")
	if seen, ok := l.maps[m.Version()]; ok && !slices.EqualFunc(seen, ranges, sameRange) {
		return fmt.Errorf("it is %v, and was %v", ranges, seen)
	}
	l.maps[m.Version()] = ranges
	next := ""
	for i, r := range ranges {
		if start, made := l.starts[r.Shard]; !made || start != r.Start {
			return fmt.Errorf("no replica has made shard %d at %q", r.Shard, r.Start)
		}
		if r.Start != next || (r.End == "") != (i == len(ranges)-1) {
			return fmt.Errorf("the ranges have a gap or an overlap at shard %d", r.Shard)
		}
		next = r.End
	}
	return nil
}

func sameRange(a, b router.Range) bool {
	return a.Shard == b.Shard && a.Start == b.Start && a.Generation == b.Generation && slices.Equal(a.Hosts, b.Hosts)
}

// checkConfiguration checks that a move which the controller chose does not lower a
// shard's replicas or zones.
func (w *world) checkConfiguration(id shard.ID, m shard.Membership) {
	w.layout.noteConfiguration(id, m)
	if m.Phase != shard.Joint {
		return
	}
	from, to, leaving, joining := sidesOf(m)
	fewerZones := w.countZones(to) < w.countZones(from)
	lost := slices.ContainsFunc(leaving, func(id shard.HostID) bool { return !slices.Contains(w.members(), w.node(id)) })
	o := w.orders
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case slices.ContainsFunc(o.targets, func(asked []shard.HostID) bool { return sameHosts(asked, to) }):
	case len(leaving) == 1 && len(joining) == 0 && o.repaired[leaving[0]]:
	case len(to) < min(len(from), o.fewestReplicas) && !lost:
		w.failf("moves: shard %d goes from %v to fewer replicas, %v", id, w.names(from), w.names(to))
	// To leave a host that drains or stays down comes before zones.
	case fewerZones && len(to) >= len(from) && w.replaced < 0 && !anyIn(leaving, o.vacated):
		w.failf("moves: shard %d goes from %v to fewer zones, %v", id, w.names(from), w.names(to))
	}
}

func (w *world) countZones(hosts []shard.HostID) int {
	zones := map[string]bool{}
	for _, id := range hosts {
		if n := w.node(id); n != nil {
			zones[cmp.Or(n.zone, n.dir)] = true
		}
	}
	return len(zones)
}

// replicas returns the host's replicas, and takes note of their configurations.
func (p *process) replicas() ([]shard.Status, error) {
	ctx, cancel := p.within(p.w.running, time.Second)
	defer cancel()
	all, err := p.host.Replicas(ctx)
	for _, s := range all {
		p.w.layout.noteConfiguration(s.ID, s.Membership)
	}
	return all, err
}

// checkDrained checks that no shard, listed in the directory or not, counts on a host.
func (w *world) checkDrained(id shard.HostID, began time.Time) {
	for _, p := range w.processes() {
		_, _ = p.replicas() // of a host that has just stopped, the events have told
	}
	time.Sleep(time.Nanosecond) // the watchers of events catch up
	w.layout.mu.Lock()
	committed := maps.Clone(w.layout.committed)
	w.layout.mu.Unlock()
	for s, m := range committed {
		if slices.Contains(membersOf(m), id) && !w.orders.invitedSince(id, began) && !w.named.mayBeGone(s) {
			w.describeReplicas()
			w.failf("drain: it returned while %s is a member of shard %d", w.name(id), s)
		}
	}
}

// describeReplicas puts every host's view in the story.
func (w *world) describeReplicas() {
	for _, p := range w.processes() {
		all, err := p.replicas()
		w.logf("%s: has the map %v (%v)", p.name, p.ranges(), err)
		for _, s := range all {
			m := s.Membership
			w.logf("%s: shard %d: leader %s, term %d, last %d, commit %d, applied %d; %v at %d, voters %v, outgoing %v, learners %v, target %v %s",
				p.name, s.ID, w.name(s.Leader), s.Term, s.Last, s.Commit, s.Applied, m.Phase, m.Index,
				w.names(m.Voters), w.names(m.Outgoing), w.names(m.Learners), w.names(m.Target.Voters), s.Failure)
		}
	}
}
