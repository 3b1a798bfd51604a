package sim

import (
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// Each first shard may be split once, however often it is asked. The child goes on
// counting from the parent's state, so the two histories fork at the split. On
// disk they stand for shards that share storage: a parent that has not split
// overlaps its child.

// The claims, and what a store holds.
const (
	holdsNothing byte = iota
	holdsWhole
	holdsPart
)

func (g *group) born() bool { return g.committed != nil }

func (w *world) anyGroup() *group {
	g := pick(w, w.groups...)
	if !g.born() {
		return g.kin
	}
	return g
}

func (g *group) askSplit(h *host) {
	if g.isChild {
		return
	}
	g.world.logf("host %d asks shard %d to split", h.id, g.spec.ID)
	h.submit(g, codec.OpSplit, codec.EncodeSplit(g.kin.spec.ID, nil), nil, func(_ []byte, _ uint64, err error) {
		if err == nil && !g.kin.born() || errors.Is(err, shard.ErrRejected) {
			g.failf(h, "split: there is no child, and the caller was told %v", err)
		}
	})
}

// fork starts the child's history, when a first replica carries out the split.
func (g *group) fork(h *host, s state) {
	child := g.kin
	at := slices.IndexFunc(g.committed, func(e *entry) bool { return e.kind == raft.EntrySplit })
	e := g.committed[at]
	if e.config.Phase != shard.Stable {
		g.failf(h, "split: it committed under %s", describe(e.config))
	}
	child.committed, child.entries = slices.Clone(g.committed[:at+1]), map[raft.Position]*entry{e.Position: e}
	child.configs = slices.DeleteFunc(slices.Clone(g.configs), func(c *entry) bool { return !descends(e, c) })
	child.history, child.counts = slices.Clone(g.history[:s.Count+1]), maps.Clone(g.counts)
	child.split, child.lastID = e, 1<<32
	child.risk.early = g.world.atFirstLevel()
	g.world.reach(ShardSplit)
	g.spiteSplit(h, e.config)
}

// spiteSplit crashes the first host to split as it does so, or has another member
// miss the split for longer than the child's leader waits for it.
func (g *group) spiteSplit(first *host, config *raft.Config) {
	w := g.world
	if w.calm || !w.chance(w.tuning.spite[splitCarriedOut]) {
		return
	}
	switch other := w.host(pick(w, config.Members...).Host); {
	case w.chance(0.3):
		w.after(w.upTo(2*time.Millisecond), first.kill)
	case other != first:
		other.isolate(3*time.Second + w.upTo(3*time.Second))
	}
}

// retryOnChild repeats a write that ran before the split, which the child must
// answer from the table that it inherited.
func (g *group) retryOnChild(h *host, request shard.RequestID, id uint64, data []byte) {
	if _, ran := g.kin.counts[id]; g.isChild || !ran {
		return
	}
	h.submit(g.kin, codec.OpWrite, data, &engine.Detail{ID: request}, func(result []byte, _ uint64, err error) {
		if err == nil {
			g.kin.checkWrite(h, id, 0, result)
			g.world.reach(WriteInherited)
		}
	})
}

func (m *machine) Split(shard.Info) (shard.Snapshot, error) {
	if m.Parted {
		return nil, nil
	}
	if m.Parted = true; !m.group.kin.born() {
		m.group.fork(m.host, m.state)
	}
	return m.Snapshot()
}

func (m *durableMachine) kinStore() *store { return &m.host.stores[m.group.kin.spec.ID-1] }

// inherited is the snapshot that refers to the state which the parent left.
const inherited = "inherited"

func (m *durableMachine) Split(child shard.Info) (shard.Snapshot, error) {
	if m.Parted {
		if v := m.kinStore().latest(); !v.Parted || v.index != 0 {
			return nil, nil
		}
		m.host.world.reach(SplitResumed)
	} else if _, err := m.machine.Split(child); err != nil {
		return nil, err
	} else {
		m.handing = true
	}
	return snapshotOf([]byte(inherited)), nil
}

// handOver is the end of a split's commit, which is synced.
func (m *durableMachine) handOver() {
	if m.kinStore().holds != holdsNothing {
		m.group.failf(m.host, "overlap: the child holds keys before its parent has split")
	}
	*m.store = store{synced: m.store.latest(), holds: holdsPart}
	*m.kinStore() = store{synced: version{state: m.state}, holds: holdsPart}
	m.handing = false
}

func (m *durableMachine) Claim() []byte {
	if m.Parted || m.group.isChild {
		return []byte{holdsPart}
	}
	return []byte{holdsWhole}
}

func (m *durableMachine) Reserve(claim []byte) bool {
	s, kin := m.store, m.kinStore()
	switch {
	case s.holds != holdsNothing:
		return claim[0] >= s.holds
	case kin.holds == holdsWhole || kin.holds == holdsPart && claim[0] == holdsWhole:
		m.host.world.reach(OverlapRefused)
		return false
	}
	s.holds = claim[0]
	return true
}

// checkHolds runs before each write to the store.
func (m *durableMachine) checkHolds() {
	if held := m.store.holds; held == holdsNothing || held > m.Claim()[0] {
		m.group.failf(m.host, "overlap: a replica writes keys that it has not reserved")
	}
}

func (v version) holds() byte {
	switch {
	case v.Parted:
		return holdsPart
	case v.marks != nil || v.state != state{}:
		return holdsWhole
	}
	return holdsNothing
}
