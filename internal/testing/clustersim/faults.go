package clustersim

import (
	"slices"
	"time"

	"github.com/rafthost/raft-host/internal/testing/swarm"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// strikes are the faults that are aimed at steps.
func (s *settings) strikes() []choice {
	all := []choice{
		{Name: "cut the power", Weight: 4, Do: func(a actor) { a.p.stop(powerCut) }},
		{Name: "kill", Weight: 2, Do: func(a actor) { a.p.stop(killed) }},
		{Name: "cut the power within a few writes", Weight: 4, Do: func(a actor) { a.p.faults.cutAfter.Store(1 + a.r.Int64N(16)) }},
		{Name: "cut the power of all", Weight: 1, Do: actor.cutAllPower},
		{Name: "fail a sync", Weight: 1, Do: func(a actor) { a.p.faults.failAfter.Store(1 + a.r.Int64N(4)) }},
		{Name: "fill the disk", Weight: 1, Do: actor.fillDisk},
		{Name: "isolate", Weight: 3, Do: actor.isolate},
		{Name: "stall the state machines", Weight: 1, Do: actor.stallMachines},
		{Name: "cut the controller's power", Weight: 2, Do: actor.cutControllerPower},
		{Name: "cut the directory off from its quorum", Weight: 2, Do: actor.cutOffDirectory},
	}
	if s.mortal {
		all = append(all, choice{Name: "lose the disk", Weight: 3, Do: actor.loseDisk})
	}
	return all
}

// faults are those that come at random times.
func (s *settings) faults() []choice {
	return append(s.strikes(), []choice{
		{Name: "restart", Weight: 1, Do: func(a actor) { a.p.stop(closed) }},
		{Name: "partition", Weight: 3, Do: actor.partition},
		{Name: "cut one link one way", Weight: 2, Do: actor.cutOneWay},
		{Name: "reset connections", Weight: 2, Do: func(a actor) { a.p.endpoint.reset(a.r) }},
		{Name: "slow a lane", Weight: 2, Do: actor.slowLane},
		{Name: "run low on disk", Weight: 1, Do: actor.runLow},
		{Name: "change the address", Weight: 1, Do: actor.changeAddress},
	}...)
}

// undoLater ends a fault after a while, and at the latest when the calm begins.
func (a actor) undoLater(undo func()) {
	d, later := upTo(a.r, a.longest), false
	a.locked(func() {
		if later = a.aiming; later {
			a.actors.Go(func() {
				sleep(a.storm, d)
				undo()
			})
		}
	})
	if !later {
		undo()
	}
}

func (a actor) cutAllPower() {
	for _, p := range a.processes() {
		p.stop(powerCut)
	}
}

// cutControllerPower strikes the host that last led the directory.
func (a actor) cutControllerPower() {
	leader, _ := a.layout.directory()
	for _, p := range a.processes() {
		if p.host.ID() == leader {
			p.stop(powerCut)
		}
	}
}

// cutOffDirectory cuts the links among the directory's voters, but for those within a
// minority. Shards with voters elsewhere may go on.
func (a actor) cutOffDirectory() {
	_, voters := a.layout.directory()
	addrs := a.addresses(func(id shard.HostID) bool { return slices.Contains(voters, id) })
	a.r.Shuffle(len(addrs), func(i, j int) { addrs[i], addrs[j] = addrs[j], addrs[i] })
	var links [][2]string
	for i, from := range addrs {
		for _, to := range addrs[max(i+1, len(addrs)/2):] {
			links = append(links, [2]string{from, to}, [2]string{to, from})
		}
	}
	if a.cut(links); len(links) > 0 {
		a.reach(directoryCutOff)
	}
}

func (w *world) addresses(of func(shard.HostID) bool) (addrs []string) {
	w.locked(func() {
		for _, n := range w.nodes {
			if !n.gone && of(n.id) {
				addrs = append(addrs, n.addr)
			}
		}
	})
	return addrs
}

func (a actor) others() []string {
	return a.addresses(func(id shard.HostID) bool { return id != a.p.host.ID() })
}

// cut holds back what travels on some links. It arrives late, when they heal.
func (a actor) cut(links [][2]string) {
	for _, l := range links {
		a.network.Cut(l[0], l[1])
	}
	a.undoLater(func() {
		a.logf("healed: %v", links)
		for _, l := range links {
			a.network.Heal(l[0], l[1])
		}
	})
}

func (a actor) separate(side, rest []string) {
	var links [][2]string
	for _, from := range side {
		for _, to := range rest {
			links = append(links, [2]string{from, to}, [2]string{to, from})
		}
	}
	a.cut(links)
}

func (a actor) isolate() { a.separate([]string{a.p.endpoint.Addr()}, a.others()) }

// partition makes two sides, and may leave some hosts in touch with both.
func (a actor) partition() {
	sides := [3][]string{{a.p.endpoint.Addr()}}
	for _, addr := range a.others() {
		i := swarm.Pick(a.r, 0, 1, 1, 1, 2)
		sides[i] = append(sides[i], addr)
	}
	a.separate(sides[0], sides[1])
}

func (a actor) cutOneWay() {
	if others := a.others(); len(others) > 0 {
		a.cut([][2]string{{a.p.endpoint.Addr(), swarm.Pick(a.r, others...)}})
	}
}

func (a actor) slowLane() {
	l := link{a.p.endpoint.Addr(), swarm.Pick(a.r, transport.Control, transport.Log, transport.Bulk)}
	a.network.slowDown(l, 2*time.Second)
	a.undoLater(func() { a.network.slowDown(l, 0) })
}

func (a actor) stallMachines() {
	a.p.stalledUntil.Store(time.Now().Add(upTo(a.r, a.longest)).UnixNano())
}

func (a actor) runLow() {
	a.p.disk.low.Store(true)
	a.undoLater(func() { a.p.disk.low.Store(false) })
}

// fillDisk leaves little or no room, with no warning. When there is room again the
// host is restarted, since a full disk may have stopped single replicas.
func (a actor) fillDisk() {
	n := a.p.node
	if n.disk.full.Swap(true) {
		return
	}
	n.disk.SetCapacity(n.disk.Used() + swarm.Pick[int64](a.r, 0, 1<<10, 32<<10))
	a.undoLater(func() {
		n.disk.SetCapacity(0)
		p := n.current()
		p.faults.failed.Store(true)
		p.stop(closed)
		n.disk.full.Store(false)
	})
}

func (n *node) current() (p *process) {
	n.w.locked(func() { p = n.process })
	return p
}

// changeAddress happens once in a run. Hosts that all moved at once could not find each other.
func (a actor) changeAddress() {
	if a.p.wasReady() && !a.orders.readdressed.Swap(true) {
		a.locked(func() { a.p.addr += "2" })
		a.p.stop(swarm.Pick(a.r, closed, powerCut))
		a.reach(addressChanged)
	}
}

// loseDisk happens once in a run. The host comes back empty under its old name, or
// never, and is then expelled.
func (a actor) loseDisk() {
	if !a.p.wasReady() || a.orders.bereaved.Swap(true) {
		return
	}
	a.orders.vacate(a.p.host.ID())
	a.locked(func() { a.p.gone = true })
	a.p.stop(powerCut)
	a.p.current().stop(powerCut)
	wiped := a.r.IntN(2) == 0
	a.undoLater(func() {
		if wiped {
			a.addNode(a.r, a.p.node)
			a.reach(hostWiped)
			return
		}
		a.reach(hostLost)
		if via := a.anyProcess(a.r); via != nil {
			a.logf("%s: expel %s: %v", via.name, a.p.name, via.cluster.Expel(a.storm, a.p.host.ID()))
		}
	})
}
