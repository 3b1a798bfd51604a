package replica

import (
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// awaited is a request that is answered when an entry commits.
type awaited struct {
	caller codec.Caller
	index  uint64
}

// maxAwaited bounds the administrative requests that wait on one shard.
const maxAwaited = 64

// awaitCommit has propose append a request's entry, and answers once that commits.
func (r *Replica) awaitCommit(caller codec.Caller, propose func() (index uint64, err error)) error {
	if len(r.extra().awaited) >= maxAwaited {
		return shard.ErrBusy
	}
	index, err := propose()
	if err == nil {
		r.rare.awaited = append(r.rare.awaited, awaited{caller, index})
	}
	return err
}

func (r *Replica) beginChange(q *codec.Request) (uint64, error) {
	if r.Raft().Leading && r.splitAhead() {
		return 0, raft.ErrNotYet
	}
	change, err := codec.DecodeChange(q.Data)
	if err != nil {
		return 0, err
	}
	return r.node.BeginChange(change)
}

// endChange finishes or cancels a change. A retry must not end a later change than
// its caller saw, so the request names the configuration.
func (r *Replica) endChange(q *codec.Request) (uint64, error) {
	if c := r.Log().Config(); q.Index != 0 && q.Index != c.Index && r.Raft().Leading {
		return 0, fmt.Errorf("%w: the shard has moved on, and is %v since index %d", shard.ErrWrongPhase, c.Phase, c.Index)
	}
	if q.Op == codec.OpCancel {
		return r.node.CancelChange()
	}
	return r.node.FinishChange()
}

// settleAwaited goes by the term and not by leadership, since the commit of a
// final configuration may be what ended that.
func (r *Replica) settleAwaited() {
	if r.rare == nil || r.Raft().Term != r.leadTerm {
		return
	}
	r.rare.awaited = slices.DeleteFunc(r.rare.awaited, func(a awaited) bool {
		if a.index <= r.Log().Commit() {
			r.answer(a.caller, a.index, nil)
		}
		return a.index <= r.Log().Commit()
	})
}

func (r *Replica) abandonAwaited() {
	if r.rare == nil {
		return
	}
	for _, a := range r.rare.awaited {
		r.refuse(a.caller, errLost)
	}
	r.rare.awaited = nil
}

// transferRestTicks is the time from one transfer to the next in a term. A
// transfer stops writes, so a caller who insists on a hopeless one must not be
// able to stop them for good.
const transferRestTicks = 4 * raft.ElectionTicks

// transfer succeeds only on the new leader, which the caller's retries reach.
func (r *Replica) transfer(q *codec.Request) error {
	to, x := shard.HostID(q.Index), r.extra()
	if err := r.checkFitToLead(to); err != nil {
		return err
	}
	resting := r.leadTerm != 0 && x.transferTerm == r.leadTerm && r.worker.Ticks() < x.transferAfter
	if m, _ := r.Log().Config().On(to); resting && to != r.shared.Host && m.Before == raft.Voter {
		return raft.ErrNotYet
	}
	if err := r.node.Transfer(to, true); err != nil {
		return err
	}
	if to == r.shared.Host {
		r.answer(q.Caller, r.Log().Commit(), nil)
		return nil
	}
	x.transferTerm, x.transferAfter = r.leadTerm, r.worker.Ticks()+transferRestTicks
	return raft.ErrNotYet
}
