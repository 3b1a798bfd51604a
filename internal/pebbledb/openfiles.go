package pebbledb

import (
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// A limitingFS bounds how many tables stay open for reading. Pebble's MaxOpenFiles does
// not: its cache keeps at least 64 tables, an iterator keeps those that it uses, and a
// table that leaves the cache waits to be closed in one of GOMAXPROCS queues of 100.
// On a busy machine those queues fill, and the log could then open no file.
type limitingFS struct {
	vfs.FS
	// open has an element for each table that keeps its file open.
	open chan struct{}
}

func limitTables(fs vfs.FS, limit int) limitingFS { return limitingFS{fs, make(chan struct{}, limit)} }

func (l limitingFS) Open(name string, opts ...vfs.OpenOption) (vfs.File, error) {
	f, err := l.FS.Open(name, opts...)
	if err != nil || !strings.HasSuffix(name, ".sst") {
		return f, err
	}
	select {
	case l.open <- struct{}{}:
		return openTable{f, l.open}, nil
	default:
		return closedTable{f, l.FS, name}, f.Close()
	}
}

type openTable struct {
	vfs.File
	open chan struct{}
}

func (t openTable) Close() error {
	defer func() { <-t.open }()
	return t.File.Close()
}

// A closedTable opens its file for each read. A table never changes, and Pebble does
// not delete one that is in use.
type closedTable struct {
	vfs.File // closed
	fs       vfs.FS
	name     string
}

func (t closedTable) ReadAt(p []byte, offset int64) (int, error) {
	f, err := t.fs.Open(t.name)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	return f.ReadAt(p, offset)
}

func (t closedTable) Stat() (vfs.FileInfo, error) { return t.fs.Stat(t.name) }
func (closedTable) Prefetch(_, _ int64) error     { return nil }
func (closedTable) Fd() uintptr                   { return vfs.InvalidFd }
func (closedTable) Close() error                  { return nil }
