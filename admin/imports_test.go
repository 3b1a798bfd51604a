package admin_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/rafthost/raft-host/"

// list returns, for each package that the patterns match, one of its lists of packages.
func list(t *testing.T, field string, patterns ...string) map[string][]string {
	cmd := exec.CommandContext(t.Context(), "go", append([]string{"list", "-f", `{{.ImportPath}} {{join .` + field + ` " "}}`}, patterns...)...)
	cmd.Dir = ".."
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %v", cmd, err)
	}
	lists := map[string][]string{}
	for line := range strings.Lines(strings.ReplaceAll(string(out), module, "")) {
		fields := strings.Fields(line)
		lists[fields[0]] = fields[1:]
	}
	return lists
}

func within(path string, trees ...string) bool {
	return slices.ContainsFunc(trees, func(tree string) bool { return path == tree || strings.HasPrefix(path, tree+"/") })
}

func TestProgramsLinkOnlyWhatTheyImport(t *testing.T) {
	var (
		server   = []string{"admin", "internal/operator", "go.opentelemetry.io/otel/sdk", "go.opentelemetry.io/otel/exporters"}
		api      = []string{"connectrpc.com"}
		commands = []string{"admin/commands", "github.com/spf13/cobra"}
		store    = []string{"github.com/cockroachdb/pebble"}
	)
	linked := list(t, "Deps", "./...")
	for _, trees := range slices.Concat(server, api, commands, store) {
		if !slices.ContainsFunc(linked["cmd/raft-host"], func(dep string) bool { return within(dep, trees) }) {
			t.Errorf("not even the daemon links %s, so this test is out of date", trees)
		}
	}
	for path, deps := range linked {
		var barred []string
		switch {
		case path == "admin":
			barred = slices.Concat(commands, store)
		case within(path, "admin", "cmd", "examples") || slices.Contains(strings.Split(path, "/"), "internal"):
		case within(path, "kv/client", "proto"):
			barred = slices.Concat(server, commands)
		default:
			barred = slices.Concat(server, api, commands)
		}
		if i := slices.IndexFunc(deps, func(dep string) bool { return within(dep, barred...) }); i >= 0 {
			t.Errorf("%s links %s", path, deps[i])
		}
	}
}

// Besides public packages and its own, the daemon may use only these, none of which can reach a running host.
var daemonsHelpers = []string{
	"internal/base",    // queues, budgets and files
	"internal/client",  // the store's clients, and its API's messages
	"internal/datadir", // the files of the daemon's own data directory
}

func TestTheDaemonOperatesItsClusterAsAnEmbedderDoes(t *testing.T) {
	imports := list(t, "Imports", "./cmd/...", "./internal/daemon/...")
	if !slices.Contains(imports["internal/daemon"], "admin") || !slices.Contains(imports["cmd/raft-host"], "admin/commands") {
		t.Error("the daemon does not use admin and admin/commands")
	}
	for path, imported := range imports {
		for _, other := range imported {
			if within(other, "internal") && !within(other, "internal/daemon") && !within(other, daemonsHelpers...) {
				t.Errorf("%s imports %s, which an embedder cannot", path, other)
			}
		}
	}
}
