package host

import (
	"context"
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/shard"
)

// A Shard is a handle on one shard, which costs nothing to make or to copy. It
// works whether or not this host has a replica. Its methods copy the bytes that
// they are given.
type Shard struct {
	host *Host
	id   shard.ID
	// kind is what a [Typed] expects of the shard.
	kind string
}

// Shard returns a handle on a shard.
func (h *Host) Shard(id shard.ID) Shard { return Shard{host: h, id: id} }

// A Pending is a write or a read in progress.
type Pending struct{ call engine.Call }

// Wait returns the outcome. It gives up when the request's context ends.
func (p *Pending) Wait() ([]byte, error) { return p.call.Wait() }

// Done returns a channel that is closed once Wait would return at once: when the
// request has an outcome, or its context has ended.
func (p *Pending) Done() <-chan struct{} { return p.call.Ended() }

// Index returns a committed index of the shard, once Wait has returned. After a success, a
// replica that has applied it holds the write, or all that the read saw: see
// [Shard.WaitApplied]. It also serves as the Since of a later [shard.RequestID].
func (p *Pending) Index() uint64 { return p.call.Index() }

func (s Shard) submit(ctx context.Context, op codec.Op, data []byte, detail *engine.Detail) *Pending {
	if op == codec.OpWrite {
		s.host.gate.pass(ctx)
	}
	p := new(Pending)
	p.call.ExpectKind(s.kind)
	s.host.engine.Submit(ctx, &p.call, s.id, op, data, detail)
	return p
}

// do is submit and Wait, except that it waits for room.
func (s Shard) do(ctx context.Context, op codec.Op, data []byte, detail *engine.Detail) (*Pending, error) {
	p := s.submit(ctx, op, data, detail)
	_, err := p.Wait()
	if !refusedForRoom(err) {
		return p, err
	}
	stopped := s.host.poll(ctx, func() (bool, error) {
		p = s.submit(ctx, op, data, detail)
		_, err = p.Wait()
		return !refusedForRoom(err), nil
	})
	if stopped != nil && !errors.Is(err, stopped) {
		err = fmt.Errorf("%w: %w", err, stopped)
	}
	return p, err
}

func refusedForRoom(err error) bool {
	return err != nil && errors.Is(err, shard.ErrBusy) && !errors.Is(err, shard.ErrOutcomeUnknown)
}

func (s Shard) result(ctx context.Context, op codec.Op, data []byte, detail *engine.Detail) ([]byte, error) {
	p, err := s.do(ctx, op, data, detail)
	if err != nil {
		return nil, err
	}
	return p.Wait()
}

// Write has the shard apply a command, once, and returns its result.
func (s Shard) Write(ctx context.Context, command []byte) ([]byte, error) {
	return s.result(ctx, codec.OpWrite, command, nil)
}

// Submit starts a write and returns at once, so that many can be in flight. The
// writes that one host submits to one shard take effect in that order, across
// retries too; only one that was given up may come late. When too much is in
// flight, the outcome is [shard.ErrBusy]. It waits only for a [Host.Capture].
func (s Shard) Submit(ctx context.Context, command []byte) *Pending {
	return s.submit(ctx, codec.OpWrite, command, nil)
}

// SubmitOnce is Submit under the caller's own identity, for a write that the
// caller may repeat through another host or after a crash. A repeat gets the
// first result. Such writes have no order among themselves.
func (s Shard) SubmitOnce(ctx context.Context, id shard.RequestID, command []byte) *Pending {
	if id.Client == 0 || id.Seq == 0 || id.Floor > id.Seq {
		p := new(Pending)
		p.call.Refuse(s.id, errors.New("a request ID needs a Client, a Seq, and a Floor that is not above the Seq"))
		return p
	}
	return s.submit(ctx, codec.OpWrite, command, &engine.Detail{ID: id})
}

// Read answers a query from a state that includes every write acknowledged
// before the call. It uses this host's replica if that is up to date.
func (s Shard) Read(ctx context.Context, query []byte) ([]byte, error) {
	return s.result(ctx, codec.OpRead, query, nil)
}

// SubmitRead starts a Read and returns at once. It has no order with writes that
// are still pending.
func (s Shard) SubmitRead(ctx context.Context, query []byte) *Pending {
	return s.submit(ctx, codec.OpRead, query, nil)
}

// ReadStale answers a query from this host's replica, or else any, as it is. It
// needs no quorum, and may miss writes of any age.
func (s Shard) ReadStale(ctx context.Context, query []byte) ([]byte, error) {
	return s.result(ctx, codec.OpReadStale, query, nil)
}

// Hint says where to look first for a shard that has no replica on this host.
// Without one the peers are asked in turn, and the answer is remembered.
func (s Shard) Hint(at shard.HostID) { s.host.engine.Hint(s.id, at) }
