package integration

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

func TestLostAndFoundIsNotTakenForData(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "tcp", "--shards", "1")
	h := c.Add("a")
	format := func(parts ...string) {
		for _, part := range parts {
			if err := errors.Join(os.RemoveAll(filepath.Join(h.Dir, part)), os.MkdirAll(filepath.Join(h.Dir, part, "lost+found"), 0o700)); err != nil {
				t.Fatal(err)
			}
		}
	}
	format(".", "log", "store", "snapshots")
	c.Start(h)
	c.Must("put", "k", "v")
	h.Stop()

	// A new disk in place of the log's must not pass for the log: the host would forget its votes.
	format("log")
	h.Spawn()
	wantWords(t, harness.Result{Status: h.Wait(), Stderr: h.Output()}, 1, "has lost its log")
}

func TestRecoveryRefusesALogOnAMountOfItsOwn(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "tcp", "--shards", "1", "--election-timeout", "300ms")
	h := c.Add("a")
	log := filepath.Join(h.Dir, "log")
	if err := errors.Join(os.MkdirAll(log, 0o700), syscall.Mount("tmpfs", log, "tmpfs", 0, "size=64m")); err != nil {
		t.Skipf("mounting a small tmpfs needs CAP_SYS_ADMIN: %v", err)
	}
	t.Cleanup(func() { _ = syscall.Unmount(log, syscall.MNT_DETACH) })
	c.Found("a", "b")
	c.Must("put", "k", "v")
	h.Kill()
	wantWords(t, c.Run("recover", "--dir", h.Dir, "--accept-data-loss"), 1, "is unchanged", "a mount of its own")
	c.Start(h)
}
