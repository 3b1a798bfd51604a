package clustersim

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// orders are what the operators have asked for. They say what the cluster owes them,
// and which changes it cannot be blamed for. A command that failed may still take
// effect at any later time.
type orders struct {
	// Each is set once it has happened in the run.
	upgrading, readdressed, bereaved atomic.Bool

	mu             sync.Mutex
	fewestReplicas int
	// targets are the voters of every move that was asked for.
	targets [][]shard.HostID
	// vacated hosts were drained or lost, and repaired ones had a replica repaired.
	vacated, repaired, expelled map[shard.HostID]bool
	invitations                 map[shard.HostID]*invitations
	// pins has each shard's voters, if the last command on it was a move that succeeded,
	// and all before it had too. A shard is unsettled while or once that is not so.
	pins      map[shard.ID][]shard.HostID
	unsettled map[shard.ID]int
	// starts has the first key of each child that a split returned, and generations
	// the least generation of each shard whose split was recorded.
	starts      map[shard.ID]string
	generations map[shard.ID]uint64
}

// invitations are the commands that may give a draining host a replica.
type invitations struct {
	open      int
	lastEnded time.Time
}

func newOrders(s *schedule) *orders {
	return &orders{
		fewestReplicas: s.replicas, invitations: map[shard.HostID]*invitations{},
		vacated: map[shard.HostID]bool{}, repaired: map[shard.HostID]bool{}, expelled: map[shard.HostID]bool{},
		pins: map[shard.ID][]shard.HostID{}, unsettled: map[shard.ID]int{}, starts: map[shard.ID]string{}, generations: map[shard.ID]uint64{},
	}
}

func (o *orders) locked(do func()) {
	o.mu.Lock()
	defer o.mu.Unlock()
	do()
}

func (o *orders) vacate(id shard.HostID)     { o.locked(func() { o.vacated[id] = true }) }
func (o *orders) noteRepair(id shard.HostID) { o.locked(func() { o.repaired[id] = true }) }
func (o *orders) noteReplicas(n int) {
	o.locked(func() { o.fewestReplicas = min(o.fewestReplicas, n) })
}
func (o *orders) unsettle(id shard.ID) { o.locked(func() { o.unsettled[id]++ }) }

func (o *orders) expectShard(id shard.ID, start string) { o.locked(func() { o.starts[id] = start }) }

func (o *orders) expectSplit(parent router.Range) {
	o.locked(func() { o.generations[parent.Shard] = max(o.generations[parent.Shard], parent.Generation+1) })
}

// beginMove notes a move, and returns the function to call with its outcome.
func (o *orders) beginMove(id shard.ID, to shard.Change) (ended func(error)) {
	invitationEnded := o.invite(slices.Concat(to.Voters, to.Learners)...)
	o.mu.Lock()
	defer o.mu.Unlock()
	o.targets = append(o.targets, to.Voters)
	o.unsettled[id]++
	alone := o.unsettled[id] == 1
	return func(err error) {
		invitationEnded(err)
		o.locked(func() {
			if err == nil && alone && o.unsettled[id] == 1 {
				o.pins[id], o.unsettled[id] = to.Voters, 0
			}
		})
	}
}

// invite notes a command that may give the hosts replicas, and returns the function to
// call with its outcome.
func (o *orders) invite(hosts ...shard.HostID) (ended func(error)) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, id := range hosts {
		if o.invitations[id] == nil {
			o.invitations[id] = &invitations{}
		}
		o.invitations[id].open++
	}
	return func(err error) {
		o.mu.Lock()
		defer o.mu.Unlock()
		for _, id := range hosts {
			if i := o.invitations[id]; err == nil {
				i.open, i.lastEnded = i.open-1, time.Now()
			}
		}
	}
}

func (i *invitations) since(t time.Time) bool {
	return i != nil && (i.open > 0 || !i.lastEnded.Before(t))
}

func (o *orders) invitedSince(id shard.HostID, t time.Time) (invited bool) {
	o.locked(func() { invited = o.invitations[id].since(t) })
	return invited
}

// expel keeps further commands from naming a host, unless one has since its drain began.
func (o *orders) expel(id shard.HostID, drainBegan time.Time) (ok bool) {
	o.locked(func() {
		if ok = !o.expelled[id] && !o.invitations[id].since(drainBegan); ok {
			o.expelled[id] = true
		}
	})
	return ok
}

func (o *orders) isExpelled(id shard.HostID) (expelled bool) {
	o.locked(func() { expelled = o.expelled[id] })
	return expelled
}

// sidesOf returns the voters before and after the change under way, and those that leave and join.
func sidesOf(m shard.Membership) (from, to, leaving, joining []shard.HostID) {
	if from, to = m.Voters, m.Target.Voters; m.Phase == shard.Joint {
		from, to = m.Outgoing, m.Voters
	}
	return from, to, without(from, to), without(to, from)
}

// purposeOf guesses what a change under way is for.
func (o *orders) purposeOf(m shard.Membership) string {
	o.mu.Lock()
	defer o.mu.Unlock()
	switch _, _, leaving, joining := sidesOf(m); {
	case anyIn(leaving, o.vacated):
		return draining
	case len(joining) == 0 && anyIn(leaving, o.repaired):
		return dropping
	case len(leaving) == 0 && anyIn(joining, o.repaired):
		return returning
	}
	return moving
}

// checkKept returns the first acknowledged command that the shards do not show.
// Unless replacing is off, the controller may have moved any pin off a host that was down.
func (o *orders) checkKept(shards []cluster.ShardStatus, replacing bool) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	byID := map[shard.ID]cluster.ShardStatus{}
	for _, s := range shards {
		byID[s.Range.Shard] = s
	}
	for id, start := range o.starts {
		if s, listed := byID[id]; !listed || s.Range.Start != start {
			return fmt.Errorf("a split returned shard %d, which the map does not have at %q", id, start)
		}
	}
	for id, least := range o.generations {
		if byID[id].Range.Generation < least {
			return fmt.Errorf("the recorded split of shard %d is not finished", id)
		}
	}
	for id, voters := range o.pins {
		kept := byID[id].Pinned && sameHosts(byID[id].Status.Membership.Voters, voters)
		if !kept && !replacing && o.unsettled[id] == 0 && !anyIn(voters, o.vacated) {
			return fmt.Errorf("shard %d has left the hosts that it was pinned to, %v", id, voters)
		}
	}
	return nil
}

func anyIn(hosts []shard.HostID, set map[shard.HostID]bool) bool {
	return slices.ContainsFunc(hosts, func(id shard.HostID) bool { return set[id] })
}

func without(hosts, others []shard.HostID) []shard.HostID {
	return slices.DeleteFunc(slices.Clone(hosts), func(id shard.HostID) bool { return slices.Contains(others, id) })
}

func sameHosts(a, b []shard.HostID) bool { return len(a) == len(b) && len(without(a, b)) == 0 }

func membersOf(m shard.Membership) []shard.HostID {
	return slices.Concat(m.Voters, m.Outgoing, m.Learners)
}
