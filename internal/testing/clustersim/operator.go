package clustersim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/testing/swarm"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// commands are what operators do, without regard to each other or to the faults.
func (s *settings) commands() []choice {
	all := []choice{
		{Name: "split", Weight: 4, Do: actor.split},
		{Name: "move", Weight: 4, Do: actor.move},
		{Name: "cancel a move", Weight: 1, Do: actor.cancelMove},
		{Name: "lead", Weight: 1, Do: actor.lead},
		{Name: "unpin", Weight: 1, Do: actor.unpin},
		{Name: "repair", Weight: 2, Do: actor.repair},
		{Name: "drain", Weight: 2, Do: actor.drain},
		{Name: "cancel a drain", Weight: 1, Do: actor.cancelDrain},
		{Name: "add a host", Weight: 1, Do: actor.addHost},
		{Name: "set the replicas", Weight: 1, Do: actor.setReplicas},
		{Name: "switch balancing", Weight: 1, Do: actor.switchBalancing},
	}
	if s.rooms {
		all = append(all, []choice{
			{Name: "race to create", Weight: 3, Do: actor.raceToCreate},
			{Name: "delete a room", Weight: 4, Do: actor.deleteRoom},
			{Name: "adopt", Weight: 2, Do: actor.adopt},
		}...)
	}
	if s.level == 1 {
		all = append(all, choice{Name: "upgrade", Weight: 4, Do: actor.upgrade})
	}
	return all
}

// command runs a command in the background. One operator in three gives up within a
// few messages' time, which leaves the command at any of its steps.
func (a actor) command(what string, run func(context.Context) error) {
	timeout := swarm.Pick(a.r, upTo(a.r, 40*a.latency), 3*time.Second, stormTime)
	a.spawn(func() {
		ctx, cancel := a.p.within(a.storm, timeout)
		defer cancel()
		a.logf("%s: %s", a.p.name, what)
		a.logf("%s: %s: %v", a.p.name, what, run(ctx))
	})
}

// within returns a context that also ends with the process.
func (p *process) within(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	stop := context.AfterFunc(p.ctx, cancel)
	return ctx, func() { stop(); cancel() }
}

func (p *process) ranges() []router.Range {
	if m := p.cluster.Keys(kv.Kind).Map(); m != nil {
		return m.Ranges("", "")
	}
	return nil
}

// anyShard returns a shard of the store, or now and then a named one or the directory.
func (a actor) anyShard() router.Range {
	if kept := a.named.keptIDs(); len(kept) > 0 && a.r.IntN(3) == 0 {
		id := swarm.Pick(a.r, kept...)
		return router.Range{Shard: id, Hosts: a.layout.voters(id)}
	}
	if ranges := a.p.ranges(); len(ranges) > 0 && a.r.IntN(6) > 0 {
		return swarm.Pick(a.r, ranges...)
	}
	_, voters := a.layout.directory()
	return router.Range{Shard: cluster.DirectoryID, Hosts: voters}
}

// someHosts returns up to n of the hosts that this one knows, but none that was expelled.
func (a actor) someHosts(n int) (ids []shard.HostID) {
	hosts := a.p.cluster.Hosts()
	for _, i := range a.r.Perm(len(hosts)) {
		if len(ids) < n && !a.orders.isExpelled(hosts[i].ID) {
			ids = append(ids, hosts[i].ID)
		}
	}
	return ids
}

// fewestVoters is the least that an operator gives a shard.
func (a actor) fewestVoters() int {
	if a.mortal {
		return 3
	}
	return swarm.Pick(a.r, 1, 2, 3, 3, 3)
}

const maxShards = 8

func (a actor) split() {
	ranges, slot := a.p.ranges(), 1+a.r.IntN(ops.Slots-1)
	if len(ranges) == 0 || len(ranges) >= maxShards {
		return
	}
	parent := a.p.cluster.Keys(kv.Kind).Map().Find(ops.SlotKey(slot))
	a.passSoon(splitAsked)
	a.command(fmt.Sprintf("split shard %d at %d", parent.Shard, slot), func(ctx context.Context) error {
		child, err := a.p.store.Split(ctx, slot)
		if err == nil {
			a.reach(splitDone)
			a.orders.expectShard(child, ops.SlotKey(slot))
		} else if strings.Contains(err.Error(), fmt.Sprintf("the split of shard %d is recorded", parent.Shard)) {
			a.reach(splitLeft)
			a.orders.expectSplit(parent)
		}
		return err
	})
}

func (a actor) move() {
	id, voters := a.anyShard().Shard, a.fewestVoters()+swarm.Pick(a.r, 0, 0, 0, 1)
	hosts := a.someHosts(voters + swarm.Pick(a.r, 0, 0, 0, 1))
	if len(hosts) < voters {
		return
	}
	to := shard.Change{Voters: hosts[:voters], Learners: hosts[voters:]}
	a.command(fmt.Sprintf("move shard %d to %v and %v", id, a.names(to.Voters), a.names(to.Learners)), func(ctx context.Context) error {
		ended := a.orders.beginMove(id, to)
		err := a.p.cluster.Move(ctx, to, id)
		if ended(err); err == nil {
			a.reach(moveDone)
		}
		return err
	})
}

func (a actor) cancelMove() {
	id := a.anyShard().Shard
	a.orders.unsettle(id)
	a.command(fmt.Sprint("cancel the move of shard ", id), func(ctx context.Context) error { return a.p.cluster.CancelMove(ctx, id) })
}

func (a actor) unpin() {
	id := a.anyShard().Shard
	a.orders.unsettle(id)
	a.command(fmt.Sprint("unpin shard ", id), func(ctx context.Context) error { return a.p.cluster.Unpin(ctx, id) })
}

func (a actor) lead() {
	if s := a.anyShard(); len(s.Hosts) > 0 {
		to := swarm.Pick(a.r, s.Hosts...)
		a.command(fmt.Sprintf("have %v lead shard %d", a.name(to), s.Shard), func(ctx context.Context) error { return a.p.cluster.Lead(ctx, s.Shard, to) })
	}
}

func (a actor) repair() {
	s := a.anyShard()
	if a.mortal || len(s.Hosts) == 0 {
		return
	}
	at := swarm.Pick(a.r, s.Hosts...)
	a.orders.noteRepair(at)
	a.passSoon(repairAsked)
	a.command(fmt.Sprintf("repair shard %d on %v", s.Shard, a.name(at)), func(ctx context.Context) error {
		err := a.p.cluster.Repair(ctx, s.Shard, at)
		if err == nil {
			a.reach(repairDone)
		}
		return err
	})
}

// drain does what `raft-host host drain` does, and perhaps `host remove` after it.
func (a actor) drain() {
	id, remove := a.someHosts(1), a.r.IntN(2) == 0
	if len(id) == 0 {
		return
	}
	a.orders.vacate(id[0])
	a.passSoon(drainAsked)
	a.command("drain "+a.name(id[0]), func(ctx context.Context) error {
		began := time.Now()
		if err := a.p.cluster.Drain(ctx, id[0]); err != nil {
			return err
		}
		if err := a.p.awaitDrain(ctx, id[0]); err != nil || a.orders.invitedSince(id[0], began) {
			return err
		}
		a.reach(drainReturned)
		if a.checkDrained(id[0], began); remove && id[0] != a.p.host.ID() {
			return a.remove(ctx, id[0], began)
		}
		return nil
	})
}

func (p *process) awaitDrain(ctx context.Context, id shard.HostID) error {
	for pause := 50 * time.Millisecond; sleep(ctx, pause); pause = min(2*pause, time.Second) {
		if left, err := p.cluster.LeftToDrain(ctx, id); err == nil && len(left) == 0 {
			return nil
		}
	}
	return ctx.Err()
}

// survey lists the shards, and last the directory.
func (p *process) survey(ctx context.Context) ([]cluster.ShardStatus, error) {
	shards, err := p.cluster.Shards(ctx)
	directory, err2 := p.cluster.Directory(ctx)
	return append(shards, directory), errors.Join(err, err2)
}

// remove expels a drained host. If that is refused, the host is shut down all the
// same, and expelled in the calm.
func (a actor) remove(ctx context.Context, id shard.HostID, drainBegan time.Time) error {
	if len(a.members()) <= 3 || !a.orders.expel(id, drainBegan) {
		return nil
	}
	n := a.node(id)
	a.locked(func() { n.gone = true })
	err := a.p.cluster.Expel(ctx, id)
	if err == nil {
		a.reach(hostRemoved)
	}
	a.undoLater(func() { n.current().stop(closed) })
	return err
}

func (a actor) cancelDrain() {
	for _, h := range a.p.cluster.Hosts() {
		if h.Draining && !a.orders.isExpelled(h.ID) {
			ended := a.orders.invite(h.ID)
			a.command("cancel the drain of "+h.Name, func(ctx context.Context) error {
				err := a.p.cluster.CancelDrain(ctx, h.ID)
				ended(err)
				return err
			})
			return
		}
	}
}

func (a actor) addHost() {
	if len(a.members()) < min(a.founders+2, maxHosts) {
		a.addNode(a.r, nil)
		a.reach(hostJoined)
	}
}

func (a actor) setReplicas() {
	n := a.fewestVoters() + swarm.Pick(a.r, 0, 1)
	a.orders.noteReplicas(n)
	a.command(fmt.Sprint("set the replicas to ", n), func(ctx context.Context) error { return a.p.cluster.SetReplicas(ctx, n) })
}

func (a actor) switchBalancing() {
	on := !a.p.cluster.Balancing()
	a.command(fmt.Sprint("set balancing to ", on), func(ctx context.Context) error { return a.p.cluster.SetBalance(ctx, on) })
}

// upgrade restarts one host after another with support for level 2, and raises the level.
func (a actor) upgrade() {
	a.orders.upgrading.Store(true)
	a.spawn(func() {
		for _, n := range a.members() {
			var old bool
			a.locked(func() { old, n.level = n.level == 1, 2 })
			if old {
				n.current().stop(closed)
				if !sleep(a.storm, upTo(a.r, 3*time.Second)) {
					return
				}
			}
		}
		for sleep(a.storm, 500*time.Millisecond) {
			if p := a.anyProcess(a.r); p != nil && p.host.Level() == 2 {
				return
			} else if p != nil && p.host.FinishUpgrade(a.storm) == nil && p.host.Level() == 2 {
				a.logf("%s: raised the level", p.name)
				a.reach(levelRaised)
			}
		}
	})
}

func (w *world) node(id shard.HostID) (found *node) {
	w.locked(func() {
		if i := slices.IndexFunc(w.nodes, func(n *node) bool { return n.id == id }); i >= 0 {
			found = w.nodes[i]
		}
	})
	return found
}

func (w *world) name(id shard.HostID) string {
	if n := w.node(id); n != nil {
		return n.name
	}
	return id.String()
}

func (w *world) names(ids []shard.HostID) (names []string) {
	for _, id := range ids {
		names = append(names, w.name(id))
	}
	return names
}
