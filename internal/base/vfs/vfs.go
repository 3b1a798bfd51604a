// Package vfs is the seam between the host and its disk, so that tests and the
// simulator can swap in a file system that loses unsynced data.
//
// Nothing is durable until it is synced: a file's bytes and size by
// [File.Sync], and its name by [FS.SyncDir] on its directory.
package vfs

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"
)

// FS is a file system. It is safe for concurrent use. The error for a missing
// file or directory matches [io/fs.ErrNotExist].
//
// Close a file before removing or renaming it: Windows requires that.
type FS interface {
	// Create opens a file for reading and writing, making it or emptying it.
	Create(name string) (File, error)
	// Open opens an existing file for reading and writing.
	Open(name string) (File, error)
	// Remove deletes a file or an empty directory.
	Remove(name string) error
	// Rename gives a file a new name atomically, replacing any file there.
	Rename(oldName, newName string) error
	// List returns the sorted base names of a directory's entries, without the
	// file system's own folders, such as lost+found.
	List(dir string) ([]string, error)
	// MkdirAll makes a directory and its missing parents, durably.
	MkdirAll(dir string) error
	// SyncDir makes earlier creations, removals and renames in dir durable.
	SyncDir(dir string) error
}

// File is an open file. It is safe for concurrent use.
type File interface {
	io.ReaderAt
	io.WriterAt
	io.Closer
	// Sync makes the file's bytes and size durable. After a failure, what was
	// written since the last success may be lost even if a later Sync succeeds.
	Sync() error
	// Size returns the file's length in bytes.
	Size() (int64, error)
	// Truncate sets the file's length, filling any new part with zeros.
	Truncate(size int64) error
}

// WriteAtomic durably replaces a file's contents: a crash leaves either the old
// ones or the new. It goes through name+".tmp", so calls for one name must not
// overlap.
func WriteAtomic(fs FS, name string, data []byte) error {
	temporary := name + ".tmp"
	f, err := fs.Create(temporary)
	if err != nil {
		return err
	}
	if _, err = f.WriteAt(data, 0); err == nil {
		err = f.Sync()
	}
	if err := errors.Join(err, f.Close()); err != nil {
		return err
	}
	if err := fs.Rename(temporary, name); err != nil {
		return err
	}
	return fs.SyncDir(filepath.Dir(name))
}

// ReadFile returns a file's whole contents.
func ReadFile(fs FS, name string) ([]byte, error) {
	f, err := fs.Open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	size, err := f.Size()
	if err != nil {
		return nil, err
	}
	data := make([]byte, size)
	if n, err := f.ReadAt(data, 0); n < len(data) {
		return nil, fmt.Errorf("read %s: %w", name, err)
	}
	return data, nil
}
