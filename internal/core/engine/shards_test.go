package engine_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/testing/testmachine"
	"github.com/rafthost/raft-host/shard"
)

// A flavour is a kind of machine and the size of its snapshots.
type flavour struct {
	kind    string
	padding int
}

var (
	plain  = flavour{kind: testmachine.Memory}
	onDisk = flavour{kind: testmachine.Disk}
)

// eachFlavour runs a test in memory and on disk, with inline images and with files.
func eachFlavour(t *testing.T, test func(*testing.T, flavour)) {
	for _, kind := range []string{testmachine.Memory, testmachine.Disk} {
		t.Run(kind+"/inline", func(t *testing.T) { test(t, flavour{kind, 300}) })
		t.Run(kind+"/file", func(t *testing.T) { test(t, flavour{kind, 5000}) })
	}
}

func hostIDs(hosts ...*host) (ids []shard.HostID) {
	for _, h := range hosts {
		ids = append(ids, h.id)
	}
	return ids
}

// create makes shards first to last, and waits until they sleep. The first of
// the voters leads them all, and is their first choice of leader.
func (c *cluster) create(f flavour, first, last shard.ID, voters ...*host) {
	c.t.Helper()
	var specs []codec.NewShard
	for id := first; id <= last; id++ {
		ids := hostIDs(voters...)
		at := int(id) % len(ids)
		ids[0], ids[at] = ids[at], ids[0]
		specs = append(specs, codec.NewShard{ID: id, Kind: f.kind, Params: testmachine.Padding(f.padding), Voters: ids})
	}
	for _, h := range voters {
		h.Create(specs, c.must)
	}
	c.tick(1)
	c.awaitSleep()
	if !voters[0].leads(first) || !voters[0].leads(last) {
		c.t.Fatalf("host %v should lead:\n%s", voters[0], c.describe(first))
	}
}

// count returns how many of the host's replicas pass a test.
func (h *host) count(test func(*replica.Replica) bool) (n int) {
	if h.up() {
		h.Peek(func(_ shard.ID, r *replica.Replica) {
			if test(r) {
				n++
			}
		})
	}
	return n
}

func awake(r *replica.Replica) bool   { return r.Running() && !r.Raft().Asleep }
func leading(r *replica.Replica) bool { return r.Raft().Leading }

func (c *cluster) awaitSleep() {
	c.t.Helper()
	c.within(10*timeout, "all shards sleep", func() bool {
		return !slices.ContainsFunc(c.hosts, func(h *host) bool { return h.count(awake) > 0 })
	})
}

// replica returns the host's replica of a shard, or nil.
func (h *host) replica(id shard.ID) (found *replica.Replica) {
	if h.up() {
		h.Peek(func(at shard.ID, r *replica.Replica) {
			if at == id {
				found = r
			}
		})
	}
	return found
}

// status is zero for a host that has no replica.
func (h *host) status(id shard.ID) shard.Status {
	if r := h.replica(id); r != nil {
		return r.Status()
	}
	return shard.Status{}
}

func (h *host) leads(id shard.ID) bool { return h.status(id).Leader == h.id }

// saw counts the host's events of one kind.
func (h *host) saw(kind replica.EventKind) (n int) {
	for _, e := range h.events {
		if e.Kind == kind {
			n++
		}
	}
	return n
}

func (c *cluster) describe(id shard.ID) string {
	var b strings.Builder
	for _, h := range c.hosts {
		s := h.status(id)
		fmt.Fprintf(&b, "%v: up %t, leader %d, term %d, last %d, commit %d, applied %d, asleep %t, %v %d %s\n",
			h, h.up(), s.Leader, s.Term, s.Last, s.Commit, s.Applied, s.Asleep, s.Membership.Phase, s.Membership.Voters, s.Failure)
	}
	return b.String()
}

func (h *host) submit(id shard.ID, op codec.Op, data []byte, detail *engine.Detail) *engine.Call {
	call := new(engine.Call)
	h.Submit(context.Background(), call, id, op, data, detail)
	return call
}

func (h *host) startWrite(id shard.ID, size int) *engine.Call {
	return h.submit(id, codec.OpWrite, make([]byte, size), nil)
}

// startOnce starts a write under a client's own identity.
func (h *host) startOnce(id shard.ID, request shard.RequestID) *engine.Call {
	return h.submit(id, codec.OpWrite, fmt.Append(nil, request.Client, request.Seq), &engine.Detail{ID: request})
}

func (c *cluster) outcome(call *engine.Call) ([]byte, error) {
	c.t.Helper()
	c.within(10*timeout, "the call has an outcome", call.Done)
	return call.Wait()
}

func (c *cluster) result(call *engine.Call) testmachine.State {
	c.t.Helper()
	b, err := c.outcome(call)
	c.must(err)
	return testmachine.Parse(b)
}

func (h *host) write(id shard.ID) testmachine.State {
	h.cluster.t.Helper()
	return h.cluster.result(h.startWrite(id, 8))
}

func (h *host) read(id shard.ID) testmachine.State {
	h.cluster.t.Helper()
	return h.cluster.result(h.submit(id, codec.OpRead, nil, nil))
}

// holds returns the state of the host's own replica.
func (h *host) holds(id shard.ID) testmachine.State {
	h.cluster.t.Helper()
	return h.cluster.result(h.submit(id, codec.OpReadStale, nil, &engine.Detail{At: h.id}))
}

// agree waits until the hosts' replicas all hold one state, of so many writes.
func (c *cluster) agree(id shard.ID, writes uint64, hosts ...*host) {
	c.t.Helper()
	want := hosts[0].read(id)
	if want.Count != writes {
		c.t.Fatalf("shard %d has run %d writes, want %d", id, want.Count, writes)
	}
	for _, h := range hosts {
		c.within(10*timeout, fmt.Sprintf("host %v holds %v in shard %d", h, want, id), func() bool {
			r := h.replica(id)
			return r != nil && r.Serving() && h.holds(id) == want
		})
	}
}

// change gives a shard new members through a host that remains one of them.
func (h *host) change(id shard.ID, voters []*host, learners ...*host) {
	c := h.cluster
	c.t.Helper()
	call := h.submit(id, codec.OpChange, codec.EncodeChange(shard.Change{Voters: hostIDs(voters...), Learners: hostIDs(learners...)}), nil)
	c.result(call)
	c.within(10*timeout, "the change has ended", func() bool {
		m := h.status(id).Membership
		return m.Phase == shard.Stable && m.Committed && m.Index > call.Index()
	})
}

// smallMemory has a leader keep 64 KiB of log for a follower that lags.
func smallMemory(c *engine.Config) { c.MemoryBytes = 256 << 10 }

// outrun writes until the leader has dropped what an absent follower needs, and
// returns how many writes that took.
func (h *host) outrun(id shard.ID) (writes uint64) {
	h.cluster.t.Helper()
	for last := h.status(id).Last; h.replica(id).Log().Evicted() <= last; writes++ {
		h.cluster.result(h.startWrite(id, 16<<10))
	}
	return writes
}
