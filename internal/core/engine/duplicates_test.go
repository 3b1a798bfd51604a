package engine_test

import (
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// attempt starts a write that is large enough for the leader to look for its duplicates.
func (h *host) attempt() *engine.Call {
	return h.submit(1, codec.OpWrite, make([]byte, 1<<10), &engine.Detail{ID: shard.RequestID{Client: 7, Seq: 1}})
}

func TestAnAttemptAfterTheReplyIsAnsweredToo(t *testing.T) {
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	// No tick passes, so the leader has only the reply by which to forget the write.
	for _, h := range []*host{a, b, a} {
		call := h.attempt()
		if cl.settle(); !call.Done() {
			t.Fatalf("an attempt through %v waits for a reply that was already sent", h)
		}
	}
	cl.agree(1, 1, a, b, c)
}

func TestOnlySoManyAttemptsWaitForOneWrite(t *testing.T) {
	const excess = 3
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	refused := 0
	cl.lose = func(m *codec.Message) bool { return m.Kind == raft.MsgAccept }
	cl.loseReply = func(r *codec.Reply) bool {
		if r.Code == codec.CodeBusy {
			refused++
		}
		return false
	}
	var calls []*engine.Call
	for range 1 + engine.MaxDuplicates + excess {
		calls = append(calls, b.attempt())
	}
	if cl.settle(); refused != excess {
		t.Errorf("%d attempts were refused, want %d", refused, excess)
	}
	cl.lose = nil
	cl.ticksFor(calls[:1+engine.MaxDuplicates]...)
	cl.agree(1, 1, a, b, c)
}

// A host that has restarted may use a token again.
func TestAWaitingAttemptTakesNoReplyOfAnotherShard(t *testing.T) {
	cl := newCluster(t, 3, func(c *engine.Config) { c.Workers = 1 })
	a, b, c := cl.abc()
	cl.create(plain, 1, 2, a, b, c)
	forward := func(id shard.ID) {
		frame := codec.AppendHeader(nil, codec.Header{Epoch: 1, ToEpoch: 1, Sequence: 1000 + uint64(id)})
		cl.must(a.Deliver(b.id, transport.Log, codec.AppendRequest(frame, &codec.Request{
			Shard: id, Caller: codec.Caller{Host: b.id, Token: 2}, Op: codec.OpWrite,
			Command: codec.Command{ID: shard.RequestID{Client: 7, Seq: 1}, Data: make([]byte, 1<<10)},
		})))
		cl.settle()
	}
	cl.lose = func(m *codec.Message) bool { return m.Shard == 1 && m.Kind == raft.MsgAccept }
	forward(1)
	waiting := c.attempt()
	cl.settle()
	cl.loseReply = func(r *codec.Reply) bool {
		if r.Caller.Host == c.id {
			t.Errorf("before its write was committed, the attempt got %+v", r)
		}
		return false
	}
	forward(2)
	cl.agree(2, 1, a)
	cl.lose, cl.loseReply = nil, nil
	cl.result(waiting)
	cl.agree(1, 1, a, c)
}
