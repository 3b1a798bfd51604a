package sim

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// A group is all that has ever been seen of one shard, on any host.
type group struct {
	world   *world
	spec    codec.NewShard
	padding int
	// kin is its child or its parent. A child has no log until it is born.
	kin     *group
	isChild bool
	// removed is set once any host has been told to remove it as a whole.
	removed bool
	// split is the entry of the parent that a child begins with.
	split *entry
	risk  splitRisk

	// entries holds every entry that any log has had.
	entries map[raft.Position]*entry
	// configs holds the entries among them that are configurations.
	configs []*entry
	// committed is the committed log, from raft.Origin on.
	committed []*entry
	leaders   map[uint64]raft.Addr
	// synced is the last index of each term that each replica has had on its disk.
	synced map[holding]uint64

	// history holds the hash after each command, and counts the place of each.
	history []uint64
	counts  map[uint64]uint64
	// refused holds the commands whose callers were told that they did not run.
	refused map[uint64]bool
	// observed is the highest count that a finished call has returned.
	observed uint64
	lastID   uint64
}

type entry struct {
	raft.Position
	prev *entry
	sum  uint32
	kind raft.EntryKind
	// config is the newest configuration in any log that ends here.
	config *raft.Config
	// commitTerm is the term of the leader that committed it.
	commitTerm uint64
}

type holding struct {
	replica raft.Addr
	term    uint64
}

func newGroup(w *world, id shard.ID) *group {
	g := &group{
		world: w, padding: pick(w, 0, 0, 400),
		spec:    codec.NewShard{ID: id, Kind: pick(w, inMemory, onDisk), Voters: w.someHosts(cmp.Or(w.tuning.voters, pick(w, 1, 2, 3, 3, 3)))},
		leaders: make(map[uint64]raft.Addr), synced: make(map[holding]uint64),
		history: []uint64{0}, counts: make(map[uint64]uint64), refused: make(map[uint64]bool),
	}
	first, _ := raft.FirstConfig(g.spec.Voters)
	g.committed = []*entry{{Position: raft.Origin, config: first}}
	g.entries = map[raft.Position]*entry{raft.Origin: g.committed[0]}
	return g
}

func (g *group) failf(h *host, format string, args ...any) {
	g.world.failf("shard %d on host %d: %s", g.spec.ID, h.id, fmt.Sprintf(format, args...))
}

func (g *group) lastCommitted() *entry { return g.committed[len(g.committed)-1] }

func (g *group) committedAt(index uint64) *entry { return g.committed[index-raft.Origin.Index] }

func (g *group) committedConfig(index uint64) *raft.Config { return g.committedAt(index).config }

// applied checks a command that a state machine has just run.
func (g *group) applied(h *host, s state, id uint64) {
	if s.Count == uint64(len(g.history)) {
		if first, ran := g.counts[id]; ran {
			g.failf(h, "exactly once: command %d ran as number %d and again as %d", id, first, s.Count)
		}
		if g.refused[id] {
			g.failf(h, "exactly once: command %d ran after its caller was told that it had not", id)
		}
		g.history, g.counts[id] = append(g.history, s.Hash), s.Count
	}
	g.checkState(h, s)
}

func (g *group) checkState(h *host, s state) {
	if s.Count >= uint64(len(g.history)) || g.history[s.Count] != s.Hash {
		g.failf(h, "applied prefixes: the state after %d commands differs from another replica's", s.Count)
	}
}

// describe shows a configuration as host:replica pairs, with roles before and after.
func describe(c *raft.Config) string {
	var members []string
	for _, m := range c.Members {
		members = append(members, fmt.Sprintf("%d:r%d:%c%c", m.Host, m.Replica, "-LV"[m.Before], "-LV"[m.After]))
	}
	return fmt.Sprintf("%v@%d{%s}", c.Phase, c.Index, strings.Join(members, " "))
}
