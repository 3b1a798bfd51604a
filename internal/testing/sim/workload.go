package sim

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/testing/swarm"
	"github.com/rafthost/raft-host/shard"
)

// A call is a request in progress on one process.
type call struct {
	engine.Call
	then func(result []byte, index uint64, err error)
}

// submit makes a call on a host, if it is up, and reports whether it is.
func (h *host) submit(g *group, op codec.Op, data []byte, detail *engine.Detail, then func([]byte, uint64, error)) bool {
	w, p := h.world, h.process
	if p == nil {
		return false
	}
	ctx, cancel := context.WithCancel(context.Background())
	if w.calm {
		w.after(calmTime, cancel)
	} else {
		w.after(w.upTo(pick(w, 100*time.Millisecond, 3*time.Second, 8*time.Second)), cancel)
	}
	c := &call{then: then}
	p.calls = append(p.calls, c)
	p.engine.Submit(ctx, &c.Call, g.spec.ID, op, data, detail)
	p.wakeStrands()
	return true
}

func (p *process) collectCalls() {
	var done []*call
	p.calls = slices.DeleteFunc(p.calls, func(c *call) bool {
		if c.Done() {
			done = append(done, c)
		}
		return len(done) > 0 && done[len(done)-1] == c
	})
	for _, c := range done {
		result, err := c.Wait()
		c.then(result, c.Index(), err)
	}
}

func (p *process) loseCalls() {
	for _, c := range p.calls {
		c.then(nil, 0, shard.ErrOutcomeUnknown)
	}
}

func (w *world) startWorkload() {
	w.every(w.tuning.requestGap, func() {
		g, h := w.anyGroup(), pick(w, w.hosts...)
		switch w.random.IntN(8) {
		case 0, 1, 2:
			g.write(h, 1+w.random.IntN(4), nil)
		case 3:
			h.submit(g, codec.OpReadStale, nil, nil, ignore)
		case 4:
			for _, h := range w.hosts {
				g.read(h, nil)
			}
		default:
			g.read(h, nil)
		}
	})
	w.every(w.tuning.changeGap, w.administer)
	for range 3 {
		c := &client{group: w.anyGroup(), id: w.random.Uint64() | 1}
		c.next()
	}
}

func ignore([]byte, uint64, error) {}

func (w *world) administer() { w.tuning.chores.Draw(w.random).Do(w.anyGroup(), pick(w, w.hosts...)) }

// A chore is an operator's request to a shard, through a host.
type chore func(*group, *host)

func chores() []swarm.Choice[chore] {
	ask := func(op codec.Op) chore {
		return func(g *group, h *host) { h.submit(g, op, nil, nil, ignore) }
	}
	return []swarm.Choice[chore]{
		{Name: "change", Weight: 5, Do: (*group).askChange},
		{Name: "split", Weight: 2, Do: (*group).askSplit},
		{Name: "cancel", Weight: 1, Do: ask(codec.OpCancel)},
		{Name: "finish", Weight: 2, Do: ask(codec.OpFinish)},
		{Name: "checksum", Weight: 1, Do: ask(codec.OpChecksum)},
		{Name: "remove", Weight: 1, Do: (*group).askRemoval},
		{Name: "transfer", Weight: 1, Do: func(g *group, h *host) {
			h.submit(g, codec.OpTransfer, nil, &engine.Detail{Index: uint64(pick(g.world, g.world.hosts...).id)}, ignore)
		}},
	}
}

func (g *group) askChange(h *host) {
	w := g.world
	members := w.someHosts(len(w.hosts))
	// A change to a lost host stays in catch-up until it is cancelled.
	if w.chance(0.9) {
		members = slices.DeleteFunc(members, func(id shard.HostID) bool { return w.host(id).lost })
	}
	if len(members) == 0 {
		return
	}
	learners := pick(w, 0, 0, 1, 2)
	voters := min(len(members), cmp.Or(w.tuning.voters, max(1, 1+w.random.IntN(len(members))-learners)))
	change := shard.Change{Voters: members[:voters], Learners: members[voters:min(voters+learners, len(members))], Hold: w.chance(0.25)}
	if w.chance(0.2) {
		change.IfIndex = g.lastCommitted().config.Index
	}
	w.logf("host %d asks shard %d for voters %d, learners %d, hold %v", h.id, g.spec.ID, change.Voters, change.Learners, change.Hold)
	h.submit(g, codec.OpChange, codec.EncodeChange(change), nil, func(_ []byte, _ uint64, err error) {
		// Most operators see their change to its end, so that the shard can take the next.
		if err == nil && w.chance(0.8) {
			w.after(w.upTo(2*time.Second), g.endChange)
		}
	})
	if w.chance(w.tuning.rivalry) {
		w.after(w.upTo(pick(w, 5*time.Millisecond, 2*time.Second)), func() {
			if !w.calm {
				g.askChange(pick(w, w.hosts...))
			}
		})
	}
}

// endChange finishes a change that is held, and cancels one that awaits a lost host.
func (g *group) endChange() {
	h := pick(g.world, g.world.hosts...)
	switch c := g.lastCommitted().config; {
	case g.world.calm && h.busy():
	case c.Phase == shard.Joint && c.Hold:
		h.submit(g, codec.OpFinish, nil, nil, ignore)
	case c.Phase == shard.CatchUp && g.hasLostVoter():
		h.submit(g, codec.OpCancel, nil, nil, ignore)
	}
}

// busy reports whether a host has calls in progress. The calm adds none to those,
// so as to stay within the smallest budgets.
func (h *host) busy() bool { return h.process != nil && len(h.process.calls) > 0 }

func (g *group) newCommand() (id uint64, data []byte) {
	g.lastID++
	return g.lastID, binary.LittleEndian.AppendUint64(make([]byte, 0, 600), g.lastID)[:pick(g.world, 8, 8, 100, 600)]
}

// Each write returns its place in the shard's one order, and each read how many
// writes it saw. So a history is linearizable exactly if no call returns less
// than one that had finished before it began: floor is the highest of those.
func (g *group) checkWrite(h *host, id, floor uint64, result []byte) {
	count := binary.LittleEndian.Uint64(result)
	switch {
	case count != g.counts[id]:
		g.failf(h, "exactly once: command %d ran as number %d, but returned %d", id, g.counts[id], count)
	case count <= floor:
		g.failf(h, "linearizability: a write came as number %d after %d had been seen", count, floor)
	}
	g.observed = max(g.observed, count)
	g.world.reach(WriteDone)
}

// write pipelines some writes under a host's own identity.
func (g *group) write(h *host, n int, then func(error)) {
	floor := g.observed
	var ids []uint64
	for i := range n {
		id, data := g.newCommand()
		ids = append(ids, id)
		h.submit(g, codec.OpWrite, data, nil, func(result []byte, _ uint64, err error) {
			switch _, ran := g.counts[id]; {
			case err == nil:
				g.checkWrite(h, id, floor, result)
				if slices.ContainsFunc(ids[i+1:], func(later uint64) bool { return g.counts[later]-1 < g.counts[id] }) {
					g.failf(h, "order: command %d ran after one that was submitted later", id)
				}
			case errors.Is(err, shard.ErrOutcomeUnknown):
			case ran:
				g.failf(h, "exactly once: command %d ran, but its caller was told %q", id, err)
			default:
				g.refused[id] = true
			}
			if then != nil {
				then(err)
			}
		})
	}
}

func (g *group) read(h *host, then func(error)) {
	floor := g.observed
	h.submit(g, codec.OpRead, nil, nil, func(result []byte, _ uint64, err error) {
		if err == nil {
			count := binary.LittleEndian.Uint64(result)
			if count < floor {
				g.failf(h, "linearizability: a read saw %d writes after %d had been seen", count, floor)
			}
			g.observed = max(g.observed, count)
			g.world.reach(ReadDone)
		}
		if then != nil {
			then(err)
		}
	})
}

// A client is outside the cluster. It has one write at a time, which it retries
// under its own identity through any host, and it loses some of its replies.
type client struct {
	group     *group
	id, seq   uint64
	lastIndex uint64
}

func (c *client) next() {
	g := c.group
	g.world.after(g.world.upTo(10*g.world.tuning.requestGap), func() {
		c.seq++
		id, data := g.newCommand()
		c.try(shard.RequestID{Client: c.id, Seq: c.seq, Floor: c.seq, Since: c.lastIndex}, id, g.observed, data)
	})
}

func (c *client) try(request shard.RequestID, id, floor uint64, data []byte) {
	g, w := c.group, c.group.world
	if w.calm {
		return
	}
	h := pick(w, w.hosts...)
	_, ranBefore := g.counts[id]
	g.retryOnChild(h, request, id, data)
	again := func() {
		w.after(w.upTo(pick(w, 50*time.Millisecond, 2*time.Second)), func() { c.try(request, id, floor, data) })
	}
	up := h.submit(g, codec.OpWrite, data, &engine.Detail{ID: request}, func(result []byte, index uint64, err error) {
		c.lastIndex = max(c.lastIndex, index)
		if _, expired := errors.AsType[*shard.ExpiredError](err); expired {
			w.reach(WriteExpired)
			c.next()
			return
		}
		if err == nil {
			if g.checkWrite(h, id, floor, result); ranBefore {
				w.reach(WriteRepeated)
			}
		}
		if err != nil || w.chance(0.5) {
			again()
		} else {
			c.next()
		}
	})
	if !up {
		again()
	}
}
