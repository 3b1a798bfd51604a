package vfs

import (
	"syscall"
	"testing"
)

func TestBlocksAreCountedInFragments(t *testing.T) {
	if got := blockBytes(&syscall.Statfs_t{Bsize: 1 << 20, Frsize: 4096}); got != 4096 {
		t.Errorf("a block has %d bytes, want 4096", got)
	}
}
