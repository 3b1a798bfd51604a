package replica

import (
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// reads are the linearizable reads that cannot be answered yet.
type reads struct {
	r *Replica
	// unconfirmed wait, on a leader, for their round and their index.
	unconfirmed runq.FIFO[read]
	// confirmed wait, on a follower, for an index that the leader has given.
	confirmed runq.FIFO[read]
	bytes     int64
}

type read struct {
	raft.ReadTicket
	caller codec.Caller
	query  []byte
	// indexOnly is set when a follower will answer the query itself.
	indexOnly bool
}

// readOverhead is about what a waiting read takes besides its query.
const readOverhead = 64

func (rd *read) size() int64 { return int64(len(rd.query)) + readOverhead }

func (rs *reads) add(q *codec.Request) (err error) {
	rd := read{caller: q.Caller, query: q.Data, indexOnly: q.Op == codec.OpReadIndex}
	if rd.ReadTicket, err = rs.r.node.Read(); err != nil {
		return err
	}
	if rd.indexOnly {
		rs.r.node.SendCommitEarly(rd.caller.Host, rd.Index)
	}
	return rs.push(&rs.unconfirmed, rd)
}

// addLocal takes a read that needs no confirmation: a stale one, or one whose
// index the leader has confirmed.
func (rs *reads) addLocal(q *codec.Request) error {
	rd := read{ReadTicket: raft.ReadTicket{Index: q.Index}, caller: q.Caller, query: q.Data}
	switch {
	case !rs.r.Serving() || rd.Index > rs.r.queued && rs.r.Leader() == 0:
		return raft.ErrNotLeader
	case rd.Index > rs.r.queued:
		return rs.push(&rs.confirmed, rd)
	case !rs.r.shared.Unapplied.Admits(rs.r.unapplied(), rd.size()):
		return shard.ErrBusy
	}
	rs.query(rd)
	return nil
}

func (rs *reads) push(queue *runq.FIFO[read], rd read) error {
	if !rs.r.shared.Unapplied.Admits(rs.r.unapplied()+rs.bytes, rd.size()) {
		return shard.ErrBusy
	}
	rs.bytes += rd.size()
	queue.Push(rd)
	return nil
}

func (rs *reads) pop(queue *runq.FIFO[read]) read {
	rd := queue.Pop()
	rs.bytes -= rd.size()
	return rd
}

// release queues each read that is due behind the entries that it must see.
func (rs *reads) release() {
	for q := &rs.unconfirmed; q.Len() > 0; {
		if rd := q.Front(); rd.Round > rs.r.node.ConfirmedRound() || rd.Index > rs.r.queued {
			break
		}
		if rd := rs.pop(q); rd.indexOnly {
			rs.r.answer(rd.caller, rd.Index, nil)
		} else {
			rs.query(rd)
		}
	}
	for q := &rs.confirmed; q.Len() > 0 && q.Front().Index <= rs.r.queued; {
		rs.query(rs.pop(q))
	}
}

func (rs *reads) query(rd read) {
	rs.r.worker.Observer().Querying(rd.caller)
	rs.r.machine.enqueueQuery(rs.r.worker.ContextOf(rd.caller), rd.query, rd.caller)
}

func (rs *reads) abandon(queue *runq.FIFO[read]) {
	for queue.Len() > 0 {
		rs.r.refuse(rs.pop(queue).caller, raft.ErrNotLeader)
	}
}
