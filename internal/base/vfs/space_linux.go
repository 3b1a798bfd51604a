package vfs

import (
	"cmp"
	"syscall"
)

// blockBytes is the unit of the counts of blocks. On Linux that is Frsize. Bsize is
// the best size for a transfer, which on virtiofs can be 256 times as much.
func blockBytes(s *syscall.Statfs_t) int64 {
	return int64(cmp.Or(s.Frsize, s.Bsize)) //nolint:unconvert // its type differs between processors
}
