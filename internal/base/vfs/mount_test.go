package vfs_test

import (
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
)

func TestAMountCoversItsDirectoryAndNoOther(t *testing.T) {
	disk := memfs.New()
	unmount := vfs.Mount("/data/a/", disk)
	for path, want := range map[string]vfs.FS{"/data/a": disk, "/data/a/log/1": disk, "/data/ab": vfs.OS, "/data": vfs.OS, "a": vfs.OS, "": vfs.OS} {
		if got := vfs.For(path); got != want {
			t.Errorf("%q is on a %T", path, got)
		}
	}
	if unmount(); vfs.For("/data/a") != vfs.OS {
		t.Error("the mount outlasts its end")
	}
}
