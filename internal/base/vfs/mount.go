package vfs

import (
	"path/filepath"
	"sync"
)

// mounts maps a directory to the FS that holds it. Only tests add to it.
var mounts sync.Map

// Mount puts a directory, and all beneath it, on another file system until unmount
// is called. It is how a test gives a host, its map of shards and its store a disk
// that fails, without an option for that in their configurations. Paths are
// compared as text, and are passed on whole.
func Mount(dir string, fs FS) (unmount func()) {
	dir = filepath.Clean(dir)
	mounts.Store(dir, fs)
	return func() { mounts.Delete(dir) }
}

// For returns the file system that holds a path, which is [OS] outside any [Mount].
func For(path string) FS {
	for path = filepath.Clean(path); ; path = filepath.Dir(path) {
		if fs, ok := mounts.Load(path); ok {
			return fs.(FS)
		}
		if path == filepath.Dir(path) {
			return OS
		}
	}
}

// A SpaceReporter is a mounted file system that has a size of its own.
type SpaceReporter interface {
	// Space returns the bytes that are free, and the size.
	Space() (free, size int64)
}
