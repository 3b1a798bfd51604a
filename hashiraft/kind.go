package hashiraft

import (
	"errors"
	"fmt"
	"io"
	"reflect"

	"github.com/hashicorp/raft"

	"github.com/rafthost/raft-host/shard"
)

// NewKind makes a kind whose replicas each run an FSM that open returns. A command is the
// bytes that were given to [raft.Raft.Apply].
//
// The function result turns the FSM's response into the caller's result, deterministically:
// see [As]. The function query answers a read, and never runs beside Apply or Restore. An
// error from either reaches the caller as a [shard.Rejection] with the same text.
//
// The FSM's logs are all of type [raft.LogCommand]. Their Index is [shard.Command.Number],
// which rises but has gaps, AppendedAt is the shard's time, and Term is zero. A
// [raft.BatchingFSM] gets them through ApplyBatch. An FSM that is an [io.Closer] is closed
// when its replica stops.
//
// As in hashicorp/raft, a restart restores the last snapshot, if there is one, and applies
// the later commands again. Unlike there, several snapshots may be open at once.
func NewKind[F raft.FSM, R, Q, A any](
	name string, open func(shard.Info) (F, error), result func(response any) (R, error), query func(F, Q) (A, error),
) shard.Kind[[]byte, R, Q, A] {
	return shard.Custom(name, func(info shard.Info) (shard.CustomLogic[[]byte, R, Q, A], error) {
		if open == nil || result == nil || query == nil {
			return nil, errors.New("hashiraft.NewKind was given a nil function")
		}
		fsm, err := open(info)
		if err != nil {
			return nil, err
		}
		m := machine[F, R, Q, A]{fsm, result, query}
		if batching, ok := raft.FSM(fsm).(raft.BatchingFSM); ok {
			return batchingMachine[F, R, Q, A]{m, batching}, nil
		}
		return m, nil
	})
}

// ErrResponseType is the error of [As] for a response of another type. Unlike most
// rejections, it means that the command has taken effect.
const ErrResponseType = shard.Rejection("the command has run, but its response is of an unexpected type")

// As is the result function for an FSM that responds with an R, an error or nil.
// Nil gives the zero R.
func As[R any](response any) (result R, err error) {
	switch response := response.(type) {
	case nil:
		return result, nil
	case error:
		return result, response
	case R:
		return response, nil
	}
	return result, fmt.Errorf("%w: %T in place of %v", ErrResponseType, response, reflect.TypeFor[R]())
}

type machine[F raft.FSM, R, Q, A any] struct {
	fsm    F
	result func(any) (R, error)
	query  func(F, Q) (A, error)
}

func logOf(command []byte, at shard.Stamp) *raft.Log {
	return &raft.Log{Index: at.Number, Type: raft.LogCommand, Data: command, AppendedAt: at.Time}
}

// asRejection keeps an error from stopping the replica: to hashicorp/raft it is a response
// like any other.
func asRejection[T any](value T, err error) (T, error) {
	if err != nil && !errors.Is(err, shard.ErrRejected) {
		err = shard.Rejection(err.Error())
	}
	return value, err
}

func (m machine[F, R, Q, A]) Apply(command []byte, at shard.Stamp) (R, error) {
	return asRejection(m.result(m.fsm.Apply(logOf(command, at))))
}

func (m machine[F, R, Q, A]) Query(query Q) (A, error) { return asRejection(m.query(m.fsm, query)) }

func (m machine[F, R, Q, A]) Snapshot() (shard.Snapshot, error) {
	s, err := m.fsm.Snapshot()
	if err != nil {
		return nil, err
	}
	return snapshot{s}, nil
}

func (m machine[F, R, Q, A]) Restore(r io.Reader) error { return m.fsm.Restore(io.NopCloser(r)) }

func (m machine[F, R, Q, A]) Close() error {
	if closer, ok := raft.FSM(m.fsm).(io.Closer); ok {
		return closer.Close()
	}
	return nil
}

// maxBatch is the most that hashicorp/raft gives to ApplyBatch, under any configuration.
const maxBatch = 1024

type batchingMachine[F raft.FSM, R, Q, A any] struct {
	machine[F, R, Q, A]
	batching raft.BatchingFSM
}

var _ shard.Batcher[[]byte, int] = batchingMachine[raft.FSM, int, int, int]{}

func (m batchingMachine[F, R, Q, A]) ApplyBatch(commands [][]byte, at []shard.Stamp) (results []R, errs []error) {
	for len(results) < len(commands) {
		first := len(results)
		logs := make([]*raft.Log, min(maxBatch, len(commands)-first))
		for i := range logs {
			logs[i] = logOf(commands[first+i], at[first+i])
		}
		responses := m.batching.ApplyBatch(logs)
		if len(responses) != len(logs) {
			errs = make([]error, len(commands))
			errs[0] = fmt.Errorf("the FSM gave %d responses to %d logs", len(responses), len(logs))
			return make([]R, len(commands)), errs // it is no rejection, so the replica stops
		}
		for _, response := range responses {
			result, err := asRejection(m.result(response))
			results, errs = append(results, result), append(errs, err)
		}
	}
	return results, errs
}
