//go:build unix

package integration

import (
	"syscall"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

// A frozen host keeps its connections open, and when thawed it still has the
// writes that the client has since sent elsewhere.
func TestWritesGoRoundAFrozenHostAndCountOnce(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "tcp", "--shards", "4")
	c.Found("a", "b", "c")
	kv := c.Client()
	load := harness.StartCounters(t, kv, 16, 8)
	load.AwaitProgress(2)
	leader := c.Host(c.Shards()[0].Leader)
	leader.Signal(syscall.SIGSTOP)
	load.AwaitProgress(10)
	leader.Signal(syscall.SIGCONT)
	c.Must("verify")
	load.AwaitProgress(10)
	load.Stop()
	load.Check(t.Context(), kv)
}
