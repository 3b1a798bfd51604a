package statedb

import (
	"context"
	"errors"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/shard"
)

// Logic is an application's state machine, with the types of [shard.Logic]. One value
// serves all the shards of its kind at once, so it must keep its state only in tables.
//
// Queries wait in line with their shard's commands. If Logic also has a method
// IsLong(query Q) bool, those for which it is true run beside Apply instead.
type Logic[C, R, Q, A any] interface {
	// Apply runs one committed command, deterministically. Any error undoes the command's
	// changes and is a rejection, so its text must be deterministic too.
	Apply(tx *Tx, command C, at shard.Stamp) (R, error)
	// Query answers a read. Its error goes to the caller as a rejection.
	Query(view *View, query Q) (A, error)
}

// NewKind makes a kind whose shards each have tables of their own, and are never split.
// With a nil db, the kind can only encode requests and be bound to shards.
func NewKind[C, R, Q, A any](db *DB, name string, logic Logic[C, R, Q, A]) shard.Kind[C, R, Q, A] {
	return shard.OnDisk(name, func(info shard.Info) (machine[C, R, Q, A], error) {
		return openMachine(db, info, extent{}, logic)
	})
}

// NewRangeKind makes a kind for a key space of package cluster. Each shard owns one range
// of keys in all tables, and can be split at any key that has no zero byte. A command or
// query that touches another key is rejected with router.ErrWrongRange, on which
// cluster.Keys sends it to the owner. A shard with no parameters owns every key.
//
// With [DB.Transactions], its shards take part in atomic writes.
func NewRangeKind[C, R, Q, A any](db *DB, name string, logic Logic[C, R, Q, A]) shard.Kind[C, R, Q, A] {
	return shard.OnDisk(name, func(info shard.Info) (m rangeMachine[C, R, Q, A], err error) {
		e, err := extentOf(info)
		if err == nil {
			m.machine, err = openMachine(db, info, e, logic)
		}
		m.splitter = splitter{m.replica}
		return m, err
	})
}

// A machine joins the application's logic to one replica's storage.
type machine[C, R, Q, A any] struct {
	*replica
	logic Logic[C, R, Q, A]
}

type rangeMachine[C, R, Q, A any] struct {
	machine[C, R, Q, A]
	splitter
}

var (
	_ shard.TypedViewer[int, int] = machine[int, int, int, int]{}
	_ shard.Splitter              = rangeMachine[int, int, int, int]{}
	_ shard.Transactor[int, int]  = rangeMachine[int, int, int, int]{}
	_ shard.Reserver              = rangeMachine[int, int, int, int]{}
)

func openMachine[C, R, Q, A any](db *DB, info shard.Info, initial extent, logic Logic[C, R, Q, A]) (m machine[C, R, Q, A], err error) {
	if db == nil || logic == nil {
		return m, errors.New("the kind was made without a database or without logic")
	}
	r, err := db.openReplica(info, initial)
	return machine[C, R, Q, A]{r, logic}, err
}

func (m machine[C, R, Q, A]) Apply(command C, at shard.Stamp) (result R, err error) {
	if err := m.usable(); err != nil {
		return result, err
	}
	tx := m.begin(at)
	tx.guard = m.guardOfPlain()
	err = tx.run(func() (err error) {
		result, err = m.logic.Apply(tx, command, at)
		return err
	})
	return result, tx.finish(err)
}

func (m machine[C, R, Q, A]) Query(query Q) (answer A, err error) {
	if err := m.usable(); err != nil {
		return answer, err
	}
	// Nothing writes to the shard during the call, so this needs no snapshot.
	return m.query(&View{ctx: context.Background(), info: &m.info, location: m.location, from: m.db.disk.Pebble, guard: m.guardOfPlain()}, query)
}

func (m machine[C, R, Q, A]) query(v *View, query Q) (answer A, err error) {
	err = v.run(func() (err error) {
		answer, err = m.logic.Query(v, query)
		return err
	})
	return answer, err
}

func (m machine[C, R, Q, A]) IsLong(query Q) bool {
	logic, ok := m.logic.(interface{ IsLong(Q) bool })
	return ok && logic.IsLong(query)
}

func (m machine[C, R, Q, A]) View() (shard.TypedView[Q, A], error) {
	if err := m.usable(); err != nil {
		return nil, err
	}
	return frozen[C, R, Q, A]{m, m.location, m.db.disk.Pebble.NewSnapshot(), guardOfFrozen(m.participant.Freeze())}, nil
}

// frozen answers queries beside Apply, so it uses only those fields of its machine that
// never change.
type frozen[C, R, Q, A any] struct {
	machine  machine[C, R, Q, A]
	location location
	snapshot *pebble.Snapshot
	guard    guard
}

func (f frozen[C, R, Q, A]) Query(ctx context.Context, query Q) (A, error) {
	return f.machine.query(&View{ctx: ctx, info: &f.machine.info, location: f.location, from: f.snapshot, guard: f.guard}, query)
}

func (f frozen[C, R, Q, A]) Close() error { return f.snapshot.Close() }
