package replica

import (
	"github.com/rafthost/raft-host/internal/base/kinds"
	"github.com/rafthost/raft-host/internal/base/msgpack"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// untyped is the link of every state machine over raw bytes. Nothing writes to it.
var untyped = new(kinds.Link)

// callFactory opens the state machine, and notes which shard.Kind is behind it.
func (m *Machine) callFactory(factory shard.Factory) (state shard.StateMachine, err error) {
	link := kinds.Open(m.info.Kind, func(kind string) {
		info := m.info
		info.Kind = kind
		state, err = factory(info)
	})
	if len(link.Names) == 0 {
		link = untyped
	}
	if err == nil {
		m.link.Store(link)
	}
	return state, err
}

// answerKindQuery never fails the replica. A state machine over raw bytes may panic
// at a query that is not its own, and that only shows it to be no typed one.
func (m *Machine) answerKindQuery() (answer []byte) {
	if link := m.link.Load(); link != untyped {
		return codec.EncodeKindNames(link.Names)
	}
	_ = protect(func() (err error) {
		answer, err = m.state.Query([]byte(codec.KindQuery))
		return err
	})
	return answer
}

// CommandFields returns the fields that the replica's typed commands can have, if
// any. It reports false while the state machine is not open.
func (r *Replica) CommandFields() (fields msgpack.FieldSet, opened bool) {
	if r.machine != nil {
		if link := r.machine.link.Load(); link != nil {
			return link.Fields, true
		}
	}
	return "", false
}

// HasMachine reports whether the replica has a log, and so a state machine.
func (r *Replica) HasMachine() bool { return r.machine != nil }

// AfterMachine runs fn on the worker once the state machine has taken the steps
// that are queued for it now.
func (r *Replica) AfterMachine(fn func()) {
	r.machine.enqueueFunc(func() { r.worker.Post(fn) })
}

// Gathering reports whether the next write would join an entry that has been begun.
func (r *Replica) Gathering() bool { return len(r.writes.gathered) > 0 }

// AllowFields says which fields the commands of the next entry may set.
func (r *Replica) AllowFields(fields msgpack.FieldSet) { r.writes.versions.Fields = fields }
