package sim

import (
	"hash/crc32"
	"slices"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/shard"
)

// A watch is a replica as of its worker's previous turn. The checks below share
// no arithmetic with the protocol.
type watch struct {
	replica  *replica.Replica
	last     *entry
	commit   uint64
	leadTerm uint64
	asleep   bool
}

// inspect checks every replica of the process, and any that has just been removed.
func (p *process) inspect() {
	for i := range p.watches {
		switch v := &p.watches[i]; {
		case v.replica == nil:
		case v.replica.WasUnloaded():
			if !p.host.world.calm {
				p.host.world.reach(ReplicaUnloaded)
			}
		case !v.replica.Running():
			p.check(p.host.world.groups[i], v)
			*v = watch{}
		}
	}
	present := make([]bool, len(p.watches))
	p.engine.Peek(func(id shard.ID, r *replica.Replica) {
		v := &p.watches[id-1]
		v.replica, present[id-1] = r, true
		p.check(p.host.world.group(id), v)
	})
	for i := range p.watches {
		if !present[i] { // It may have been loaded and removed in one turn.
			p.watches[i] = watch{}
		}
	}
}

func (p *process) check(g *group, v *watch) {
	n, h := v.replica, p.host
	if n.Log().Last() == 0 || h.world.err != nil {
		return
	}
	last := g.entries[n.Log().MetaAt(n.Log().Last()).Position]
	if last != v.last || last == nil {
		if last = g.checkLog(h, n); last == nil {
			return
		}
		if v.last != nil && !descends(last, g.entryOf(v.last)) {
			h.world.reach(ConfigOverwritten)
		}
	}
	if !sameConfig(n.Log().Config(), last.config) {
		g.failf(h, "effective configuration: it is %s, but the log's newest is %s", describe(n.Log().Config()), describe(last.config))
	}
	g.kin.noteNaming(n)
	if n.Log().Commit() != v.commit {
		if n.Raft().Leading && !h.world.raised {
			h.checkLevel("would answer", releasedStatus.check, v.replica.EncodeStatus())
		}
		g.checkCommit(h, n, v)
	}
	if n.Raft().Leading && v.leadTerm != n.Raft().Term {
		g.checkLeader(h, n, last)
	}
	if last != v.last && n.Log().Compacted() < n.Log().Evicted() {
		if n.Raft().Leading {
			h.world.reach(LogReadBack)
		}
		if on := n.Log().MetaAt((n.Log().Compacted() + n.Log().Evicted()) / 2); g.entries[on.Position] == nil || !descends(last, g.entries[on.Position]) {
			g.failf(h, "log matching: the log on disk is said to hold %v", on.Position)
		}
	}
	if n.Raft().Leading && n.Raft().Asleep && !v.asleep && !h.world.calm {
		h.world.reach(ShardSlept)
	}
	*v = watch{replica: v.replica, last: last, commit: n.Log().Commit(), asleep: n.Raft().Asleep}
	if n.Raft().Leading {
		v.leadTerm = n.Raft().Term
	}
}

// entryOf returns the entry that holds the configuration in effect at e.
func (g *group) entryOf(e *entry) *entry {
	for _, c := range slices.Backward(g.configs) {
		if c.config == e.config {
			return c
		}
	}
	return g.committed[0]
}

// descends reports whether the log that ends at e holds ancestor.
func descends(e, ancestor *entry) bool {
	for e.Index > ancestor.Index {
		e = e.prev
	}
	return e == ancestor
}

func sameConfig(a, b *raft.Config) bool {
	return a.Index == b.Index && a.Phase == b.Phase && a.Hold == b.Hold && a.Next == b.Next && slices.Equal(a.Members, b.Members)
}

// checkLog holds a log to log matching, and returns its last entry.
func (g *group) checkLog(h *host, n *replica.Replica) *entry {
	base := n.Log().MetaAt(n.Log().Evicted())
	prev := g.entries[base.Position]
	if prev == nil || !sameConfig(base.Config, prev.config) {
		g.failf(h, "effective configuration: the base at %v has %s", base.Position, describe(base.Config))
		return nil
	}
	for _, e := range n.Log().Entries(n.Log().Evicted(), n.Log().Last()) {
		at, sum := raft.Position{Index: e.Index, Term: e.Term}, crc32.ChecksumIEEE(e.Data)+uint32(e.Kind)
		known := g.entries[at]
		if known == nil {
			known = &entry{Position: at, prev: prev, sum: sum, kind: e.Kind, config: prev.config}
			if g.entries[at] = known; e.Config != nil {
				known.config, g.configs = e.Config, append(g.configs, known)
				g.checkChange(h, n, known)
			} else {
				g.strike(h, entryAppended)
			}
		}
		if known.prev != prev || known.sum != sum || e.Config != nil && !sameConfig(e.Config, known.config) {
			g.failf(h, "log matching: two logs differ at or before %v", at)
			return nil
		}
		prev = known
	}
	return prev
}

// checkChange checks a configuration that a leader has just appended.
func (g *group) checkChange(h *host, n *replica.Replica, e *entry) {
	old, next := e.prev.config, e.config
	kept := deciding(old)
	switch {
	case old.Index > n.Log().Commit():
		g.failf(h, "order of a change: %s was appended before %s had committed", describe(next), describe(old))
	case !slices.Equal(voters(old, kept), voters(next, before)):
		g.failf(h, "order of a change: %s cannot follow %s", describe(next), describe(old))
	}
	if _, member := next.On(h.id); !member {
		g.world.reach(RemovedLeader)
	}
	if old.Phase == shard.CatchUp && next.Phase == shard.Stable {
		g.world.reach(ChangeCancelled)
	}
	if next.Phase == shard.Joint && next.Hold {
		g.world.reach(ChangeHeld)
	}
	if next.Next > old.Next && slices.ContainsFunc(g.configs, func(c *entry) bool { return c != e && c.config.Next > old.Next }) {
		g.world.reach(ReplicaIDReused)
	}
	g.strike(h, configAppended)
}

// The two sides of a configuration.
func before(m raft.Member) raft.Role { return m.Before }
func after(m raft.Member) raft.Role  { return m.After }

// deciding returns the side whose majority is in every quorum, from when a
// configuration commits until the next one does.
func deciding(c *raft.Config) func(raft.Member) raft.Role {
	if c.Phase == shard.Joint {
		return after
	}
	return before
}

func voters(c *raft.Config, role func(raft.Member) raft.Role) (all []raft.Addr) {
	for _, m := range c.Members {
		if role(m) == raft.Voter {
			all = append(all, m.Addr)
		}
	}
	return all
}

// checkCommit checks a commit index. The first replica to reach one is the leader
// that decided it, since each is inspected before its frames leave.
func (g *group) checkCommit(h *host, n *replica.Replica, v *watch) {
	e, known := g.entries[n.Log().MetaAt(n.Log().Commit()).Position], g.lastCommitted()
	switch {
	case e.Index <= known.Index && g.committedAt(e.Index) == e:
		return
	case !descends(e, known):
		g.failf(h, "state machine safety: %v is committed here, and a rival elsewhere", e.Position)
	case e.Term != v.leadTerm:
		g.failf(h, "commit rule: %v was committed by count in term %d", e.Position, v.leadTerm)
	case !g.quorumHolds(e, v.last.config):
		g.failf(h, "commit rule: %v was committed under %s before a quorum had synced it", e.Position, describe(v.last.config))
	}
	at := len(g.committed)
	for ; e.Index > known.Index; e = e.prev {
		e.commitTerm, g.committed = v.leadTerm, slices.Insert(g.committed, at, e)
		switch {
		case e.kind == raft.EntryConfig:
			g.strike(h, configCommitted)
		case e.kind == raft.EntrySplit && !g.kin.born():
			g.strike(h, splitCommitted)
		}
	}
	g.checkRecoverable()
}

// quorumHolds tries the configuration that the leader began its turn with, and
// any that it appended since.
func (g *group) quorumHolds(e *entry, config *raft.Config) bool {
	majority := func(side []raft.Addr) bool {
		holders := 0
		for _, a := range side {
			if g.synced[holding{a, e.Term}] >= e.Index {
				holders++
			}
		}
		return 2*holders > len(side)
	}
	holds := func(c *raft.Config) bool {
		return majority(voters(c, before)) &&
			(c.Phase != shard.Joint || majority(voters(c, after)))
	}
	return holds(config) || slices.ContainsFunc(g.configs, func(c *entry) bool {
		return c.Term == e.Term && c.Index > config.Index && c.prev.config.Index < e.Index && holds(c.config)
	})
}

func (g *group) checkLeader(h *host, n *replica.Replica, last *entry) {
	if other, taken := g.leaders[n.Raft().Term]; taken {
		g.failf(h, "one leader a term: term %d was already won by host %d", n.Raft().Term, other.Host)
	}
	g.leaders[n.Raft().Term] = n.Raft().Self
	e := g.lastCommitted()
	for e.commitTerm > n.Raft().Term {
		e = e.prev
	}
	if !descends(last, e) {
		g.failf(h, "leader completeness: the leader of term %d lacks %v", n.Raft().Term, e.Position)
	}
}

// noteDurable follows a sync of the log, which takes all that the workers have recorded.
func (p *process) noteDurable() {
	w := p.host.world
	for i, v := range p.watches {
		for e := v.last; e != nil; e = e.prev {
			key := holding{v.replica.Raft().Self, e.Term}
			if w.groups[i].synced[key] >= e.Index {
				break
			}
			w.groups[i].synced[key] = e.Index
		}
	}
}

// noteCollection notices when the log has dropped segments.
func (p *process) noteCollection() {
	size := p.engine.Usage().Log
	if size < p.logBytes {
		p.host.world.reach(LogCollected)
		p.host.disk.reread()
	}
	p.logBytes = size
}

func (p *process) noteCrash() {
	if slices.ContainsFunc(p.watches, func(v watch) bool { return v.last != nil && v.last.config.Phase == shard.Joint }) {
		p.host.world.reach(CrashWhileJoint)
	}
}
