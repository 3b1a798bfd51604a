package engine_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

// startSplit makes shard 2 of shard 1.
func (h *host) startSplit(f flavour) *engine.Call {
	return h.submit(1, codec.OpSplit, codec.EncodeSplit(2, testmachine.Padding(f.padding)), nil)
}

// delaySplit splits shard 1 while a host hears nothing of that shard.
func delaySplit(t *testing.T) *cluster {
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	a.write(1)
	cl.lose = func(m *codec.Message) bool {
		return m.To.Host == c.id && (m.Shard == 1 || m.Kind == raft.MsgSnapshot)
	}
	cl.result(a.startSplit(plain))
	a.write(2)
	if r := c.replica(2); r == nil || r.Log().Last() != 0 {
		t.Fatalf("c should have an empty child:\n%s", cl.describe(2))
	}
	return cl
}

func TestASplitCopiesNoDataBetweenHosts(t *testing.T) {
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	a.write(1)
	cl.lose = func(m *codec.Message) bool {
		if m.Kind == raft.MsgSnapshot {
			t.Errorf("shard %d sent a snapshot", m.Shard)
		}
		return false
	}
	cl.result(b.startSplit(plain))
	c.write(2)
	cl.agree(2, 2, a, b, c)
	cl.agree(1, 1, a, b, c)
}

// The child inherits its parent's table of results, and runs on the other worker.
func TestAChildWhoseIDDiffersInTheHighestBitMistakesNoWriteForARetry(t *testing.T) {
	const child = 1 + 1<<63
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(plain, 1, 1, a, b, c)
	a.write(1)
	cl.result(b.submit(1, codec.OpSplit, codec.EncodeSplit(child, testmachine.Padding(plain.padding)), nil))
	a.write(child)
	a.write(child)
	cl.agree(child, 3, a, b, c)
}

func TestAMachineOnDiskThatReservesNothingIsNotSplit(t *testing.T) {
	cl := newCluster(t, 3)
	a, b, c := cl.abc()
	cl.create(onDisk, 1, 1, a, b, c)
	if _, err := cl.outcome(b.startSplit(onDisk)); !errors.Is(err, shard.ErrRejected) || a.replica(2) != nil {
		t.Fatalf("got %v", err)
	}
	a.restart()
	b.write(1)
	cl.agree(1, 1, a, b, c)
}

func TestF38ASplitKeepsTheVoteOfItsEmptyChild(t *testing.T) {
	cl := delaySplit(t)
	a, b, c := cl.abc()
	term := a.status(2).Term + 5
	last := raft.Position{Index: a.status(2).Last, Term: a.status(2).Term}
	// From here on the test speaks for the child's other members.
	parentHeld, answers := true, map[shard.HostID]bool{}
	cl.lose = func(m *codec.Message) bool {
		if m.Kind == raft.MsgVoteReply && m.From.Host == c.id && m.Term == term {
			answers[m.To.Host] = m.Granted
		}
		return m.Shard == 2 || parentHeld && m.To.Host == c.id
	}
	votesFor := func(h *host) bool {
		t.Helper()
		clear(answers)
		cl.deliver(codec.Message{Shard: 2, Message: raft.Message{
			Kind: raft.MsgVote, Transfer: true, Term: term, Last: last,
			From: h.replica(2).Raft().Self, To: c.replica(2).Raft().Self,
		}})
		granted, answered := answers[h.id]
		if !answered {
			t.Fatalf("c did not answer %v", h)
		}
		return granted
	}
	if !votesFor(a) {
		t.Fatal("the empty child did not vote")
	}
	parentHeld = false
	a.write(1)
	cl.within(10*timeout, "c has split", func() bool { return c.status(2).Last != 0 })
	if votesFor(b) {
		t.Fatal("the split erased the vote")
	}
	c.restart()
	cl.tick(1)
	if votesFor(b) || !votesFor(a) {
		t.Fatal("the restart erased the vote")
	}
	cl.heal()
	cl.agree(2, 2, a, b, c)
}

func TestF38ALateSplitRevivesNoChildThatWasRemovedOrReplaced(t *testing.T) {
	for _, replaced := range []bool{false, true} {
		cl := delaySplit(t)
		a, b, c := cl.abc()
		first := c.replica(2).Raft().Self
		cl.lose = func(m *codec.Message) bool { return m.To.Host == c.id && m.Shard == 1 }
		a.change(2, []*host{a, b})
		cl.within(10*timeout, "c has dropped the child", func() bool { return c.replica(2) == nil })
		a.write(2)
		if replaced {
			a.change(2, []*host{a, b, c})
		}
		cl.heal()
		a.write(1)
		for range 2 {
			cl.agree(1, 2, a, b, c)
			if r := c.replica(2); (r != nil) != replaced || replaced && r.Raft().Self == first {
				t.Fatalf("the split revived the child:\n%s", cl.describe(2))
			}
			if replaced {
				cl.agree(2, 3, a, b, c)
			}
			c.restart()
		}
	}
}

func TestAPowerCutAtAnyStepOfASplitLosesNoChild(t *testing.T) {
	for _, f := range []flavour{{testmachine.Memory, 300}, {testmachine.Memory, 5000}} {
		for step, wasCut := 1, true; wasCut; step++ {
			// Alone, the host has nobody to get the child from.
			cl := newCluster(t, 1)
			cl.random = rand.New(rand.NewPCG(uint64(step), 0))
			a := cl.hosts[0]
			cl.create(f, 1, 1, a)
			want := a.write(1)
			cut := a.cutPowerAt(step)
			call := a.startSplit(f)
			cl.within(10*timeout, "the split ends", func() bool { return cut() || call.Done() })
			wasCut = cut()
			a.restart()
			a.write(1)
			entries := a.replica(1).Log().Last() - raft.Origin.Index
			// Two terms began, and two writes ran.
			if logged := entries == 5; !slices.Contains([]uint64{4, 5}, entries) || logged != (a.replica(2) != nil) || !wasCut && !logged {
				t.Fatalf("after a cut at step %d the parent has %d entries, and the child is\n%s", step, entries, cl.describe(2))
			} else if logged && a.read(2) != want {
				t.Fatalf("after a cut at step %d the child holds %v, want %v", step, a.read(2), want)
			}
		}
	}
}
