package clustersim

import (
	"bufio"
	"bytes"
	"io"
	"iter"
	"slices"
	"time"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// A step is a point in a split, a restore, a repair, a drain, a move, a transaction or a name's life, at which a
// fault can be aimed. The steps are seen from outside: in the calls of the store's
// state machine, in a host's events, and in what it writes to its disk.
type step string

const (
	splitAsked    step = "split: asked for"
	splitReached  step = "split: entry about to be applied"
	splitStaged   step = "split: hand-over about to be stored"
	splitStored   step = "split: hand-over stored"
	childStarting step = "split: child about to start"
	mapStoring    step = "map of shards about to be stored"

	snapshotTaken step = "restore: snapshot taken"
	restoreBegun  step = "restore: begun"
	restoreRead   step = "restore: read, and not committed"
	restoreDone   step = "restore: committed"
	partSent      step = "restore: part of a backup sent"
	destroyBegun  step = "replica about to be destroyed"
	destroyDone   step = "replica destroyed"

	repairAsked step = "repair: asked for"
	drainAsked  step = "drain: asked for"

	createAsked  step = "name: creation asked for"
	roomOpening  step = "name: first replica about to start"
	deleteAsked  step = "name: deletion asked for"
	namesStoring step = "names about to be stored"

	transactionBegun step = "transaction: begun"
	voteReached      step = "transaction: vote about to be applied"
	commitReached    step = "transaction: commit about to be applied"
	inquiryReached   step = "transaction: inquiry about to be applied"
)

// The purposes of a change of members, which has a step for each of its phases.
const (
	dropping  = "repair: drop"
	returning = "repair: return"
	draining  = "drain: move"
	moving    = "other move"
)

func phaseStep(purpose string, phase shard.Phase) step { return step(purpose + ", " + phase.String()) }

func phaseSteps(purpose string) []step {
	return []step{phaseStep(purpose, shard.CatchUp), phaseStep(purpose, shard.Joint), phaseStep(purpose, shard.Stable)}
}

var (
	splitSteps   = []step{splitAsked, splitReached, splitStaged, splitStored, childStarting, mapStoring}
	restoreSteps = []step{snapshotTaken, restoreBegun, restoreRead, restoreDone, partSent, destroyBegun, destroyDone}
	repairSteps  = slices.Concat([]step{repairAsked}, phaseSteps(dropping), phaseSteps(returning))
	drainSteps   = slices.Concat([]step{drainAsked}, phaseSteps(draining))
	nameSteps    = []step{createAsked, roomOpening, deleteAsked, namesStoring}
	commitSteps  = []step{transactionBegun, voteReached, commitReached, inquiryReached}
	steps        = slices.Concat(splitSteps, restoreSteps, repairSteps, drainSteps, nameSteps, phaseSteps(moving), commitSteps)
)

func (s step) struck() State { return State("fault at " + s) }

// pass carries out the fault that the schedule aims at this passage of a step, if any.
func (p *process) pass(s step) {
	w := p.w
	var e event
	w.locked(func() {
		if w.aiming && p.open && p.ctx.Err() == nil {
			e = w.aimed[passage{s, w.passed[s]}]
			w.passed[s]++
		}
	})
	if e.Do != nil {
		w.logf("%s: at %q", p.name, s)
		w.reach(s.struck())
		w.perform(e, p)
	}
}

// passSoon passes a step within a few messages' time, so that over many runs a fault
// falls between any two of the messages that a command sends.
func (a actor) passSoon(s step) {
	delay := upTo(a.r, 30*a.latency)
	a.spawn(func() {
		if sleep(a.storm, delay) {
			a.p.pass(s)
		}
	})
}

// watch checks each configuration that takes effect on the host, and passes its step.
func (p *process) watch(events iter.Seq[host.Event]) {
	purposes := map[shard.ID]string{}
	for e := range events {
		if e.Kind == host.LeaderChanged && e.Shard == cluster.DirectoryID {
			p.w.layout.noteController(e.Leader)
		}
		if e.Kind != host.MembershipChanged || p.dead.Load() {
			continue
		}
		m := e.Membership
		p.w.checkConfiguration(e.Shard, m)
		if m.Phase != shard.Stable {
			purposes[e.Shard] = p.w.orders.purposeOf(m)
		}
		if purpose, changing := purposes[e.Shard]; changing {
			p.pass(phaseStep(purpose, m.Phase))
		}
		if m.Phase == shard.Stable {
			delete(purposes, e.Shard)
		}
	}
}

// storeMachine is all that the store's state machine offers a host.
type storeMachine interface {
	shard.Durable
	shard.Splitter
	shard.Reserver
	shard.Emitter
	io.Closer
	Staged() int
}

// An observedMachine is the store's, and passes steps as it is called.
type observedMachine struct {
	storeMachine
	p *process
	// splitting and restoring are set until the next commit.
	splitting, restoring, hasSplit bool
}

func (p *process) observed(open shard.Factory) shard.Factory {
	return func(info shard.Info) (shard.StateMachine, error) {
		m, err := open(info)
		if err != nil {
			return nil, err
		}
		p.w.noteShard(info)
		return &observedMachine{storeMachine: m.(storeMachine), p: p}, nil
	}
}

func (m *observedMachine) Apply(commands []shard.Command) error {
	if d := time.Until(time.Unix(0, m.p.stalledUntil.Load())); d > 0 {
		sleep(m.p.ctx, d)
	}
	for i := range commands {
		m.p.passTransactions(commands[i].Data)
	}
	return m.storeMachine.Apply(commands)
}

func (m *observedMachine) Split(child shard.Info) (shard.Snapshot, error) {
	m.p.pass(splitReached)
	first, err := m.storeMachine.Split(child)
	if first != nil {
		m.splitting, m.hasSplit = true, true
		m.p.w.noteShard(child)
	}
	return first, err
}

func (m *observedMachine) Commit(mark shard.Mark) error {
	if m.splitting {
		m.p.pass(splitStaged)
		defer m.p.pass(splitStored)
	} else if m.restoring {
		defer m.p.pass(restoreDone)
	}
	m.splitting, m.restoring = false, false
	return m.storeMachine.Commit(mark)
}

func (m *observedMachine) Snapshot() (shard.Snapshot, error) {
	defer m.p.pass(snapshotTaken)
	return m.storeMachine.Snapshot()
}

func (m *observedMachine) Restore(r io.Reader) error {
	buffered := bufio.NewReader(r)
	// docs/store.md gives the format of a child's first snapshot.
	if head, _ := buffered.Peek(5); bytes.HasSuffix(head, []byte("RHKS")) {
		m.p.pass(childStarting)
		return m.storeMachine.Restore(buffered)
	}
	m.p.pass(restoreBegun)
	defer m.p.pass(restoreRead)
	before := m.Claim()
	err := m.storeMachine.Restore(buffered)
	if m.restoring = true; !bytes.Equal(before, m.Claim()) {
		m.p.w.reach(splitMissed)
	}
	return err
}

func (m *observedMachine) Reserve(claim []byte) bool {
	reserved := m.storeMachine.Reserve(claim)
	if !reserved {
		m.p.w.reach(reservationDenied)
	}
	return reserved
}

func (m *observedMachine) Destroy() error {
	if m.hasSplit {
		m.p.w.reach(parentDestroyed)
	}
	m.p.pass(destroyBegun)
	defer m.p.pass(destroyDone)
	return m.storeMachine.Destroy()
}
