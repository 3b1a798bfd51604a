package commands_test

import (
	"io"
	"net/http"
	"path"
	"strconv"
	"strings"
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
