package host

import (
	"context"

	"github.com/rafthost/raft-host/shard"
)

// Typed is a [Shard] whose commands, results, queries and answers are Go values.
// Its methods behave as the Shard's of the same names. When the state machine
// refuses a request, the error is a [shard.ErrRejected].
type Typed[C, R, Q, A any] struct {
	shard Shard
	kind  shard.Kind[C, R, Q, A]
}

// Bind gives a handle the types of its shard's kind. It costs nothing.
//
// If the shard is of another kind, every request fails with [shard.ErrUndecodable]
// and has no effect. The shard is of this kind if it was created under the kind's
// name, or if its factory calls [shard.Kind.Open] of a kind with that name. A host
// with no replica asks one, once, with its first request.
func Bind[C, R, Q, A any](kind shard.Kind[C, R, Q, A], s Shard) Typed[C, R, Q, A] {
	s.kind = kind.Name()
	return Typed[C, R, Q, A]{s, kind}
}

// A Future is a typed write or read in progress.
type Future[T any] struct {
	pending *Pending
	decode  func([]byte) (T, error)
	err     error // why it never started
}

// Wait returns the outcome. It gives up when the request's context ends.
func (f Future[T]) Wait() (T, error) {
	var data []byte
	err := f.err
	if err == nil {
		data, err = f.pending.Wait()
	}
	if err != nil {
		var zero T
		return zero, err
	}
	return f.decode(data)
}

// Done is [Pending.Done].
func (f Future[T]) Done() <-chan struct{} {
	if f.err != nil {
		done := make(chan struct{})
		close(done)
		return done
	}
	return f.pending.Done()
}

// Index is [Pending.Index].
func (f Future[T]) Index() uint64 {
	if f.err != nil {
		return 0
	}
	return f.pending.Index()
}

func startTyped[In, Out any](in In, encode func(In) ([]byte, error), decode func([]byte) (Out, error), start func([]byte) *Pending) Future[Out] {
	data, err := encode(in)
	if err != nil {
		return Future[Out]{err: err}
	}
	return Future[Out]{pending: start(data), decode: decode}
}

func callTyped[In, Out any](ctx context.Context, in In, encode func(In) ([]byte, error), decode func([]byte) (Out, error), call func(context.Context, []byte) ([]byte, error)) (Out, error) {
	data, err := encode(in)
	if err == nil {
		data, err = call(ctx, data)
	}
	if err != nil {
		var zero Out
		return zero, err
	}
	return decode(data)
}

// Write has the shard apply a command, once, and returns its result.
func (t Typed[C, R, Q, A]) Write(ctx context.Context, command C) (R, error) {
	return callTyped(ctx, command, t.kind.EncodeCommand, t.kind.DecodeResult, t.shard.Write)
}

// Submit starts a write and returns at once. See [Shard.Submit] for its order.
func (t Typed[C, R, Q, A]) Submit(ctx context.Context, command C) Future[R] {
	return startTyped(command, t.kind.EncodeCommand, t.kind.DecodeResult, func(data []byte) *Pending { return t.shard.Submit(ctx, data) })
}

// SubmitOnce is Submit under the caller's own identity. See [Shard.SubmitOnce].
func (t Typed[C, R, Q, A]) SubmitOnce(ctx context.Context, id shard.RequestID, command C) Future[R] {
	return startTyped(command, t.kind.EncodeCommand, t.kind.DecodeResult, func(data []byte) *Pending { return t.shard.SubmitOnce(ctx, id, data) })
}

// An Outcome is how one command of a batch ended.
type Outcome[R any] struct {
	// Result is valid when Err is nil.
	Result R
	// Err is the command's own error, a rejection included.
	Err error
}

// WriteBatch submits commands in order, waits for them all, and returns an outcome
// for each. The batch is not atomic. The error is that of the first command that
// failed, and is a [shard.ErrOutcomeUnknown] unless no command took effect.
func (t Typed[C, R, Q, A]) WriteBatch(ctx context.Context, commands []C) ([]Outcome[R], error) {
	b, futures := t.shard.newBatch(), make([]Future[R], len(commands))
	for i, command := range commands {
		futures[i] = startTyped(command, t.kind.EncodeCommand, t.kind.DecodeResult, func(data []byte) *Pending { return b.submit(ctx, data) })
	}
	outcomes := make([]Outcome[R], len(commands))
	return outcomes, awaitBatch(len(commands), func(i int) error {
		o := &outcomes[i]
		o.Result, o.Err = futures[i].Wait()
		return o.Err
	})
}

// Read answers a query from a state that includes every write acknowledged before the call.
func (t Typed[C, R, Q, A]) Read(ctx context.Context, query Q) (A, error) {
	return callTyped(ctx, query, t.kind.EncodeQuery, t.kind.DecodeAnswer, t.shard.Read)
}

// SubmitRead starts a Read and returns at once.
func (t Typed[C, R, Q, A]) SubmitRead(ctx context.Context, query Q) Future[A] {
	return startTyped(query, t.kind.EncodeQuery, t.kind.DecodeAnswer, func(data []byte) *Pending { return t.shard.SubmitRead(ctx, data) })
}

// ReadStale answers a query without a quorum, and may miss writes of any age.
func (t Typed[C, R, Q, A]) ReadStale(ctx context.Context, query Q) (A, error) {
	return callTyped(ctx, query, t.kind.EncodeQuery, t.kind.DecodeAnswer, t.shard.ReadStale)
}
