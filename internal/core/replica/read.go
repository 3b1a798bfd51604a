package replica

import (
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// reads are the linearizable reads that cannot be answered yet.
type reads struct {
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

func (r *Replica) read(q *codec.Request) (err error) {
	rd := read{caller: q.Caller, query: q.Data, indexOnly: q.Op == codec.OpReadIndex}
	if rd.ReadTicket, err = r.node.Read(); err != nil {
		return err
	}
	if rd.indexOnly {
		r.node.SendCommitEarly(rd.caller.Host, rd.Index)
	}
	return r.queueRead(&r.reads.unconfirmed, rd)
}

// readHere takes a read that needs no confirmation: a stale one, or one whose
// index the leader has confirmed.
func (r *Replica) readHere(q *codec.Request) error {
	rd := read{ReadTicket: raft.ReadTicket{Index: q.Index}, caller: q.Caller, query: q.Data}
	switch {
	case !r.Serving() || rd.Index > r.handed && r.Raft().Leader == 0:
		return raft.ErrNotLeader
	case rd.Index > r.handed:
		return r.queueRead(&r.reads.confirmed, rd)
	case !r.shared.Unapplied.Admits(r.unapplied(), rd.size()):
		return shard.ErrBusy
	}
	r.query(rd)
	return nil
}

func (r *Replica) queueRead(queue *runq.FIFO[read], rd read) error {
	if !r.shared.Unapplied.Admits(r.unapplied()+r.reads.bytes, rd.size()) {
		return shard.ErrBusy
	}
	r.reads.bytes += rd.size()
	queue.Push(rd)
	return nil
}

func (r *Replica) popRead(queue *runq.FIFO[read]) read {
	rd := queue.Pop()
	r.reads.bytes -= rd.size()
	return rd
}

// releaseReads queues each read that is due behind the entries that it must see.
func (r *Replica) releaseReads() {
	for q := &r.reads.unconfirmed; q.Len() > 0; {
		if rd := q.Front(); rd.Round > r.node.ConfirmedRound() || rd.Index > r.handed {
			break
		}
		if rd := r.popRead(q); rd.indexOnly {
			r.answer(rd.caller, rd.Index, nil)
		} else {
			r.query(rd)
		}
	}
	for q := &r.reads.confirmed; q.Len() > 0 && q.Front().Index <= r.handed; {
		r.query(r.popRead(q))
	}
}

func (r *Replica) query(rd read) {
	r.worker.Observer().Querying(rd.caller)
	r.machine.enqueueQuery(rd.query, rd.caller)
}

func (r *Replica) abandonReads(queue *runq.FIFO[read]) {
	for queue.Len() > 0 {
		r.refuse(r.popRead(queue).caller, raft.ErrNotLeader)
	}
}
