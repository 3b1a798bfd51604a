package pebbledb

import (
	"errors"
	"io"
	"io/fs"
	"path/filepath"

	pebblevfs "github.com/cockroachdb/pebble/v2/vfs"

	"github.com/rafthost/raft-host/internal/base/vfs"
)

// pebbleFS gives Pebble one of this module's file systems. It refuses the calls that
// only a write-ahead log, an ingestion or a checkpoint would make.
type pebbleFS struct{ fs vfs.FS }

func (p pebbleFS) Create(name string, _ pebblevfs.DiskWriteCategory) (pebblevfs.File, error) {
	return asPebbleFile(p.fs.Create(name))
}

func (p pebbleFS) Open(name string, _ ...pebblevfs.OpenOption) (pebblevfs.File, error) {
	return asPebbleFile(p.fs.Open(name))
}

func (p pebbleFS) OpenDir(name string) (pebblevfs.File, error) {
	_, err := p.fs.List(name)
	return asPebbleFile(directory{fs: p.fs, name: name}, err)
}

func (p pebbleFS) Stat(name string) (pebblevfs.FileInfo, error) {
	if _, err := p.fs.List(name); err == nil {
		return fileInfo{dir: true}, nil
	}
	f, err := p.Open(name)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return f.Stat()
}

func (p pebbleFS) Remove(name string) error                 { return p.fs.Remove(name) }
func (p pebbleFS) Rename(from, to string) error             { return p.fs.Rename(from, to) }
func (p pebbleFS) MkdirAll(dir string, _ fs.FileMode) error { return p.fs.MkdirAll(dir) }
func (p pebbleFS) List(dir string) ([]string, error)        { return p.fs.List(dir) }

func (pebbleFS) Lock(string) (io.Closer, error) { return io.NopCloser(nil), nil }
func (pebbleFS) PathBase(path string) string    { return filepath.Base(path) }
func (pebbleFS) PathJoin(elem ...string) string { return filepath.Join(elem...) }
func (pebbleFS) PathDir(path string) string     { return filepath.Dir(path) }
func (pebbleFS) Unwrap() pebblevfs.FS           { return nil }
func (pebbleFS) Link(_, _ string) error         { return errors.ErrUnsupported }
func (pebbleFS) RemoveAll(string) error         { return errors.ErrUnsupported }

func (pebbleFS) GetDiskUsage(string) (pebblevfs.DiskUsage, error) {
	return pebblevfs.DiskUsage{}, pebblevfs.ErrUnsupported
}

func (pebbleFS) OpenReadWrite(string, pebblevfs.DiskWriteCategory, ...pebblevfs.OpenOption) (pebblevfs.File, error) {
	return nil, errors.ErrUnsupported
}

func (pebbleFS) ReuseForWrite(_, _ string, _ pebblevfs.DiskWriteCategory) (pebblevfs.File, error) {
	return nil, errors.ErrUnsupported
}

// A directory is a file that can only be synced and closed.
type directory struct {
	vfs.File
	fs   vfs.FS
	name string
}

func (d directory) Sync() error { return d.fs.SyncDir(d.name) }
func (directory) Close() error  { return nil }

// A pebbleFile is a file with a position.
type pebbleFile struct {
	vfs.File
	offset int64
}

func asPebbleFile(f vfs.File, err error) (pebblevfs.File, error) {
	if err != nil {
		return nil, err
	}
	return &pebbleFile{File: f}, nil
}

func (f *pebbleFile) Read(b []byte) (int, error) {
	n, err := f.ReadAt(b, f.offset)
	if f.offset += int64(n); n > 0 {
		return n, nil
	}
	return 0, err
}

func (f *pebbleFile) Write(b []byte) (int, error) {
	n, err := f.WriteAt(b, f.offset)
	f.offset += int64(n)
	return n, err
}

func (f *pebbleFile) Stat() (pebblevfs.FileInfo, error) {
	size, err := f.Size()
	return fileInfo{size: size}, err
}

func (f *pebbleFile) SyncData() error                 { return f.Sync() }
func (*pebbleFile) SyncTo(int64) (full bool, _ error) { return false, nil }
func (*pebbleFile) Preallocate(_, _ int64) error      { return nil }
func (*pebbleFile) Prefetch(_, _ int64) error         { return nil }
func (*pebbleFile) Fd() uintptr                       { return pebblevfs.InvalidFd }

// A fileInfo has the methods that Pebble calls.
type fileInfo struct {
	fs.FileInfo
	size int64
	dir  bool
}

func (i fileInfo) Size() int64                { return i.size }
func (i fileInfo) IsDir() bool                { return i.dir }
func (fileInfo) DeviceID() pebblevfs.DeviceID { return pebblevfs.DeviceID{} }
