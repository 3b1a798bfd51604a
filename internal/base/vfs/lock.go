package vfs

import (
	"fmt"
	"path/filepath"

	"github.com/gofrs/flock"
)

// LockName is the file by which a data directory is locked.
const LockName = "lock"

// LockDir makes a data directory if need be, and keeps others out of it until
// unlock is called or the process ends. A directory under a [Mount] takes no lock.
func LockDir(dir string) (unlock func() error, err error) {
	if fs := For(dir); fs != OS {
		return func() error { return nil }, fs.MkdirAll(dir)
	}
	if err := OS.MkdirAll(dir); err != nil {
		return nil, err
	}
	lock := flock.New(filepath.Join(dir, LockName))
	if locked, err := lock.TryLock(); err != nil {
		return nil, fmt.Errorf("locking %s: %w", dir, err)
	} else if !locked {
		return nil, fmt.Errorf("%s is in use by another host: stop that one, or give this one a directory of its own", dir)
	}
	return lock.Close, nil
}
