package replica

import (
	"context"
	"fmt"

	"github.com/rafthost/raft-host/internal/base/feedfmt"
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// queriesPerView bounds how long a view keeps old state from being freed.
const queriesPerView = 16

// longReads are the queries of one machine that a [shard.Viewer] answers beside Apply.
// They belong to whoever runs the machine.
//
// A query joins them only once the machine has applied all that it must see. Any later
// state is as good, so it can wait for the next view, and one view at a time is enough.
type longReads struct {
	waiting runq.FIFO[longRead]
	bytes   int64
}

type longRead struct {
	ctx    context.Context
	caller codec.Caller
	query  []byte
}

func (rd *longRead) size() int64 { return int64(len(rd.query)) + readOverhead }

func (m *Machine) isLong(query []byte) bool {
	return m.viewer != nil && m.shared.Reads != nil && string(query) != codec.KindQuery && !feedfmt.IsRequest(query) && m.viewer.IsLong(query)
}

// addLongRead reports false if there is no room for the read.
func (m *Machine) addLongRead(rd longRead) bool {
	idle := m.long == nil
	if idle {
		m.long = new(longReads)
	} else if !m.shared.Unapplied.Admits(m.long.bytes, rd.size()) {
		return false
	}
	m.shared.Unapplied.Add(rd.size())
	m.long.bytes += rd.size()
	m.long.waiting.Push(rd)
	if idle {
		m.nextView()
	}
	return true
}

// nextView hands the oldest long reads to the read pool, with a view of their own. It
// runs in a step of the machine, when the last view is closed and nothing is staged.
func (m *Machine) nextView() {
	if m.long.waiting.Len() == 0 {
		m.long = nil
		return
	}
	v := &readView{machine: m, index: m.reached.Index}
	for wanted := 0; wanted < queriesPerView && m.long.waiting.Len() > 0; {
		rd := m.long.waiting.Pop()
		m.long.bytes -= rd.size()
		if v.reads = append(v.reads, rd); rd.ctx.Err() == nil {
			wanted++
		}
	}
	m.monitor.enter(methodView)
	m.guard(func() error {
		view, err := m.viewer.View()
		if err == nil {
			v.view = view
		}
		return wrap("taking a view", err)
	})
	m.beginUse()
	m.shared.Reads.Push(v.answerOne)
}

// A readView is a view and the reads that it has yet to answer.
type readView struct {
	machine *Machine
	view    shard.View // nil if the machine has failed
	index   uint64
	reads   []longRead
}

// answerOne goes to the back of the pool's queue after each query, so shards take turns.
func (v *readView) answerOne() {
	m := v.machine
	var replies []codec.Reply
	for ran := false; !ran && len(v.reads) > 0; v.reads = v.reads[1:] {
		rd := &v.reads[0]
		reply := codec.Reply{Shard: m.info.ID, Caller: rd.caller, Code: codeCallerLeft}
		if ran = rd.ctx.Err() == nil && m.shared.Context.Err() == nil; ran {
			reply = v.answer(rd)
		}
		replies = append(replies, reply)
		m.shared.Unapplied.Add(-rd.size())
	}
	m.worker.PostReplies(replies)
	if len(v.reads) > 0 {
		m.shared.Reads.Push(v.answerOne)
		return
	}
	if v.view != nil {
		err := protect(func() error { return m.monitored(ReadPool, methodCloseView, v.view.Close) })
		m.guard(func() error { return wrap("closing a view", err) })
	}
	m.endUse()
	m.worker.Post(func() { m.enqueueFunc(m.nextView) })
}

func (v *readView) answer(rd *longRead) codec.Reply {
	m := v.machine
	ctx, cancel := context.WithCancel(rd.ctx)
	defer cancel()
	defer context.AfterFunc(m.shared.Context, cancel)()
	reply := codec.Reply{Shard: m.info.ID, Caller: rd.caller, Code: codec.CodeNotHere}
	m.guard(func() error {
		return m.monitored(ReadPool, methodQueryView, func() error {
			data, err := v.view.Query(ctx, rd.query)
			if reply = m.queryReply(rd.caller, v.index, data, err); err != nil && ctx.Err() != nil {
				reply.Code, reply.Data = codeCallerLeft, nil
			}
			return nil
		})
	})
	return reply
}

// codeCallerLeft answers a query that was dropped because its context had ended. The
// router takes it as a call that found no room in time.
const codeCallerLeft = codec.CodeBusy

func (m *Machine) queryReply(caller codec.Caller, index uint64, data []byte, err error) codec.Reply {
	reply := codec.Reply{Shard: m.info.ID, Caller: caller, Index: index, Data: data}
	if err != nil {
		reply.Code, reply.Data = codec.CodeQuery, fmt.Appendf(nil, "%v: %v", shard.ErrQuery, err)
	}
	limitResult(&reply)
	return reply
}
