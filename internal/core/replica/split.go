package replica

import (
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// splits carries out a replica's splits. A split is one entry of the parent's log, and
// each replica carries it out alone:
//
//  1. the state machine gives up the child's part, and if it is on disk commits
//     and syncs;
//  2. the child's first checkpoint, at the entry's index and term, becomes durable;
//  3. only then does the parent's machine go on.
//
// From the moment it knows that the entry committed, the parent takes no snapshot from
// a leader and is not removed. No checkpoint of the parent passes the entry before step 3
// either, since it queues for the same machine. So after a crash between 1 and 2 the
// entry is still in the log. A machine in memory replays it, and one on disk stands
// exactly at it and is asked again.
type splits struct {
	r *Replica
	// running counts those that the machine has been given and has not finished.
	running int
}

// A Child is the start of a split's child on this host.
type Child struct {
	ID       shard.ID
	Snapshot codec.Snapshot
}

// graceTicks is how long a child's leader gives the other members to carry out
// the split themselves, which spares them a copy of the data.
const graceTicks = 3 * raft.ElectionTicks

func (ss *splits) propose(q *codec.Request) error {
	if child, _, err := codec.DecodeSplit(q.Data); err != nil {
		return err
	} else if child == ss.r.id {
		return errors.New("a shard cannot be its own child")
	}
	ss.r.writes.propose()
	index, err := ss.r.node.ProposeSplit(q.Data)
	if err == nil {
		ss.r.writes.addCaller(index, q.Caller)
	}
	return err
}

// HasPendingSplit reports whether the replica knows of a committed split that it has yet
// to finish, or cannot tell yet. Until it has, it must keep its log.
func (r *Replica) HasPendingSplit() bool {
	return !r.stopped && (r.Opening() || r.optional != nil && r.optional.splits.running > 0 || r.Log().HasSplit(r.reached(), r.Log().Commit()))
}

// anyInLog reports whether the log has a split, committed or not, that is yet to be carried
// out here. A leader begins no change until then, or else the parent could move off
// all its hosts before any of them had started the child.
func (ss *splits) anyInLog() bool {
	return ss.r.HasPendingSplit() || ss.r.Log().HasSplit(ss.r.reached(), ss.r.Log().Last())
}

// queue gives the machine a split, with its caller if that waits here.
func (ss *splits) queue(e raft.Entry, callers []codec.Caller) {
	m, meta, spec := ss.r.machine, ss.r.Log().MetaAt(e.Index), ss.r.spec
	ss.running++
	reply := codec.Reply{Code: codec.CodeUnknown}
	finish := func() {
		ss.r.worker.Post(func() {
			ss.running--
			for _, c := range callers {
				reply.Shard, reply.Caller, reply.Index = ss.r.id, c, e.Index
				ss.r.worker.Reply(reply)
			}
		})
		m.resume()
	}
	job := func() {
		var made *Child
		var refusal error
		ok := m.guard(func() (err error) {
			m.monitor = m.beginMonitor(new(callMonitor), JobPool)
			defer m.endMonitor()
			m.monitor.enter(methodSplit)
			made, refusal, err = m.split(e.Data, meta, spec)
			return wrap(fmt.Sprintf("splitting at entry %d", e.Index), err)
		})
		m.publish()
		switch {
		case ok && refusal != nil:
			reply = codec.Refusal(refusal)
		case ok:
			reply = codec.Reply{}
		}
		if !ok || made == nil {
			finish()
			return
		}
		ss.r.worker.CreateChild(*made, func(err error) {
			if !m.guard(func() error { return wrap("starting a split's child", err) }) {
				reply = codec.Reply{Code: codec.CodeUnknown}
			}
			finish()
		})
	}
	m.enqueuePause(func() { m.shared.Jobs.Push(job) })
}

// split returns no child if the state machine refuses, or has split so before.
func (m *Machine) split(data []byte, meta raft.SnapshotMeta, spec codec.ShardSpec) (made *Child, refusal, err error) {
	child, params, err := codec.DecodeSplit(data)
	if err != nil {
		return nil, nil, err
	}
	var part shard.Snapshot
	splitter, ok := m.state.(shard.Splitter)
	if _, reserves := m.state.(shard.Reserver); !ok || m.durable != nil && !reserves {
		refusal = shard.ErrCannotSplit
	} else if part, err = splitter.Split(shard.Info{ID: child, Kind: spec.Kind, Params: params}); errors.Is(err, shard.ErrRejected) {
		part, refusal = nil, err
	} else if err != nil {
		return nil, nil, err
	}
	if part != nil {
		defer func() { err = errors.Join(err, part.Close()) }()
	}
	again := m.reached.Index == meta.Index
	m.moveTo(meta)
	if m.durable != nil && !again {
		if _, err := m.commitMark(nil, nil); err != nil {
			return nil, nil, err
		}
	}
	if part == nil {
		return nil, refusal, nil
	}
	if m.durable != nil {
		if err := m.durable.Sync(meta.Index); err != nil {
			return nil, nil, err
		}
	}
	spec.Params, spec.Imported = params, 0
	m.monitor.enter(noMethod) // the image is written under a monitor of its own
	defer m.monitor.enter(methodSplit)
	image, err := m.shared.saveImage(child, &view{machine: m, table: codec.AppendSized(nil, m.table.Append(nil)), snapshot: part})
	return &Child{child, codec.Snapshot{Spec: spec, Meta: meta, Image: image}}, nil, err
}

// BootstrapChild starts a replica that has no log as the child of a split.
func (r *Replica) BootstrapChild(snapshot codec.Snapshot) {
	r.node.Bootstrap(snapshot.Meta)
	r.createMachine(snapshot.Spec)
	r.ensureOptional().sender.graceUntil = r.worker.Ticks() + graceTicks
	r.checkpoints.replaceImage(snapshot.Meta.Index, snapshot.Image)
}

func (m *Machine) claim() []byte {
	if s, ok := m.state.(shard.Reserver); ok {
		return s.Claim()
	}
	return nil
}

func (m *Machine) reserve(claim []byte) bool {
	s, ok := m.state.(shard.Reserver)
	return !ok || len(claim) == 0 || s.Reserve(claim)
}

// mustReserve is for keys that the log already says are this replica's.
func (m *Machine) mustReserve(claim []byte) error {
	if !m.reserve(claim) {
		return errors.New("another replica on this host holds some of its keys: move the shard off this host and back")
	}
	return nil
}
