package replica

import (
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// Handle takes a request, and keeps its Data. Every request gets one reply.
func (r *Replica) Handle(q *codec.Request) {
	if r.opening != nil {
		r.refuse(q.Caller, raft.ErrNotLeader)
		return
	}
	r.noteLeadership()
	if r.Blocked() && r.Leading() && q.Op.NeedsMachine() {
		r.worker.Reply(codec.Reply{Shard: r.id, Caller: q.Caller, Code: codec.CodeNotYet, Index: r.Log().Commit(), Data: []byte(r.WhereStuck())})
		return
	}
	var err error
	switch q.Op {
	case codec.OpWrite:
		err = r.writes.add(q)
	case codec.OpRead, codec.OpReadIndex:
		err = r.reads.add(q)
	case codec.OpReadStale, codec.OpReadAt:
		err = r.reads.addLocal(q)
	case codec.OpStatus:
		err = r.status(q)
	case codec.OpChange:
		err = r.ensureOptional().admin.awaitCommit(q.Caller, func() (uint64, error) { return r.ensureOptional().admin.beginChange(q) })
	case codec.OpFinish, codec.OpCancel:
		err = r.ensureOptional().admin.awaitCommit(q.Caller, func() (uint64, error) { return r.ensureOptional().admin.endChange(q) })
	case codec.OpChecksum:
		err = r.ensureOptional().admin.awaitCommit(q.Caller, func() (uint64, error) { return r.node.Propose(raft.EntryChecksum, nil) })
	case codec.OpSplit:
		err = r.ensureOptional().splits.propose(q)
	case codec.OpTransfer:
		err = r.ensureOptional().admin.transfer(q)
	case codec.OpChecksumAt:
		err = r.ensureOptional().checksums.answer(q)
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
		if to.Host != r.shared.Host {
			reply.Data = []byte(r.MissingQuorum())
		}
	case errors.Is(err, raft.ErrNotYet):
		reply.Code = codec.CodeNotYet
	case errors.Is(err, shard.ErrBusy):
		reply.Code = codec.CodeBusy
	case errors.Is(err, errLost):
		reply.Code = codec.CodeUnknown
	default:
		reply = codec.Refusal(err)
	}
	reply.Shard, reply.Caller, reply.Index, reply.Leader = r.id, to, r.Log().Commit(), r.Leader()
	r.worker.Reply(reply)
}

func (r *Replica) answer(to codec.Caller, index uint64, data []byte) {
	r.worker.Reply(codec.Reply{Shard: r.id, Caller: to, Index: index, Data: data})
}

func (r *Replica) status(q *codec.Request) error {
	if q.Index != codec.StatusOfAnyReplica && !r.Leading() {
		return raft.ErrNotLeader
	}
	if r.spec.Kind == "" { // it has yet to get a snapshot
		r.worker.Reply(codec.Reply{Shard: r.id, Caller: q.Caller, Code: codec.CodeNotHere, Leader: r.Leader()})
		return nil
	}
	r.answer(q.Caller, r.Log().Commit(), r.EncodeStatus())
	return nil
}

// EncodeStatus returns as much of the replica's status as the cluster's level can carry.
func (r *Replica) EncodeStatus() []byte {
	s := r.Status()
	if r.shared.Level() == level.First {
		s.StuckIn = ""
		for i := range s.Members {
			s.Members[i].Stuck, s.Members[i].Outpaced = false, false
		}
	}
	return codec.EncodeStatus(s)
}
