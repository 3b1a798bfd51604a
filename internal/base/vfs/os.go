package vfs

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

// OS is the operating system's file system. Only their owner may use the files
// and directories that it makes.
var OS FS = osFS{}

type osFS struct{}

func (osFS) Create(name string) (File, error) { return openFile(name, os.O_CREATE|os.O_TRUNC) }
func (osFS) Open(name string) (File, error)   { return openFile(name, 0) }
func (osFS) Remove(name string) error         { return os.Remove(name) }

func (osFS) Rename(oldName, newName string) error { return os.Rename(oldName, newName) }

// mountFolders are what file systems keep for themselves at the top of a mount. A
// folder that holds nothing else is empty.
var mountFolders = []string{"lost+found", ".snapshot", ".zfs", ".fseventsd", "System Volume Information"}

func (osFS) List(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	names := make([]string, 0, len(entries))
	for _, entry := range entries {
		if !entry.IsDir() || !slices.Contains(mountFolders, entry.Name()) {
			names = append(names, entry.Name())
		}
	}
	return names, nil
}

func (o osFS) MkdirAll(dir string) error {
	dir = filepath.Clean(dir)
	parent := filepath.Dir(dir)
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || parent == dir {
		return os.MkdirAll(dir, 0o700) // Refuses whatever is not a directory.
	}
	if err := o.MkdirAll(parent); err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return o.SyncDir(parent)
}

func (osFS) SyncDir(dir string) error {
	d, err := os.OpenFile(dir, syncDirFlags, 0)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}

// osFile takes Sync from os.File, which uses F_FULLFSYNC on macOS and
// FlushFileBuffers on Windows. Linux has a cheaper one of its own.
type osFile struct{ *os.File }

func openFile(name string, flags int) (File, error) {
	f, err := os.OpenFile(name, os.O_RDWR|flags, 0o600)
	if err != nil {
		return nil, err
	}
	return osFile{f}, nil
}

func (f osFile) Size() (int64, error) {
	info, err := f.Stat()
	if err != nil {
		return 0, err
	}
	return info.Size(), nil
}
