//go:build unix

package oslimit

import (
	"math"
	"syscall"
)

// Files returns how many files and sockets the process may have open.
func Files() int {
	var limit syscall.Rlimit
	if syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil {
		return math.MaxInt32
	}
	return int(min(limit.Cur, math.MaxInt32))
}
