package replica

import (
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// A Replica is the half of a replica that its worker owns. It drives the Raft node,
// feeds the machine, and leaves each other concern to one of its parts.
type Replica struct {
	id     shard.ID
	shared *Shared
	worker Worker
	self   raft.ReplicaID
	node   raft.Node

	// spec and machine are unset while the replica has no log.
	spec    codec.ShardSpec
	machine *Machine
	// queued is the last entry that was queued for the machine.
	queued uint64
	// leadTerm is the term in which the waiting requests were admitted, or zero.
	leadTerm uint64

	writes writes
	reads  reads
	checkpoints
	retention
	health
	optional *optional

	// opening is nil unless the state machine is being reopened in the background.
	opening *opening

	seen              seen
	stopped, unloaded bool
	failure           error
}

// seen is what was last reported in events.
type seen struct {
	leader    shard.HostID
	term      uint64
	config    *raft.Config
	committed bool
}

// optional holds the parts that most replicas never need, so that an idle one is small.
type optional struct {
	admin     admin
	sender    snapshotSender
	checksums checksums
	splits    splits
	applied   appliedWaits
	// imageTrace is that of the snapshot which waits to be restored.
	imageTrace *codec.Trace
	// reserving is set while a snapshot waits for its keys.
	reserving bool
}

// New returns a replica with no log, which Bootstrap or a leader's snapshot starts off.
func New(shared *Shared, w Worker, id shard.ID, self raft.ReplicaID) *Replica {
	r := &Replica{id: id, shared: shared, worker: w}
	r.init(raft.NewEmptyNode(nodeEnv{w, r}, raft.Addr{Replica: self, Host: shared.Host}, uint64(id)))
	return r
}

// init gives a replica its node, and its parts their replica.
func (r *Replica) init(n *raft.Node) {
	r.node, r.self = *n, n.Status().Self.Replica
	r.writes.r, r.reads.r, r.checkpoints.r, r.retention.r, r.health.r = r, r, r, r, r
	r.seen.config, r.seen.committed = n.Log().Config(), n.Log().Config().Index <= n.Log().Commit()
}

// Bootstrap makes a replica that has no log one of its shard's first members.
func (r *Replica) Bootstrap(spec codec.ShardSpec, first *raft.Config) {
	start := raft.SnapshotMeta{Position: raft.Origin, Config: first}
	r.node.Bootstrap(start)
	r.createMachine(spec)
	r.queued, r.checkpoints.index = raft.Origin.Index, raft.Origin.Index
	m := r.machine
	m.enqueueFunc(func() {
		m.guard(func() error { return m.begin(start) })
	})
}

func (r *Replica) createMachine(spec codec.ShardSpec) {
	if r.machine == nil {
		r.spec = spec
		r.machine = newMachine(r.shared, r.worker, r.id, r.Self(), spec)
		r.machine.onFailure = r.fail
	}
}

// Raft returns where the replica stands in the protocol.
func (r *Replica) Raft() raft.Status { return r.node.Status() }

// Log returns the replica's log, to read.
func (r *Replica) Log() *raft.Log { return r.node.Log() }

// Spec returns what the shard was created with. Its Kind is empty while the
// replica has no log.
func (r *Replica) Spec() codec.ShardSpec { return r.spec }

// Running reports whether the replica has neither failed nor been stopped.
func (r *Replica) Running() bool { return !r.stopped }

// Serving reports whether the state machine can answer a query without a long wait.
func (r *Replica) Serving() bool {
	return !r.stopped && r.queued != 0 && r.queued >= r.Log().Evicted() && !r.checkpoints.restoring && !r.Blocked()
}

func (r *Replica) ensureOptional() *optional {
	if r.optional == nil {
		r.optional = &optional{
			admin: admin{r: r}, sender: snapshotSender{r: r}, checksums: checksums{r: r}, splits: splits{r: r}, applied: appliedWaits{r: r},
		}
	}
	return r.optional
}

// Step handles a protocol message.
func (r *Replica) Step(m *codec.Message) {
	switch {
	case r.opening != nil:
		r.opening.hold(r, m)
	case m.Health != codec.Healthy:
		r.health.note(m)
	case m.Kind == raft.MsgTimeoutNow && r.health.hang != nil:
		// The leader has not heard that this replica is stuck, and will give the transfer up.
	case r.ignoresForLowDisk(m):
	case m.Kind == raft.MsgSnapshot:
		r.checkpoints.offer(m)
	case len(m.Entries) == 0 || r.canTake(m.Entries):
		r.node.Step(&m.Message)
	}
}

// canTake reports whether a follower has room for entries. If not they are lost,
// and the leader offers them again. Only what drains without the leader's help
// is counted, so that full hosts cannot wait for one another.
func (r *Replica) canTake(entries []raft.Entry) bool {
	// What a stuck replica takes may never drain, so it stops well short of the bound.
	if b := &r.shared.Unapplied; r.Blocked() && b.Used() >= b.Limit/2 {
		return false
	}
	// During a replay new entries wait in the log, where the budget below does not see them.
	if r.Replaying() && r.Log().BytesAfter(0) >= r.shared.Retained.Share() {
		return false
	}
	size := entries[0].Size()
	return r.shared.Unsynced.Admits(0, size) && r.shared.Unapplied.Admits(r.unapplied(), size)
}

func (r *Replica) unapplied() int64 {
	if r.machine == nil {
		return 0
	}
	return r.machine.backlog.Load()
}

// Tick advances the replica's timers, and reports whether it needs a Flush. A
// follower that keeps its leader does not.
func (r *Replica) Tick() bool {
	r.node.Tick()
	if r.optional != nil {
		r.optional.sender.tick()
	}
	return r.Leading() || r.Leader() == 0
}

// Flush carries out whatever the turn has made due. The order is that of a
// write's way: gather, send, store, and apply what has committed.
func (r *Replica) Flush() {
	if r.stopped || r.opening != nil {
		return
	}
	if err := r.node.Fault(); err != nil {
		r.fail(err)
		return
	}
	r.answerCommitted()
	r.noteLeadership()
	r.writes.propose()
	r.node.Flush()
	r.checkpoints.store()
	r.feedMachine()
	r.reads.release()
	if r.optional != nil {
		r.optional.applied.ask()
	}
	r.retention.trim()
	r.report()
}

func (r *Replica) answerCommitted() {
	if r.optional != nil {
		r.optional.admin.answerCommitted()
	}
}

// noteLeadership gives back the requests of a term that this replica no longer leads.
func (r *Replica) noteLeadership() {
	var term uint64
	if r.Leading() {
		term = r.Term()
	}
	if term == r.leadTerm {
		return
	}
	r.writes.abandon()
	r.reads.abandon(&r.reads.unconfirmed)
	if r.optional != nil {
		r.optional.admin.abandon()
		r.optional.sender.cancel(func(*sending) bool { return true })
	}
	r.leadTerm = term
}

// feedMachine gives the machine the entries that are committed and durable.
func (r *Replica) feedMachine() {
	through := r.Log().Appliable()
	if r.queued < r.checkpoints.index {
		if through < r.checkpoints.index {
			return
		}
		r.checkpoints.restore()
	}
	if r.queued < r.Log().Evicted() {
		r.retention.replay()
	} else if r.queued < through {
		r.queueEntries(r.Log().Entries(r.queued, through))
	}
}

// queueEntries queues committed entries for the machine, with their callers if they wait here.
func (r *Replica) queueEntries(entries []raft.Entry) {
	for _, e := range entries {
		callers := r.writes.callersOf(e.Index)
		if e.Kind == raft.EntrySplit {
			r.ensureOptional().splits.queue(e, slices.Clone(callers))
		} else {
			r.machine.enqueueEntry(e, callers)
		}
		if e.Kind == raft.EntryChecksum {
			r.ensureOptional().checksums.start(e.Index)
		}
		if len(callers) > 0 {
			r.writes.dropOldest()
		}
	}
	r.queued += uint64(len(entries))
}

func (r *Replica) report() {
	n := &r.node
	if leader := n.Leader(); leader != r.seen.leader || leader != 0 && n.Term() != r.seen.term {
		r.seen.leader, r.seen.term = leader, n.Term()
		r.reads.abandon(&r.reads.confirmed)
		r.notify(Event{Kind: LeaderChanged})
	}
	if c := n.Log().Config(); c != r.seen.config || !r.seen.committed && c.Index <= n.Log().Commit() {
		r.seen.config, r.seen.committed = c, c.Index <= n.Log().Commit()
		r.notify(Event{Kind: MembershipChanged})
	}
}

func (r *Replica) notify(e Event) {
	n := &r.node
	e.Shard, e.Leader, e.Term, e.Config = r.id, n.Leader(), n.Term(), n.Log().Config()
	if e.Commit == 0 {
		e.Commit = n.Log().Commit()
	}
	r.worker.Notify(e)
}

// Status returns the replica's view of its shard.
func (r *Replica) Status() shard.Status {
	s := shard.Status{ID: r.id, Kind: r.spec.Kind}
	r.node.Describe(&s)
	if r.machine != nil {
		s.Applied = r.machine.applied.Load()
	}
	if r.failure != nil {
		s.Failure = r.failure.Error()
	}
	if r.optional != nil {
		r.optional.sender.describe(s.Members)
	}
	r.health.describe(&s)
	return s
}

// fail stops the replica until the host restarts. Its data stays as it is.
func (r *Replica) fail(err error) {
	if r.stopped {
		return
	}
	r.checkpoints.store() // CheckpointFromLog needs the log on disk to end as the one in memory does
	r.failure = fmt.Errorf("shard %d: %w", r.id, err)
	r.stop()
	r.notify(Event{Kind: Failed, Err: r.failure})
}

func (r *Replica) stop() {
	r.answerCommitted()
	r.node.Halt()
	r.noteLeadership()
	r.reads.abandon(&r.reads.confirmed)
	r.report()
	r.stopped = true
	r.retention.account(0, 0)
	if r.optional != nil {
		r.optional.applied.end(len(r.optional.applied.waiting), r.whyStopped())
	}
}

func (r *Replica) whyStopped() error {
	if r.failure != nil {
		return fmt.Errorf("%w on this host: %w", shard.ErrReplicaFailed, r.failure)
	}
	return fmt.Errorf("%w: the replica has left this host", shard.ErrNotFound)
}

// Remove stops a replica that has left its shard.
func (r *Replica) Remove() {
	if !r.stopped {
		r.stop()
	}
	r.notify(Event{Kind: Removed})
}

// Destroy deletes a removed replica's data, and then calls done on the worker.
// With keepCopy, a snapshot of it is kept for a while. See [RemovedCopies].
func (r *Replica) Destroy(keepCopy bool, done func(error)) {
	if r.machine == nil {
		done(nil)
		return
	}
	r.checkpoints.dropImage(r.checkpoints.image)
	if keepCopy {
		r.machine.enqueuePause(r.machine.asJob(r.machine.keepCopy))
	}
	r.machine.destroy(done)
}

// Close closes the state machine. Nothing else of the host may be running.
func (r *Replica) Close() error {
	if r.machine == nil {
		return nil
	}
	return r.machine.close()
}
