package replica

import (
	"errors"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/codec"
	"github.com/rafthost/raft-host/internal/raft"
	"github.com/rafthost/raft-host/shard"
)

// Handle takes a request, and keeps its Data. Every request gets one reply.
func (r *Replica) Handle(q *codec.Request) {
	r.noteLeadership()
	var err error
	switch q.Op {
	case codec.OpWrite:
		err = r.write(q)
	case codec.OpRead, codec.OpReadIndex:
		err = r.read(q)
	case codec.OpReadStale, codec.OpReadAt:
		err = r.readHere(q)
	case codec.OpStatus:
		err = r.status(q)
	case codec.OpChange, codec.OpFinish, codec.OpCancel, codec.OpChecksum:
		err = r.administer(q)
	case codec.OpSplit:
		err = r.proposeSplit(q)
	case codec.OpTransfer:
		err = r.transfer(q)
	case codec.OpChecksumAt:
		err = r.checksumAt(q)
	default:
		err = fmt.Errorf("operation %d is unknown to this release", q.Op)
	}
	if err != nil {
		r.refuse(q.Caller, err)
	}
}

// errLost is for a request whose entry may or may not commit.
var errLost = errors.New("leadership was lost")

func (r *Replica) refuse(to codec.Caller, err error) {
	var reply codec.Reply
	switch {
	case errors.Is(err, raft.ErrNotLeader):
		reply.Code = codec.CodeNotLeader
	case errors.Is(err, raft.ErrNotYet):
		reply.Code = codec.CodeNotYet
	case errors.Is(err, shard.ErrBusy):
		reply.Code = codec.CodeBusy
	case errors.Is(err, errLost):
		reply.Code = codec.CodeUnknown
	default:
		reply = codec.Refusal(err)
	}
	reply.Shard, reply.Caller, reply.Index, reply.Leader = r.id, to, r.node.Commit(), r.node.Leader()
	r.worker.Reply(reply)
}

func (r *Replica) answer(to codec.Caller, index uint64, data []byte) {
	r.worker.Reply(codec.Reply{Shard: r.id, Caller: to, Index: index, Data: data})
}

func (r *Replica) status(q *codec.Request) error {
	if !r.node.Leading() {
		return raft.ErrNotLeader
	}
	r.answer(q.Caller, r.node.Commit(), codec.EncodeStatus(r.Status()))
	return nil
}

// awaited is a request that is answered when an entry commits.
type awaited struct {
	caller codec.Caller
	index  uint64
}

// maxAwaited bounds the administrative requests that wait on one shard.
const maxAwaited = 64

func (r *Replica) administer(q *codec.Request) (err error) {
	if len(r.extra().awaited) >= maxAwaited {
		return shard.ErrBusy
	}
	// A retry must not finish or cancel a later change than its caller saw.
	if c := r.node.Config(); q.Index != 0 && q.Index != c.Index && r.node.Leading() {
		return fmt.Errorf("%w: the shard has moved on, and is %v since index %d", shard.ErrWrongPhase, c.Phase, c.Index)
	}
	if q.Op == codec.OpChange && r.node.Leading() && r.splitAhead() {
		return raft.ErrNotYet
	}
	var index uint64
	switch q.Op {
	case codec.OpFinish:
		index, err = r.node.FinishChange()
	case codec.OpCancel:
		index, err = r.node.CancelChange()
	case codec.OpChecksum:
		index, err = r.node.Propose(raft.EntryChecksum, nil)
	default:
		var change shard.Change
		if change, err = codec.DecodeChange(q.Data); err == nil {
			index, err = r.node.BeginChange(change)
		}
	}
	if err == nil {
		r.rare.awaited = append(r.rare.awaited, awaited{q.Caller, index})
	}
	return err
}

// settleAwaited goes by the term and not by leadership, since the commit of a
// final configuration may be what ended that.
func (r *Replica) settleAwaited() {
	if r.rare == nil || r.node.Term() != r.leadTerm {
		return
	}
	r.rare.awaited = slices.DeleteFunc(r.rare.awaited, func(a awaited) bool {
		if a.index <= r.node.Commit() {
			r.answer(a.caller, a.index, nil)
		}
		return a.index <= r.node.Commit()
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
	resting := r.leadTerm != 0 && x.transferTerm == r.leadTerm && r.worker.Ticks() < x.transferAfter
	if m, _ := r.node.Config().On(to); resting && to != r.shared.Host && m.Before == raft.Voter {
		return raft.ErrNotYet
	}
	if err := r.node.Transfer(to, true); err != nil {
		return err
	}
	if to == r.shared.Host {
		r.answer(q.Caller, r.node.Commit(), nil)
		return nil
	}
	x.transferTerm, x.transferAfter = r.leadTerm, r.worker.Ticks()+transferRestTicks
	return raft.ErrNotYet
}
