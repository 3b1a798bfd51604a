package replica

import (
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// A split is one entry of the parent's log. Each replica carries it out alone:
//
//  1. the state machine gives up the child's part, and if it is on disk commits
//     and syncs;
//  2. the child's first checkpoint, at the entry's index and term, becomes durable;
//  3. only then does the parent's machine go on.
//
// From the moment it knows that the entry committed, the parent takes no snapshot from
// a leader and is not removed, and a checkpoint waits in the machine's queue. So after a crash between 1 and 2 the
// entry is still in the log. A machine in memory replays it, and one on disk stands
// exactly at it and is asked again.

// A Child is the start of a split's child on this host.
type Child struct {
	ID       shard.ID
	Snapshot codec.Snapshot
}

// graceTicks is how long a child's leader gives the other members to carry out
// the split themselves, which spares them a copy of the data.
const graceTicks = 3 * raft.ElectionTicks

func (r *Replica) proposeSplit(q *codec.Request) error {
	if child, _, err := codec.DecodeSplit(q.Data); err != nil {
		return err
	} else if child == r.id {
		return errors.New("a shard cannot be its own child")
	}
	r.propose()
	index, err := r.node.ProposeSplit(q.Data)
	if err == nil {
		r.writes.callers.Push(q.Caller)
		r.writes.proposed.Push(proposal{index, 1})
	}
	return err
}

// Splitting reports whether the replica knows of a committed split that it has yet
// to finish. Until it has, it must keep its log.
func (r *Replica) Splitting() bool {
	return !r.stopped && (r.rare != nil && r.rare.splits > 0 || r.Log().HasSplit(r.reached(), r.Log().Commit()))
}

// splitAhead reports whether the log has a split that is yet to be carried out
// here. A leader begins no change until then, or else every member of the child
// could be removed before any had started it.
func (r *Replica) splitAhead() bool {
	return r.Splitting() || r.Log().HasSplit(r.reached(), r.Log().Last())
}

// handSplit gives the machine a split, with its caller if that waits here.
func (r *Replica) handSplit(e raft.Entry, callers []codec.Caller) {
	m, cut, spec := r.machine, r.Log().MetaAt(e.Index), r.spec
	r.extra().splits++
	reply := codec.Reply{Code: codec.CodeUnknown}
	finish := func() {
		r.worker.Post(func() {
			r.rare.splits--
			for _, c := range callers {
				reply.Shard, reply.Caller, reply.Index = r.id, c, e.Index
				r.worker.Reply(reply)
			}
		})
		m.resume()
	}
	job := func() {
		var birth *Child
		var refusal error
		ok := m.guard(func() (err error) {
			m.watch = m.beginWatch(new(watch), JobPool)
			defer m.endWatch()
			m.watch.enter(methodSplit)
			birth, refusal, err = m.split(e.Data, cut, spec)
			return wrap(fmt.Sprintf("splitting at entry %d", e.Index), err)
		})
		switch {
		case ok && refusal != nil:
			reply = codec.Refusal(refusal)
		case ok:
			reply = codec.Reply{}
		}
		if !ok || birth == nil {
			finish()
			return
		}
		r.worker.CreateChild(*birth, func(err error) {
			if !m.guard(func() error { return wrap("starting a split's child", err) }) {
				reply = codec.Reply{Code: codec.CodeUnknown}
			}
			finish()
		})
	}
	m.enqueuePause(func() { m.shared.Jobs.Push(job) })
}

// split returns no birth if the state machine refuses, or has split so before.
func (m *Machine) split(data []byte, cut raft.SnapshotMeta, spec codec.ShardSpec) (birth *Child, refusal, err error) {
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
	again := m.cut.Index == cut.Index
	m.moveTo(cut)
	if m.durable != nil && !again {
		if _, err := m.commitMark(nil, nil); err != nil {
			return nil, nil, err
		}
	}
	if part == nil {
		return nil, refusal, nil
	}
	if m.durable != nil {
		if err := m.durable.Sync(cut.Index); err != nil {
			return nil, nil, err
		}
	}
	spec.Params = params
	m.watch.enter(noMethod) // the image is written under a watch of its own
	defer m.watch.enter(methodSplit)
	image, err := m.shared.saveImage(child, &view{machine: m, table: codec.AppendSized(nil, m.table.Append(nil)), snapshot: part})
	return &Child{child, codec.Snapshot{Spec: spec, Meta: cut, Image: image}}, nil, err
}

// Inherit starts a replica that has no log as the child of a split.
func (r *Replica) Inherit(base codec.Snapshot) {
	r.node.Bootstrap(base.Meta)
	r.adopt(base.Spec)
	r.extra().graceUntil = r.worker.Ticks() + graceTicks
	r.replaceImage(base.Meta.Index, base.Image)
}

// Reserving reports whether a snapshot waits for its keys to be set aside.
func (r *Replica) Reserving() bool { return r.rare != nil && r.rare.reserving }

// offer installs a snapshot, once any keys that it claims are this replica's. To
// the leader, one that is turned down is lost, and it sends another.
func (r *Replica) offer(m *codec.Message) {
	switch {
	case r.Splitting() || r.Reserving():
		r.shared.DiscardImage(m.Snapshot.Image)
		return
	case len(m.Snapshot.Claim) == 0:
		r.install(m)
		return
	}
	r.adopt(m.Snapshot.Spec)
	r.extra().reserving = true
	kept, machine := *m, r.machine
	machine.enqueueFunc(func() {
		var granted bool
		machine.guard(func() error {
			err := machine.open()
			granted = err == nil && machine.reserve(kept.Snapshot.Claim)
			return err
		})
		r.worker.Post(func() {
			if r.rare.reserving = false; granted && !r.stopped && !r.Splitting() {
				r.install(&kept)
			} else {
				r.shared.DiscardImage(kept.Snapshot.Image)
			}
		})
	})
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
