package vfs

import (
	"errors"
	"io/fs"
	"runtime"
	"syscall"
)

// Sync uses fdatasync, which skips the journal commit that fsync would spend on
// the modification time alone.
func (f osFile) Sync() error {
	defer runtime.KeepAlive(f.File)
	for {
		err := syscall.Fdatasync(int(f.Fd()))
		if err == nil {
			return nil
		}
		if !errors.Is(err, syscall.EINTR) {
			return &fs.PathError{Op: "sync", Path: f.Name(), Err: err}
		}
	}
}
