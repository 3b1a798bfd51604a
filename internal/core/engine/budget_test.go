package engine_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

func TestF33TheUncommittedLogIsBoundedAcrossLeaders(t *testing.T) {
	const memory, size = 1 << 20, 8 << 10
	const share = memory / 2 / 4
	cl := newCluster(t, 3, func(c *engine.Config) { c.MemoryBytes = memory })
	cl.leaveLeadersBe()
	cl.create(plain, 1, 1, cl.hosts...)
	cl.lose = func(m *codec.Message) bool { return m.Kind == raft.MsgAccept }
	leader, leaders := cl.hosts[0], map[*host]bool{}
	// The attempts are at one write. They differ in Since, or else the leader would log only the first.
	id := shard.RequestID{Client: 1, Seq: 1}
	for term := range 6 {
		leaders[leader] = true
		var last *engine.Call
		for range 3 {
			ctx, cancel := context.WithCancel(t.Context())
			for range 8 {
				last = new(engine.Call)
				id.Since++
				leader.Submit(ctx, last, 1, codec.OpWrite, make([]byte, size), &engine.Detail{ID: id})
			}
			cl.tick(2)
			cancel()
			cl.tick(2)
		}
		if _, err := cl.outcome(last); !errors.Is(err, shard.ErrBusy) || errors.Is(err, shard.ErrOutcomeUnknown) {
			t.Fatalf("leader %d: a write past the limit got %v", term, err)
		}
		n := leader.replica(1)
		if tail, counted := n.Log().BytesAfter(n.Log().Commit()), leader.Usage().Uncommitted; tail < share/2 || tail > share+size || counted != tail {
			t.Fatalf("leader %d has %d bytes uncommitted and counts %d; the limit is %d", term, tail, counted, share)
		}

		old := leader
		cl.sever(old)
		cl.within(5*timeout, "another host leads", func() bool {
			leader = cl.hosts[cl.random.IntN(3)]
			return leader != old && leader.leads(1)
		})
		clear(cl.cut)
		cl.tick(timeout)
	}
	cl.heal()
	leader.write(1)
	cl.agree(1, 2, cl.hosts...)
	cl.awaitSleep()
	for _, h := range cl.hosts {
		if used := h.Usage(); used != (engine.Usage{Log: used.Log}) || len(leaders) < 2 {
			t.Errorf("after %d leaders, idle host %v counts %+v", len(leaders), h, used)
		}
	}
}

func TestF34ASlowFollowerStaysWithinItsMemory(t *testing.T) {
	for _, load := range []struct{ shards, size int }{{500, 32 << 10}, {3, shard.MaxCommandBytes}} {
		t.Run(fmt.Sprint(load.shards, " shards"), func(t *testing.T) { catchUpSlowly(t, shard.ID(load.shards), load.size) })
	}
}

func catchUpSlowly(t *testing.T, shards shard.ID, size int) {
	const memory = 2 << 20
	cl := newCluster(t, 3, func(c *engine.Config) {
		c.Workers, c.LogBytes, c.MemoryBytes = 1, 1<<30, 256<<20
		if c.Host == 3 {
			c.MemoryBytes = memory
		}
	})
	a, b, c := cl.abc()
	cl.create(plain, 1, shards+1, a, b, c)
	term := a.status(1).Term
	cl.sever(c)
	cl.tick(timeout)
	for id := range shards {
		cl.result(a.startWrite(id+1, size))
	}

	// A budget has a reserve as large as itself. One turn's frames may exceed what
	// is left, and what was waiting for the disk goes on to wait for apply.
	unsynced := int64(memory/2 + memory/4 + max(size, 1<<20))
	unapplied := memory + unsynced
	var peak engine.Usage
	cl.watch = func() {
		used := c.Usage()
		peak.Unsynced, peak.Unapplied = max(peak.Unsynced, used.Unsynced), max(peak.Unapplied, used.Unapplied)
		if used.Unsynced > unsynced || used.Unapplied > unapplied || used.Retained > unapplied {
			t.Fatalf("with %d bytes of memory, c holds %+v", memory, used)
		}
	}
	cl.heal()
	var writes uint64
	for _, stage := range []string{"log", "apply"} {
		c.stalled = map[string]bool{stage: true}
		for range timeout + 2 {
			cl.tick(1)
			call := a.startWrite(shards+1, 8)
			if cl.settle(); !call.Done() || !a.Live(c.id) || c.status(1).Leader != a.id {
				t.Fatalf("with c's %s stalled, a write waits or heartbeats are lost:\n%s", stage, cl.describe(1))
			}
			writes++
		}
	}
	if peak.Unsynced < memory/4 || peak.Unapplied < memory/2 {
		t.Errorf("the budgets were never spent: the peaks are %+v", peak)
	}
	clear(c.stalled)
	cl.awaitSleep()
	cl.agree(shards, 1, a, b, c)
	cl.agree(shards+1, writes, a, b, c)
	if a.status(1).Term != term {
		t.Errorf("term %d has ended:\n%s", term, cl.describe(1))
	}
}

func TestAHotShardStarvesNoOther(t *testing.T) {
	const hot, quiet = 1, 2
	cl := newCluster(t, 3, func(c *engine.Config) { c.Workers, c.LogBytes, c.MemoryBytes = 1, 1<<30, 128<<20 })
	a, b, c := cl.abc()
	cl.create(plain, hot, quiet, a, b, c)
	roundsForAWrite := func() (rounds int) {
		call := a.startWrite(quiet, 8)
		for ; !call.Done() && cl.round(); rounds++ {
		}
		cl.result(call)
		return rounds
	}
	alone := roundsForAWrite()

	var flood []*engine.Call
	for range 300 {
		flood = append(flood, a.startWrite(hot, 64<<10))
	}
	cl.round()
	if beside := roundsForAWrite(); beside > alone+4 {
		t.Errorf("a write takes %d rounds alone, and %d beside a hot shard", alone, beside)
	}
	refused := 0
	for _, call := range flood {
		if _, err := cl.outcome(call); errors.Is(err, shard.ErrBusy) {
			refused++
		}
	}
	if refused == 0 {
		t.Error("the hot shard never reached its share")
	}
	cl.agree(hot, uint64(len(flood)-refused), a, b, c)
}
