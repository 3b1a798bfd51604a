package sim

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var plant = flag.Bool("plant", false, "build the simulator with each planted bug, and require that it is caught")

// A bug is one edit to production code, made in an overlay and never on disk.
type bug struct{ name, file, right, wrong string }

var bugs = []bug{
	{
		"majority of the union", "raft/config.go",
		"s |= quorum.New", "s |= quorum.Old",
	},
	{
		"J committed by the old side alone", "raft/replication.go",
		"	return marks.Reached()", `	if n.log.config().Phase == 2 {
		marks = quorum.Marks{}
		marks.Add(n.lead.sides&quorum.Old, own)
		for i := range n.lead.followers {
			marks.Add(n.lead.followers[i].sides&quorum.Old, mark(&n.lead.followers[i]))
		}
	}
	return marks.Reached()`,
	},
	{
		"N appended before J commits", "raft/membership.go",
		"	if c.Index > n.log.commit {\n		return\n", "	if c.Index > n.log.commit && c.Phase != shard.Joint {\n		return\n",
	},
	{
		"no fall-back on overwrite", "raft/log.go",
		"for l.config().Index > index {", "for false {",
	},
	{
		"a removed leader counting itself", "raft/replication.go",
		"marks.Add(n.lead.sides, own)", "marks.Add(max(n.lead.sides, quorum.Old), own)",
	},
	{
		"an older term committed by count", "raft/replication.go",
		"if index >= n.lead.start {", "if index > 0 {",
	},
	{
		"an acknowledgement before its sync", "raft/follower.go",
		"match := min(n.verified, n.log.stable)", "match := n.verified",
	},
	{
		"a snapshot without the results table", "results/encoding.go",
		"for c := t.oldest; c != nil; c = c.newer {", "for c := t.oldest; false; c = c.newer {",
	},
	{
		"a read without confirmation", "replica/read.go",
		"rd.Round > r.node.ConfirmedRound() || ", "",
	},
}

// Without -plant this only checks that each edit still fits the code.
func TestPlantedBugsAreCaught(t *testing.T) {
	for _, b := range bugs {
		t.Run(b.name, func(t *testing.T) {
			path, err := filepath.Abs(filepath.Join("..", "..", "core", b.file))
			if err != nil {
				t.Fatal(err)
			}
			source, err := os.ReadFile(path)
			if n := strings.Count(string(source), b.right); err != nil || n != 1 {
				t.Fatalf("%s has %q %d times (%v)", b.file, b.right, n, err)
			}
			if !*plant {
				return
			}
			output := runWith(t, path, strings.Replace(string(source), b.right, b.wrong, 1))
			caught := regexp.MustCompile(`violation .*`).FindString(output)
			if caught == "" || strings.Contains(caught, "panic") {
				t.Fatalf("no check caught it:\n%s", output)
			}
			t.Log(caught)
		})
	}
}

// runWith runs the seeds with one file replaced, and returns what that prints.
func runWith(t *testing.T, path, source string) string {
	t.Helper()
	planted, overlay := filepath.Join(t.TempDir(), "planted.go"), filepath.Join(t.TempDir(), "overlay.json")
	description, err := json.Marshal(map[string]map[string]string{"Replace": {path: planted}})
	if err != nil {
		t.Fatal(err)
	}
	for name, data := range map[string][]byte{planted: []byte(source), overlay: description} {
		if err := os.WriteFile(name, data, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	// The exit status says less than the output does.
	output, _ := exec.CommandContext(t.Context(), "go", "test", "-overlay", overlay, "-vet=off", "-run", "TestSeeds", ".", "-seeds", "2000").CombinedOutput()
	return string(output)
}
