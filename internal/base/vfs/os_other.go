//go:build !windows

package vfs

import "os"

const syncDirFlags = os.O_RDONLY
