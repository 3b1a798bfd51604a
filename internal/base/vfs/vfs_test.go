package vfs_test

import (
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func second[T any](_ T, err error) error { return err }

func wantFile(t *testing.T, disk vfs.FS, name string, wants ...string) {
	t.Helper()
	if got, err := vfs.ReadFile(disk, name); err != nil || !slices.Contains(wants, string(got)) {
		t.Fatalf("%s holds %q (%v), want one of %q", name, got, err, wants)
	}
}

func TestMemoryBehavesAsTheOSDoes(t *testing.T) {
	t.Chdir(t.TempDir())
	for name, disk := range map[string]vfs.FS{"os": vfs.OS, "memory": memfs.New()} {
		t.Run(name, func(t *testing.T) {
			for i, err := range []error{
				second(disk.Open("a")), second(disk.Create("a/f")), second(disk.List("a")),
				disk.Remove("a"), disk.Rename("a", "b"), disk.SyncDir("a"),
			} {
				if !errors.Is(err, fs.ErrNotExist) {
					t.Errorf("call %d on a missing name: %v", i, err)
				}
			}
			check(t, disk.MkdirAll("a/d"))
			check(t, disk.MkdirAll("a/d"))
			check(t, vfs.WriteAtomic(disk, "a/f", []byte("emptied by Create")))
			f, err := disk.Create("a/f")
			check(t, err)
			check(t, second(f.WriteAt([]byte("xyz"), 1)))
			check(t, errors.Join(f.Truncate(3), f.Truncate(4), f.Sync()))
			if n, err := f.ReadAt(make([]byte, 9), 1); n != 3 || !errors.Is(err, io.EOF) {
				t.Errorf("a read past the end gave %d, %v", n, err)
			}
			check(t, f.Close())
			check(t, disk.Rename("a/f", "a/b"))
			wantFile(t, disk, "a/b", "\x00xy\x00")
			if names, err := disk.List("a"); !slices.Equal(names, []string{"b", "d"}) {
				t.Errorf("List gave %q, %v", names, err)
			}
			for i, err := range []error{f.Sync(), disk.Remove("a"), disk.MkdirAll("a/b"), second(disk.Create("a/d"))} {
				if err == nil {
					t.Errorf("bad call %d succeeded", i)
				}
			}
			check(t, errors.Join(disk.Remove("a/b"), disk.Remove("a/d"), disk.Remove("a")))
		})
	}
}

func TestWriteAtomicLeavesTheOldOrTheNew(t *testing.T) {
	for seed := range 500 {
		disk := memfs.New()
		check(t, vfs.WriteAtomic(disk, "f", []byte("old")))
		disk.FailAt(1+seed%6, memfs.ErrPowerCut)
		wants := []string{"newer"}
		if vfs.WriteAtomic(disk, "f", []byte("newer")) != nil {
			wants = append(wants, "old")
		}
		disk.SetHook(nil)
		disk.Crash(rand.New(rand.NewPCG(uint64(seed), 0)))
		wantFile(t, disk, "f", wants...)
	}
}
