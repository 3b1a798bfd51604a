package pebbledb

import (
	"bufio"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"
)

const tableBufferBytes = 256 << 10

// A bufferingFS gathers the writes of a table. Pebble would make a system call or two
// for each block, and blocks are small so that reading one key is cheap.
type bufferingFS struct{ vfs.FS }

func (b bufferingFS) Create(name string, c vfs.DiskWriteCategory) (vfs.File, error) {
	f, err := b.FS.Create(name, c)
	if err != nil || !strings.HasSuffix(name, ".sst") {
		return f, err
	}
	return bufferedTable{f, bufio.NewWriterSize(f, tableBufferBytes)}, nil
}

// A bufferedTable does not flush when it is closed: Pebble syncs every table that it keeps.
type bufferedTable struct {
	vfs.File
	buffer *bufio.Writer
}

func (t bufferedTable) Write(p []byte) (int, error) { return t.buffer.Write(p) }

func (t bufferedTable) Sync() error { return t.flushThen(t.File.Sync) }

func (t bufferedTable) SyncData() error { return t.flushThen(t.File.SyncData) }

func (t bufferedTable) SyncTo(length int64) (full bool, err error) {
	err = t.flushThen(func() error {
		full, err = t.File.SyncTo(length)
		return err
	})
	return full, err
}

func (t bufferedTable) flushThen(sync func() error) error {
	if err := t.buffer.Flush(); err != nil {
		return err
	}
	return sync()
}
