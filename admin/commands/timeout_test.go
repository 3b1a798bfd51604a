package commands_test

import (
	"io"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/admin/commands"
)

func TestOneTimeoutCoversAChangeAndTheWaitForIt(t *testing.T) {
	t.Parallel()
	const timeout, delay = 3 * time.Second, 300 * time.Millisecond
	var leftMillis atomic.Int64
	a := start(t, admin.Config{}, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch path.Base(r.URL.Path) {
			case "DrainHost", "SetReplicas": // these are slow, and change nothing
				time.Sleep(delay)
				w.Header().Set("Content-Type", "application/proto")
				return
			case "ListShards":
				left, _ := strconv.ParseInt(r.Header.Get("Connect-Timeout-Ms"), 10, 64) // zero fails the test
				leftMillis.Store(left)
			}
			next.ServeHTTP(w, r)
		})
	}, "a")
	for _, command := range []string{"host drain a", "replicas 2"} {
		leftMillis.Store(0)
		// On a slow machine the time can run out before the wait begins.
		for try := 0; try < 10 && leftMillis.Load() == 0; try++ {
			args := append(strings.Fields(command), "--endpoints", a.endpoints[0], "--timeout", timeout.String())
			commands.Run(t.Context(), "notes admin", args, io.Discard, io.Discard)
		}
		if left := time.Duration(leftMillis.Load()) * time.Millisecond; left == 0 || left > timeout-delay {
			t.Errorf("%s: after %v of its %v, the wait has %v", command, delay, timeout, left)
		}
	}
}

func TestATimeoutNamesTheMissingQuorumAndSaysWhatMayStillHappen(t *testing.T) {
	t.Parallel()
	a := start(t, admin.Config{}, nil, "a", "b", "c")
	a.run(0, "", "shard", "move", "1", "--to", "b,c")
	a.run(0, "", "wait")
	// A stalled machine can make a command run out of time at an earlier step, or in its last look.
	expect := func(command string, wants ...string) {
		var out strings.Builder
		for try := range 10 {
			out.Reset()
			args := append(strings.Fields(command), "--endpoints", a.endpoints[0], "--timeout", (time.Duration(try+1) * 300 * time.Millisecond).String())
			status := commands.Run(t.Context(), "notes admin", args, io.Discard, &out)
			if status == 1 && !slices.ContainsFunc(wants, func(want string) bool { return !strings.Contains(out.String(), want) }) {
				return
			}
		}
		t.Errorf("%s: got %q, want %q", command, &out, wants)
	}
	const undecided = "the change may still take effect once these have a quorum:"
	a.stop["c"]()
	expect("shard move 1 --to a,b", undecided, "\n  shard 1: ", "c unreachable")
	a.stop["b"]()
	var running sync.WaitGroup
	for _, command := range []string{"shard move 2 --to a", "shard lead 2 --to b", "shard unpin 2", "host drain c", "replicas 2", "balance off"} {
		running.Go(func() { expect(command, undecided, "\n  the directory: ", "b unreachable") })
	}
	running.Go(func() { expect("shard force 2", "was not changed", "longer --timeout") })
	running.Wait()
}
