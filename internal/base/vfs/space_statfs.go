//go:build linux || darwin || freebsd

package vfs

import "syscall"

// osSpace returns the bytes that are free to this user, and the disk's size.
func osSpace(dir string) (free, size int64, err error) {
	var s syscall.Statfs_t
	err = syscall.Statfs(dir, &s)
	block := blockBytes(&s)
	return int64(s.Bavail) * block, int64(s.Blocks) * block, err
}
