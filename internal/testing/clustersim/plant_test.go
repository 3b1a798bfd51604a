package clustersim

import (
	"flag"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/overlay"
)

var plant = flag.Bool("plant", false, "build the simulator with each planted bug, and require that it is caught")

// A bug is a change to one file of production code, made in an overlay and never on disk.
type bug struct {
	name, file string
	// edits are pairs of the right text and the wrong.
	edits []string
	// check matches the violation that must catch it.
	check string
}

const (
	directoryFile = "cluster/internal/directory/machine.go"
	// The host syncs straight after the store's own flush, and no simulated time passes in
	// between. So this bug also takes that sync out, and package kv tests the flush alone.
	unflushedSplit = "a split's hand-over is neither flushed nor synced"
	// lostData is every check that can be the first to see a replica with the wrong keys.
	lostData = "(linearizability|hashes|ballast|error):"
	// tornData is the same for a transaction that is lost or half applied.
	tornData = "(serializability|linearizability|watch):"
)

var bugs = []bug{
	{
		"the directory ignores the child's ID in a split's last step", directoryFile,
		[]string{"step.Child != parent.Split.GetChild()", "parent.Split == nil"}, "(ranges|calm):",
	}, {
		"the directory gives out a child's ID twice", directoryFile,
		[]string{"		d.state.NextShard++\n", ""}, "(ranges|calm):",
	}, {
		"the directory's snapshot leaves out a recorded split", directoryFile,
		[]string{"	d.state.Names = nil\n", `	d.state.Names = nil
	for s := range Shards(d.state) {
		s.Split = nil
	}
`}, "(ranges|hashes|calm):",
	}, {
		"no host finishes a recorded split", "cluster/split.go",
		[]string{"		sp.resumeSplits(ctx)\n", ""}, "calm:",
	}, {
		"a drain ends once its moves are marked", "cluster/retire.go",
		[]string{"if left := all.leftOn(id); len(left) > 0 {", `if left := slices.DeleteFunc(all.leftOn(id), func(s shard.ID) bool {
			return slices.ContainsFunc(all.managed, func(g *controller.Group) bool { return g.ID == s && g.Wanted.GetMoving() })
		}); len(left) > 0 {`}, "drain:",
	}, {
		"no host finishes a creation", "cluster/internal/lifecycle/finish.go",
		[]string{"	wg.Go(func() { m.finishAll(ctx, directory.Creating, m.finishCreating) })\n", ""}, "calm:",
	}, {
		"a name is reserved twice", "cluster/internal/directory/records.go",
		[]string{"d.names.byName(r.Kind, r.Name) == nil && ", ""}, "(names|linearizability|calm):",
	}, {
		"a name is freed before its shard is removed", "cluster/internal/lifecycle/lifecycle.go",
		[]string{"m.Host.Remove(ctx, ids...)", "m.Host.Remove(ctx, ids[:0]...)"}, "(linearizability|calm):",
	}, {
		"the controller drops a voter that it cannot replace", "cluster/internal/placement/constraints.go",
		[]string{"h.Mode == Drop || spare", "h.Mode >= Evacuate || spare"}, "moves: .* fewer replicas",
	}, {
		"the controller evens out replicas across zones", "cluster/internal/placement/even.go",
		[]string{"p.inZone(g, from, to) <= p.inZone(g, from, from) && ", ""}, "(moves: .* fewer zones|calm: .* more zones)",
	}, {
		"the controller ignores pins", "cluster/internal/controller/layout.go",
		[]string{"Pinned: g.Wanted.GetPinned(), ", ""}, "calm: .* pinned",
	}, {
		"Destroy clears the replica's original span", "kv/machine.go",
		[]string{
			"	holding bool\n", "	holding bool\n	original span\n",
			"&machine{db: db,", "&machine{original: initial, db: db,",
			"m.clear(held)", "m.clear(span{m.original.first, max(held.last, m.original.last), 0})",
		}, lostData,
	}, {
		"Destroy leaves the keys", "kv/machine.go",
		[]string{"m.clear(held)", "m.deleteRange(held.bounds(prefixExpiry))"}, "disk:",
	}, {
		unflushedSplit, "kv/split.go",
		[]string{"if err := m.db.disk.Flush(); err != nil {", "if err := m.db.Err(); err != nil {"}, lostData,
	}, {
		"a restore keeps the slots of a split that it missed", "kv/snapshot.go",
		[]string{"	m.db.slotOwners.assign(map[shard.ID]span{m.id: state.span})\n", ""}, "calm:",
	}, {
		"Sync does not flush", "internal/pebbledb/flush.go",
		[]string{"return db.flushAfter(before)", "return db.flushAfter(before * 0)"}, lostData,
	}, {
		"a restore keeps the replica's old keys", "kv/snapshot.go",
		[]string{"m.clear(held), ", ""}, "(linearizability|hashes|disk):",
	}, {
		"a parent still serves its child's keys", "kv/txn.go",
		[]string{"if !x.m.holds(x.slot) {", "if false {"}, "(linearizability|scans|hashes|disk):",
	}, {
		"a read shows a key that is overdue", "kv/txn.go",
		[]string{"if err == nil && c.expiredBy(x.now) {", "if false {"}, "linearizability:",
	}, {
		"a watcher does not follow a split's child", "internal/core/feeds/watcher.go",
		[]string{"			w.addPart(placeOf(b.Child, s.end))\n", "			b.Child = 0\n"}, "watch:",
	}, {
		"a cursor stays before its last event", "internal/client/watchcursor/watchcursor.go",
		[]string{"		t.Cursor.Advance(&p.Step)\n", "", "			t.Cursor.Set(feed.Place{Shard: p.Step.End.Shard, Position: e.Position})\n", ""}, "watch:",
	}, {
		"a sweep drops keys with no event", "kv/expiry.go",
		[]string{"				m.emitIfExpired(x.key[slotKeyBytes:], stored)\n", ""}, "watch:",
	}, {
		"a read passes a transaction's lock", "kv/locks.go",
		[]string{"	if v.stale {", "	if true {"}, tornData,
	}, {
		"a write passes a transaction's lock", "kv/locks.go",
		[]string{"case logged && m.participant.Blocks(l):", "case false:"}, tornData,
	}, {
		"a read of several slots is not validated", "kv/across.go",
		[]string{"return a.N == b.N && a.Expires == b.Expires", "return true"}, "serializability:",
	}, {
		"a no does not bar a late prepare", "multishard/participant.go",
		[]string{"		p.floor = max(p.floor, q.Time)\n", ""}, tornData,
	}, {
		"a commit leaves no record", "multishard/participant.go",
		[]string{"	p.put(&done)\n", "	p.remove(done.ID)\n"}, tornData,
	}, {
		"a split's child gets no votes", "multishard/participant.go",
		[]string{"			child.put(given)\n", ""}, tornData,
	}, {
		"a commit leaves no receipt", "multishard/participant.go",
		[]string{"	p.remember(r.caller, results, at.Index)\n", ""}, "serializability:",
	}, {
		"a host that settles takes silence for a no", "cluster/internal/coordinator/settle.go",
		[]string{"case find(votes, txnfmt.None) == nil:", "case false:"}, tornData,
	}, {
		"a backup leaves out what is committed and not yet applied", "cluster/capture.go",
		[]string{"return voted && missing <= 0", "return voted && missing < 0"}, "serializability:",
	}, {
		"a backup does not wait for its shards to rest", "host/capture.go",
		[]string{"err = c.hold(ctx, timeout+holdPerShard*time.Duration(len(c.Shards)))", "return nil"}, "serializability:",
	},
}

// Without -plant this only checks that each edit still fits the code.
func TestPlantedBugsAreCaught(t *testing.T) {
	for _, b := range bugs {
		t.Run(b.name, func(t *testing.T) {
			planted := overlay.Edits{}
			for i := 0; i < len(b.edits); i += 2 {
				planted.Replace(t, "../../../"+b.file, b.edits[i], b.edits[i+1])
			}
			if b.name == unflushedSplit {
				planted.Replace(t, "../../core/replica/split.go", "m.durable.Sync(meta.Index)", "error(nil)")
			}
			if *plant {
				overlay.RequireViolation(t, planted.Build(t), b.check, "-seeds", "1000")
			}
		})
	}
}
