package integration

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

func TestAFullOrReadOnlyDiskStopsOnlyItsHost(t *testing.T) {
	t.Parallel()
	disk := t.TempDir()
	if err := syscall.Mount("tmpfs", disk, "tmpfs", 0, "size=48m"); err != nil {
		t.Skipf("mounting a small tmpfs needs CAP_SYS_ADMIN: %v", err)
	}
	t.Cleanup(func() {
		if err := syscall.Unmount(disk, syscall.MNT_DETACH); err != nil {
			t.Error(err)
		}
	})
	m := newMishap(t, func(victim *harness.Host) {
		victim.Dir = filepath.Join(disk, "data")
		victim.SetFlag("--dir", victim.Dir)
		// Something else fills the disk, faster than the host could hold back.
		victim.SetFlag("--min-free-mib", "-1")
	})
	ballast, err := os.Create(filepath.Join(disk, "ballast"))
	m.must(err)
	fill := func() {
		if _, err := ballast.Write(make([]byte, 48<<20)); !errors.Is(err, syscall.ENOSPC) {
			t.Fatalf("filling the disk: %v", err)
		}
	}
	fill()
	kv, value := m.Client(), []byte(strings.Repeat("x", 256<<10))
	for i := 0; m.victim.Running() && i < 200; i++ {
		_, err := kv.Put(t.Context(), []byte("large"), value)
		m.must(err)
	}
	m.ends(m.victim, m.victim.Dir, "the disk is full", "make room")
	m.load.AwaitProgress(2)
	fill()
	m.refuses(m.victim.Dir, "the disk is full", "make room")
	m.must(errors.Join(ballast.Close(), os.Remove(ballast.Name())))

	m.must(syscall.Mount("", disk, "", syscall.MS_REMOUNT|syscall.MS_RDONLY, ""))
	m.refuses(m.victim.Dir, "read-only", "mount it for writing")
	m.must(syscall.Mount("", disk, "", syscall.MS_REMOUNT, ""))
	m.Start(m.victim)
	m.finish()
}
