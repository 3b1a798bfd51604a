package shard

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"reflect"

	"github.com/rafthost/raft-host/internal/base/kinds"
	"github.com/rafthost/raft-host/internal/base/msgpack"
)

// Logic is a state machine over Go types: a command C gives a result R, and a
// query Q an answer A. The host never calls two of its methods at once.
//
// The types are encoded with MessagePack, by field name. They may hold numbers,
// strings, times, slices, arrays, maps, pointers, structs of exported fields, and
// types with MarshalBinary and UnmarshalBinary. The tag `codec:"name"` renames a
// field, and `codec:"-"` leaves it out.
type Logic[C, R, Q, A any] interface {
	// Apply runs one committed command, deterministically. To refuse it, change
	// nothing and return a [Rejection].
	Apply(command C, at Stamp) (R, error)
	// Query answers a read, and changes nothing. Its error goes to the caller.
	Query(query Q) (A, error)
}

// CustomLogic is [Logic] that writes its own snapshots, as a [StateMachine] does.
type CustomLogic[C, R, Q, A any] interface {
	Logic[C, R, Q, A]
	Snapshot() (Snapshot, error)
	Restore(r io.Reader) error
}

// DurableLogic is [Logic] that keeps its state on disk, by the rules of [Durable].
type DurableLogic[C, R, Q, A any] interface {
	CustomLogic[C, R, Q, A]
	Commit(mark Mark) error
	Marks() ([][]byte, error)
	Sync(index uint64) error
	Destroy() error
}

// storage is what Durable adds to StateMachine.
type storage interface {
	Commit(mark Mark) error
	Marks() ([][]byte, error)
	Sync(index uint64) error
	Destroy() error
}

// A Kind is a named state machine with its types. A host runs it by [Kind.Open],
// and host.Bind makes a typed handle of it. If one of its types cannot be encoded
// faithfully, Open and the Encode methods return an error that names the field.
type Kind[C, R, Q, A any] struct {
	name string
	open opener
	// schema is that of C.
	schema *msgpack.Schema
	err    error
}

type opener func(Info, commandReader) (StateMachine, error)

func newKind[C, R, Q, A any](name string, stateErr error, open opener) Kind[C, R, Q, A] {
	err := errors.Join(stateErr, checkRequest(reflect.TypeFor[C]()), msgpack.Check(reflect.TypeFor[R]()),
		checkRequest(reflect.TypeFor[Q]()), msgpack.Check(reflect.TypeFor[A]()))
	if err != nil {
		err = fmt.Errorf("kind %q: %w", name, err)
	}
	kinds.Declare(name)
	return Kind[C, R, Q, A]{name, open, new(msgpack.SchemaOf(reflect.TypeFor[C]())), err}
}

// checkRequest also refuses a pointer, which any caller could send as nil, to
// make Apply panic on every replica.
func checkRequest(t reflect.Type) error {
	if t.Kind() == reflect.Pointer {
		return fmt.Errorf("a command or a query cannot be a pointer: use %v", t.Elem())
	}
	return msgpack.Check(t)
}

// InMemory makes a Kind of a plain value whose pointer is a [Logic]. Each shard
// starts as a deep copy of initial, on which Init(Info) is called if it has such a
// method. With a method Split(Info) (*S, error), which returns the child's value by
// the rules of [Splitter], its shards can be split. Every error from its Apply or
// Split is a rejection.
//
// A snapshot is the value encoded, and the replica applies nothing while it is
// being encoded. A state of more than some megabytes is better served by [Custom].
func InMemory[S, C, R, Q, A any, P interface {
	*S
	Logic[C, R, Q, A]
}](name string, initial P) Kind[C, R, Q, A] {
	var image []byte
	err := msgpack.Check(reflect.TypeFor[S]())
	if err == nil {
		image, err = msgpack.Append(nil, (*S)(initial))
	}
	keepsStamps := holdsStamp(reflect.TypeFor[S](), map[reflect.Type]bool{})
	return newKind[C, R, Q, A](name, err, func(info Info, commands commandReader) (StateMachine, error) {
		state := new(S)
		if err := msgpack.DecodeStrict(image, state); err != nil {
			return nil, err
		}
		if s, ok := any(state).(interface{ Init(Info) }); ok {
			s.Init(info)
		}
		logic := plain[S, C, R, Q, A]{P(state), state}
		return &typed[C, R, Q, A]{CustomLogic: logic, commands: commands, infallible: true, keepsStamps: keepsStamps}, nil
	})
}

// Custom makes a Kind of logic that lives in memory and writes its own snapshots.
// An error from its Apply that is not a [Rejection] stops the replica. If it is an
// [io.Closer], it is closed when its replica stops. It may be a [Batcher].
func Custom[C, R, Q, A any, L CustomLogic[C, R, Q, A]](name string, open func(Info) (L, error)) Kind[C, R, Q, A] {
	return newKind[C, R, Q, A](name, nil, func(info Info, commands commandReader) (StateMachine, error) {
		logic, err := open(info)
		if err != nil {
			return nil, err
		}
		return &typed[C, R, Q, A]{CustomLogic: logic, commands: commands}, nil
	})
}

// OnDisk is [Custom] for logic that keeps its state on disk. The logic may also be a
// [Splitter] and a [Reserver], and a [TypedViewer]. Package statedb supplies all of it
// but Apply and Query.
func OnDisk[C, R, Q, A any, L DurableLogic[C, R, Q, A]](name string, open func(Info) (L, error)) Kind[C, R, Q, A] {
	return newKind[C, R, Q, A](name, nil, func(info Info, commands commandReader) (StateMachine, error) {
		logic, err := open(info)
		if err != nil {
			return nil, err
		}
		m := typedDurable[C, R, Q, A]{&typed[C, R, Q, A]{CustomLogic: logic, commands: commands}, logic}
		if r, ok := any(logic).(Reserver); ok {
			return typedReserver[C, R, Q, A]{m, r}, nil
		}
		return m, nil
	})
}

// Name returns the kind's name.
func (k Kind[C, R, Q, A]) Name() string { return k.name }

// Open is the kind's [Factory]. A factory that wraps it must pass on the Info that it
// was given, by which the host learns the kind's name and its commands' fields.
func (k Kind[C, R, Q, A]) Open(info Info) (StateMachine, error) {
	if k.err != nil {
		return nil, k.err
	}
	if k.open == nil {
		return nil, errors.New("the zero Kind has no state machine")
	}
	return k.open(info, commandReader{k.schema, kinds.Attach(info.Kind, k.name, k.schema.Fields)})
}

// EncodeCommand returns a command's bytes.
func (k Kind[C, R, Q, A]) EncodeCommand(command C) ([]byte, error) {
	return k.encode(msgpack.AppendCommand, &command)
}

// EncodeQuery returns a query's bytes.
func (k Kind[C, R, Q, A]) EncodeQuery(query Q) ([]byte, error) {
	return k.encode(msgpack.Append, &query)
}

func (k Kind[C, R, Q, A]) encode(appendValue func([]byte, any) ([]byte, error), v any) ([]byte, error) {
	if k.err != nil {
		return nil, k.err
	}
	return appendValue(make([]byte, 0, smallValueBytes), v)
}

// DecodeResult returns the result or the rejection that a write's bytes hold. If
// they hold neither, the command has run, and the error is an [ErrOutcomeUnknown].
func (k Kind[C, R, Q, A]) DecodeResult(data []byte) (R, error) {
	result, err := decodeReply[R](data)
	if err != nil && !errors.Is(err, ErrRejected) {
		err = fmt.Errorf("%w: the command has run: %w", ErrOutcomeUnknown, err)
	}
	return result, err
}

// DecodeAnswer returns the answer or the rejection that a read's bytes hold.
func (k Kind[C, R, Q, A]) DecodeAnswer(data []byte) (A, error) { return decodeReply[A](data) }

// typed is a StateMachine made of Logic.
type typed[C, R, Q, A any] struct {
	CustomLogic[C, R, Q, A]
	commands commandReader
	// infallible logic does no I/O, so its errors are the same on every replica.
	infallible bool
	// keepsStamps is set if the state holds whole stamps. Their numbers would be lost
	// only on the replicas that restore a snapshot, so they are given none.
	keepsStamps bool
}

type typedDurable[C, R, Q, A any] struct {
	*typed[C, R, Q, A]
	storage
}

func (m typedDurable[C, R, Q, A]) Staged() int {
	if staging, ok := m.storage.(interface{ Staged() int }); ok {
		return staging.Staged()
	}
	return 0
}

func (m typedDurable[C, R, Q, A]) ClosesWhileAsleep() bool {
	closing, ok := m.storage.(interface{ ClosesWhileAsleep() bool })
	return ok && closing.ClosesWhileAsleep()
}

func (m *typed[C, R, Q, A]) Query(data []byte) ([]byte, error) {
	if t := m.transactorFor(data); t != nil {
		return t.QueryTransaction(data)
	}
	query, rejection := decodeQuery[Q](data)
	if rejection != nil {
		return rejection, nil
	}
	answer, err := m.CustomLogic.Query(query)
	return encodeOutcome(answer, err, m.infallible)
}

// decodeQuery returns the reply to bytes that are no query.
func decodeQuery[Q any](data []byte) (query Q, rejection []byte) {
	if err := msgpack.Decode(data, &query); err != nil {
		return query, encodeRejection(fmt.Errorf("%w: %w", ErrUndecodable, err))
	}
	return query, nil
}

func (m *typed[C, R, Q, A]) Close() error {
	if closer, ok := m.CustomLogic.(io.Closer); ok {
		return closer.Close()
	}
	return nil
}

// plain gives snapshots to Logic whose whole state is one value.
type plain[S, C, R, Q, A any] struct {
	Logic[C, R, Q, A]
	state *S
}

func (p plain[S, C, R, Q, A]) Snapshot() (Snapshot, error) {
	data, err := msgpack.Append(nil, p.state)
	if err != nil {
		return nil, err
	}
	return encoded{bytes.NewReader(data)}, nil
}

func (p plain[S, C, R, Q, A]) Restore(r io.Reader) error {
	data, err := io.ReadAll(r)
	if err != nil {
		return err
	}
	// Skipping a field that this build does not know would lose state.
	var state S
	if err := msgpack.DecodeStrict(data, &state); err != nil {
		return fmt.Errorf("the snapshot does not fit %T: %w", state, err)
	}
	*p.state = state
	return nil
}

type encoded struct{ io.WriterTo }

func (encoded) Close() error { return nil }
