//go:build linux || darwin || freebsd

package cluster

import "syscall"

// diskSpace returns the bytes that are free to this user, and the disk's size.
func diskSpace(dir string) (free, size int64, err error) {
	var s syscall.Statfs_t
	err = syscall.Statfs(dir, &s)
	block := blockBytes(&s)
	return int64(s.Bavail) * block, int64(s.Blocks) * block, err
}
