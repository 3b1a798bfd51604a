package vfs

import (
	"os"
	"syscall"
)

// Windows opens a directory only with backup semantics, and flushes only a
// handle that may write.
const syncDirFlags = os.O_RDWR | syscall.FILE_FLAG_BACKUP_SEMANTICS
