package sim

import (
	"flag"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/overlay"
)

var plant = flag.Bool("plant", false, "build the simulator with each planted bug, and require that it is caught")

// A bug is a change to production code, made in an overlay and never on disk.
type bug struct {
	name  string
	edits []edit
	// check, unless empty, matches the violation that must catch it.
	check string
	// loses is set if it loses a shard, which the calm must show without the checks of the disks.
	loses bool
}

// An edit replaces text in a file of internal/core. A bug has at most one for each file.
type edit struct{ file, right, wrong string }

var bugs = []bug{
	{name: "majority of the union", edits: []edit{{
		"raft/config.go",
		"s |= quorum.New", "s |= quorum.Old",
	}}},
	{name: "J committed by the old side alone", edits: []edit{{
		"raft/replication.go",
		"	return indexes.Reached()", `	if n.log.Config().Phase == 2 {
		indexes = quorum.Indexes{}
		indexes.Add(n.lead.sides&quorum.Old, own)
		for i := range n.lead.followers {
			indexes.Add(n.lead.followers[i].sides&quorum.Old, indexOf(&n.lead.followers[i]))
		}
	}
	return indexes.Reached()`,
	}}},
	{name: "N appended before J commits", edits: []edit{{
		"raft/membership.go",
		"	if c.Index > n.log.commit {\n		return\n", "	if c.Index > n.log.commit && c.Phase != shard.Joint {\n		return\n",
	}}},
	{name: "no fall-back on overwrite", edits: []edit{{
		"raft/log.go",
		"for l.Config().Index > index {", "for false {",
	}}},
	{name: "a removed leader counting itself", edits: []edit{{
		"raft/replication.go",
		"indexes.Add(n.lead.sides, own)", "indexes.Add(max(n.lead.sides, quorum.Old), own)",
	}}},
	{name: "an older term committed by count", edits: []edit{{
		"raft/replication.go",
		"if index >= n.lead.start {", "if index > 0 {",
	}}},
	{name: "an acknowledgement before its sync", edits: []edit{{
		"raft/follower.go",
		"match := min(n.verified, n.log.durable)", "match := n.verified",
	}}},
	{name: "a snapshot without the results table", edits: []edit{{
		"results/encoding.go",
		"for c := t.oldest; c != nil; c = c.newer {", "for c := t.oldest; false; c = c.newer {",
	}}},
	{name: "a read without confirmation", edits: []edit{{
		"replica/read.go",
		"rd.Round > rs.r.node.ConfirmedRound() || ", "",
	}}},
	{name: "a higher replica ID taken as proof of removal", check: "removal", loses: true, edits: []edit{{
		"engine/worker.go",
		"msg.Kind.CreatesReplica():\n		w.replicas.askIfRemoved(m, msg.From)", "!m.HasPendingSplit():\n		w.replicas.remove(m, m.Raft().Self.Replica)\n		m = nil",
	}, {
		"raft/node.go",
		"f.addedAt <= n.log.commit {", "true {",
	}}},
	{name: "a snapshot that skips a split", check: "recoverability", loses: true, edits: []edit{{
		"raft/snapshot.go",
		"if n.commitSplits(meta.Position, m.Splits) {", "if false {",
	}}},
	{name: "a collection that passes over unloaded replicas", edits: []edit{{
		"engine/collect.go",
		"u != nil && (u.checkpointSegment >= s.firstKept || s.copyPacked(u))", "u != nil",
	}}},
	{name: "an unloaded replica's old image stored as its latest", edits: []edit{{
		"replica/pack.go",
		"p.current = k.index == last && k.isWhole() &&", "p.current =",
	}}},
	{name: "a replica loaded without its results", edits: []edit{{
		"replica/pack.go",
		"	m.table.Pack(c)\n", "",
	}}},
	{name: "a field of level 2 sent at level 1", check: "level: host . sends", edits: []edit{{
		"codec/split.go",
		"len(m.Splits) > 0 && level < SplitsLevel", "false",
	}}},
	{name: "a field of level 2 stored at level 1", check: "level: host . stores", edits: []edit{{
		"replica/checkpoint.go",
		"c.r.shared.Level() >= codec.SplitsLevel", "true",
	}}},
}

// Without -plant this only checks that each edit still fits the code.
func TestPlantedBugsAreCaught(t *testing.T) {
	for _, b := range bugs {
		t.Run(b.name, func(t *testing.T) {
			planted := overlay.Edits{}
			for _, e := range b.edits {
				planted.Replace(t, "../../core/"+e.file, e.right, e.wrong)
			}
			if !*plant {
				return
			}
			simulator := planted.Build(t)
			overlay.RequireViolation(t, simulator, b.check, "-seeds", "3000")
			if b.loses {
				overlay.RequireViolation(t, simulator, "liveness", "-seeds", "3000", "-disk-checks=false")
			}
		})
	}
}
