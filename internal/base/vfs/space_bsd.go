//go:build darwin || freebsd

package vfs

import "syscall"

// blockBytes is the unit of the counts of blocks.
func blockBytes(s *syscall.Statfs_t) int64 { return int64(s.Bsize) }
