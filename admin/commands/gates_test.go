package commands_test

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/admin/commands"
	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/shard"
)

// refuses repeats a command with a short timeout until it fails with some text. It must never succeed.
func (a *app) refuses(text string, args ...string) {
	a.Helper()
	var out strings.Builder
	for range 30 {
		out.Reset()
		if commands.Run(a.Context(), "notes admin", append(args, "--endpoints", a.endpoints[0], "--timeout", "700ms"), &out, &out) != 1 {
			break
		} else if strings.Contains(out.String(), text) {
			return
		}
	}
	a.Fatalf("%q did not fail with %q:\n%s", args, text, &out)
}

func TestGatesOpenUnderLoadAndShutWithAHostDown(t *testing.T) {
	t.Parallel()
	a := start(t, admin.Config{}, nil, "a", "b", "c")
	loading, stop := context.WithCancel(t.Context())
	var load sync.WaitGroup
	for range 4 {
		load.Go(func() {
			for loading.Err() == nil {
				_, _ = cluster.BindKeys(keyed, a.hosts["a"]).Write(loading, "key", "") // only the load matters
			}
		})
	}
	a.run(0, "whole and caught up: 3 hosts, 2 shards", "wait")
	a.run(0, "host a can stop", "host", "can-stop", "--wait")
	stop()
	load.Wait()
	a.run(1, `no host "d"`, "host", "can-stop", "d", "--wait")

	a.stop["c"]()
	a.refuses("the directory: 1 of the voters a,b,c would be left, and it needs 2; c ", "host", "can-stop", "b")
	a.refuses("host c is down", "wait")
	a.run(0, "host c can stop", "host", "can-stop", "c", "--wait")
	a.run(0, `"healthy": true`, "status", "--json")
}

func TestGatesLookAtBothSidesOfAMove(t *testing.T) {
	t.Parallel()
	a := start(t, admin.Config{}, nil, "a", "b", "c")
	a.write("held", "x")
	a.run(0, "", "shard", "move", "note/held", "--to", "a", "--hold")
	a.refuses("(note/held): a move is under way: held joint", "wait")
	a.run(1, "(note/held): it has only 1 voter (a)", "host", "can-stop", "a", "--wait")
	a.run(0, "host b can stop", "host", "can-stop", "b", "--wait")
	a.run(0, "", "shard", "finish", "note/held")
	a.run(0, "whole and caught up", "wait")
}

func TestGatesSeeThatTheOtherHostsCannotReachEachOther(t *testing.T) {
	t.Parallel()
	a := start(t, admin.Config{}, nil, "a", "b", "c")
	a.run(0, "whole and caught up", "wait")
	a.network.Cut("b", "c")
	a.network.Cut("c", "b")
	for slices.ContainsFunc(a.hosts["b"].Hosts(), func(h cluster.HostStatus) bool { return h.Name == "c" && h.Live }) {
		time.Sleep(10 * time.Millisecond)
	}
	a.refuses("host b cannot reach c", "wait")
	a.refuses("host a cannot stop", "host", "can-stop", "a")
	a.network.HealAll()
	a.run(0, "host a can stop", "host", "can-stop", "a", "--wait")
}

func TestGatesCountAShardThatTheDirectoryDoesNotList(t *testing.T) {
	t.Parallel()
	a := start(t, admin.Config{}, nil, "a", "b", "c")
	h := a.hosts["b"].Host()
	a.check(h.Create(t.Context(), host.Spec{ID: 9000, Kind: named.Name(), Voters: []shard.HostID{h.ID()}}))
	a.run(0, "3 hosts, 3 shards", "wait")
	a.run(1, "shard 9000: it has only 1 voter (b)", "host", "can-stop", "b", "--wait")
	a.run(0, "host c can stop", "host", "can-stop", "c", "--wait")
}

func TestTheOnlyHostIsToldAtOnceThatItCannotStop(t *testing.T) {
	t.Parallel()
	a := start(t, admin.Config{}, nil, "a")
	a.run(0, "1 host, 2 shards", "wait")
	var out strings.Builder
	status := commands.Run(t.Context(), "notes", []string{"host", "can-stop", "--wait", "--timeout", "24h", "--endpoints", a.endpoints[0]}, &out, &out)
	if status != 1 || !strings.Contains(out.String(), "it has only 1 voter (a), and can spare none") {
		t.Errorf("status %d: %s", status, &out)
	}
}

func TestGatesWorkThroughAHostThatCannotInspect(t *testing.T) {
	t.Parallel()
	a := start(t, admin.Config{}, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.Contains(r.URL.Path, "InspectService") {
				http.NotFound(w, r)
				return
			}
			next.ServeHTTP(w, r)
		})
	}, "a", "b", "c")
	a.run(0, "whole and caught up", "wait")
	a.run(0, "host a can stop", "host", "can-stop", "--wait")
	a.run(0, "a release that does not say", "host", "credentials")
	a.run(0, "SIZE", "shard", "list")
}

func TestAMonitorSeesNoKeysOrNames(t *testing.T) {
	t.Parallel()
	const monitor, tenant, reader = "monitor-0123456789abcdef", "tenant-0123456789abcdef", "reader-0123456789abcdef"
	tokens := filepath.Join(t.TempDir(), "tokens")
	if err := os.WriteFile(tokens, fmt.Appendf(nil, "monitor %s name=prometheus\nwrite %s prefix=a\nread %s\n", monitor, tenant, reader), 0o600); err != nil {
		t.Fatal(err)
	}
	a := start(t, admin.Config{Access: admin.Access{TokensFile: tokens}}, nil, "a")
	a.write("secret", "text")
	a.run(0, "whole and caught up", "wait", "--token", monitor)
	a.run(1, "can spare none", "host", "can-stop", "--token", monitor)
	a.run(1, "token", "wait")
	for _, command := range []string{"shard list", "shard list --json", "top --json", "status --json", "why --json", "balance plan", "host list"} {
		for _, token := range []string{monitor, tenant} {
			if out := a.run(0, "", append(strings.Fields(command), "--token", token)...); strings.Contains(out, "secret") || strings.Contains(out, `"m"`) {
				t.Errorf("%s shows a key:\n%s", command, out)
			}
		}
	}
	a.run(0, "secret", "top", "--json", "--token", reader)
	a.run(0, `"m"`, "shard", "list", "--token", reader)
	a.run(1, "may not see the names", "shard", "list", "note/secret", "--token", monitor)
	a.run(1, "admin role, not monitor", "backup", t.TempDir(), "--token", monitor)
	a.run(1, "admin role, not monitor", "verify", "--token", monitor)
}
