//go:build !(linux || darwin || freebsd)

package vfs

import "errors"

// osSpace is not supported on this system.
func osSpace(string) (free, size int64, err error) { return 0, 0, errors.ErrUnsupported }
