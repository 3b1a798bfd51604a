package replica

import (
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// admin carries out the requests that change a shard's members or its leader.
type admin struct {
	r       *Replica
	awaited []awaited
	// transferAfter is the tick before which no further transfer may begin in transferTerm.
	transferAfter, transferTerm uint64
}

// awaited is a request that is answered when an entry commits.
type awaited struct {
	caller codec.Caller
	index  uint64
}

// maxAwaited bounds the administrative requests that wait on one shard.
const maxAwaited = 64

// awaitCommit has propose append a request's entry, and answers once that commits.
func (a *admin) awaitCommit(caller codec.Caller, propose func() (index uint64, err error)) error {
	if len(a.awaited) >= maxAwaited {
		return shard.ErrBusy
	}
	index, err := propose()
	if err == nil {
		a.awaited = append(a.awaited, awaited{caller, index})
	}
	return err
}

func (a *admin) beginChange(q *codec.Request) (uint64, error) {
	if a.r.Leading() && a.r.optional.splits.anyInLog() {
		return 0, raft.ErrNotYet
	}
	change, err := codec.DecodeChange(q.Data)
	if err != nil {
		return 0, err
	}
	return a.r.node.BeginChange(change)
}

// endChange finishes or cancels a change. A retry must not end a later change than
// its caller saw, so the request names the configuration.
func (a *admin) endChange(q *codec.Request) (uint64, error) {
	if c := a.r.Log().Config(); q.Index != 0 && q.Index != c.Index && a.r.Leading() {
		return 0, fmt.Errorf("%w: the shard has moved on, and is %v since index %d", shard.ErrWrongPhase, c.Phase, c.Index)
	}
	if q.Op == codec.OpCancel {
		return a.r.node.CancelChange()
	}
	return a.r.node.FinishChange()
}

// answerCommitted goes by the term and not by leadership, since the commit of a
// final configuration may be what ended that.
func (a *admin) answerCommitted() {
	if a.r.Term() != a.r.leadTerm {
		return
	}
	a.awaited = slices.DeleteFunc(a.awaited, func(q awaited) bool {
		if q.index <= a.r.Log().Commit() {
			a.r.answer(q.caller, q.index, nil)
		}
		return q.index <= a.r.Log().Commit()
	})
}

func (a *admin) abandon() {
	for _, q := range a.awaited {
		a.r.refuse(q.caller, errLost)
	}
	a.awaited = nil
}

// transferRestTicks is the time from one transfer to the next in a term. A
// transfer stops writes, so a caller who insists on a hopeless one must not be
// able to stop them for good.
const transferRestTicks = 4 * raft.ElectionTicks

// transfer succeeds only on the new leader, which the caller's retries reach.
func (a *admin) transfer(q *codec.Request) error {
	to := shard.HostID(q.Index)
	if err := a.r.health.checkFitToLead(to); err != nil {
		return err
	}
	resting := a.r.leadTerm != 0 && a.transferTerm == a.r.leadTerm && a.r.worker.Ticks() < a.transferAfter
	if m, _ := a.r.Log().Config().On(to); resting && to != a.r.shared.Host && m.Before == raft.Voter {
		return raft.ErrNotYet
	}
	if err := a.r.node.Transfer(to, true); err != nil {
		return err
	}
	if to == a.r.shared.Host {
		a.r.answer(q.Caller, a.r.Log().Commit(), nil)
		return nil
	}
	a.transferTerm, a.transferAfter = a.r.leadTerm, a.r.worker.Ticks()+transferRestTicks
	return raft.ErrNotYet
}
