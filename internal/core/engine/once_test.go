package engine_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

func TestE15ARetryFindsItsResultOnAReplicaRebuiltFromASnapshot(t *testing.T) {
	eachFlavour(t, func(t *testing.T, f flavour) {
		cl := newCluster(t, 3, smallMemory)
		a, b, c := cl.abc()
		cl.create(f, 1, 1, a, b)
		id := shard.RequestID{Client: 7, Seq: 1}
		first := cl.result(a.startOnce(1, id))
		a.write(1)
		c.change(1, []*host{c})
		c.restart()
		if again := cl.result(c.startOnce(1, id)); again != first || c.saw(replica.SnapshotInstalled) != 1 {
			t.Errorf("after %d installs the retry got %v, and the write %v", c.saw(replica.SnapshotInstalled), again, first)
		}
		cl.agree(1, 2, c)
	})
}

// sameChecksums compares the replicas' snapshots, which include their tables of results.
func (c *cluster) sameChecksums(id shard.ID, hosts ...*host) {
	c.t.Helper()
	entry, sums := hosts[0].submit(id, codec.OpChecksum, nil, nil), map[string]bool{}
	c.result(entry)
	for _, h := range hosts {
		sum, err := c.outcome(h.submit(id, codec.OpChecksumAt, nil, &engine.Detail{At: h.id, Index: entry.Index()}))
		c.must(err)
		sums[string(sum)] = true
	}
	if len(sums) != 1 {
		c.t.Fatalf("the replicas have %d different hashes", len(sums))
	}
}

func TestF35IncrementsCountOnceThroughACrashAtEveryStep(t *testing.T) {
	for _, voters := range []int{1, 3} {
		t.Run(fmt.Sprint(voters, " voters"), func(t *testing.T) {
			eachFlavour(t, func(t *testing.T, f flavour) { crashWhileCounting(t, f, voters) })
		})
	}
}

func crashWhileCounting(t *testing.T, f flavour, voters int) {
	cl := newCluster(t, voters+1, smallMemory)
	members, front := cl.hosts[:voters], cl.hosts[voters]
	cl.create(f, 1, 1, members...)
	var writes, seq uint64
	for step := range 60 {
		victim := members[step%voters]
		if voters > 1 && step%2 == 1 {
			// The victim's next steps are those of an install.
			cl.sever(victim)
			front.read(1)
			writes += members[slices.IndexFunc(members, func(h *host) bool { return h != victim && h.leads(1) })].outrun(1)
			cl.heal()
		}
		wasCut := victim.cutPowerAt(1 + step/3)
		results := map[shard.RequestID]testmachine.State{}
		for floor := seq + 1; !wasCut(); writes++ {
			seq++
			id := shard.RequestID{Client: 1 + seq%5, Seq: seq, Floor: floor}
			call := front.startOnce(1, id)
			cl.within(10*timeout, "the write ends or the power fails", func() bool { return call.Done() || wasCut() })
			if cl.tick(1); wasCut() {
				victim.restart()
			}
			results[id] = cl.result(call)
		}
		for id, first := range results {
			if again := cl.result(victim.startOnce(1, id)); again != first {
				t.Fatalf("step %d: %+v got %v, and its retry %v", step, id, first, again)
			}
		}
		cl.agree(1, writes, members...)
		cl.sameChecksums(1, members...)
	}
	if voters > 1 && members[0].saw(replica.SnapshotInstalled) == 0 {
		t.Error("no snapshot was installed")
	}
}

func TestF36ARetryGetsTheSavedResultOrElseOutcomeUnknown(t *testing.T) {
	for name, detail := range map[string]*engine.Detail{"host's identity": nil, "client's identity": {ID: shard.RequestID{Client: 99, Seq: 1}}} {
		for _, laterClients := range []uint64{1, 2} {
			t.Run(fmt.Sprint(name, " ", laterClients), func(t *testing.T) {
				cl := newCluster(t, 4, func(c *engine.Config) { c.MaxClients = 2 })
				a, b, c := cl.abc()
				front := cl.hosts[3]
				cl.create(plain, 1, 1, a, b, c)
				cl.loseReply = func(r *codec.Reply) bool { return r.Code == codec.CodeOK }
				call := front.submit(1, codec.OpWrite, nil, detail)
				cl.within(timeout, "the write has run", func() bool { return a.holds(1).Count == 1 })
				first := a.holds(1)
				for client := range laterClients {
					cl.result(a.startOnce(1, shard.RequestID{Client: client + 1, Seq: 1}))
				}
				a.crash()
				cl.heal()

				result, err := cl.outcome(call)
				var mayResend *shard.ExpiredError
				if evicted := laterClients == 2; !evicted && (err != nil || testmachine.Parse(result) != first) {
					t.Errorf("got %x, %v; want %v", result, err, first)
				} else if evicted && (!errors.Is(err, shard.ErrOutcomeUnknown) || errors.As(err, &mayResend)) {
					t.Errorf("got %x, %v; want an unknown outcome", result, err)
				}
				cl.tick(5 * timeout)
				cl.agree(1, 1+laterClients, b, c)
				if got := front.write(1).Count; got != 2+laterClients {
					t.Errorf("the host's next write is number %d", got)
				}
			})
		}
	}
}

func TestADuplicateIsAnsweredWhenItsShardGoesBeforeTheFirstAttemptIsApplied(t *testing.T) {
	cl := newCluster(t, 1)
	a := cl.hosts[0]
	cl.create(plain, 1, 1, a)
	a.write(1)
	a.stalled["apply"] = true
	var calls [2]*engine.Call
	for i := range calls {
		calls[i] = a.submit(1, codec.OpWrite, make([]byte, 4<<10), &engine.Detail{ID: shard.RequestID{Client: 7, Seq: 1}})
	}
	cl.tick(1)
	a.Remove([]shard.ID{1}, cl.must)
	cl.tick(2)
	clear(a.stalled)
	cl.within(3*timeout, "both attempts have an outcome", func() bool { return calls[0].Done() && calls[1].Done() })
	if _, err := calls[1].Wait(); !errors.Is(err, shard.ErrOutcomeUnknown) {
		t.Errorf("the duplicate of a committed write ended with %v", err)
	}
	if held := a.Usage().Requests; held != 0 {
		t.Errorf("the host still holds %d bytes of requests", held)
	}
}
