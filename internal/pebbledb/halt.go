package pebbledb

import (
	"errors"
	"strings"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// A haltingFS is Pebble's file system. The first write that fails stops the
// database, and from then on every change is dropped and reported as made.
//
// Pebble retries a failed flush for ever, and Open and stalled commits wait for
// that. This way they return, and the files stay as a crash at the failure would
// have left them. Nothing is acknowledged, since a sync ends by asking [DB.Err].
type haltingFS struct {
	vfs.FS
	db *DB
}

// write makes a change whose failure Pebble must not see.
func (db *DB) write(change func() error) {
	if db.fault() != nil {
		return
	}
	if err := change(); err != nil {
		db.Fail(err)
	}
}

func (h haltingFS) create(open func() (vfs.File, error)) (f vfs.File, err error) {
	h.db.write(func() error {
		f, err = open()
		return err
	})
	if f == nil || err != nil {
		f, err = vfs.NewMem().Create("dropped", vfs.WriteCategoryUnspecified)
	}
	return haltingFile{f, h.db}, err
}

func (h haltingFS) Create(name string, c vfs.DiskWriteCategory) (vfs.File, error) {
	// Pebble creates a manifest and then a marker that names it, and only then syncs the
	// folder. A power cut must not keep the marker and lose the manifest.
	if strings.HasPrefix(h.PathBase(name), "marker.manifest.") {
		h.db.write(func() error { return syncDir(h.FS, h.PathDir(name)) })
	}
	return h.create(func() (vfs.File, error) { return h.FS.Create(name, c) })
}

func syncDir(fs vfs.FS, name string) error {
	dir, err := fs.OpenDir(name)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

func (h haltingFS) ReuseForWrite(from, to string, c vfs.DiskWriteCategory) (vfs.File, error) {
	return h.create(func() (vfs.File, error) { return h.FS.ReuseForWrite(from, to, c) })
}

func (h haltingFS) OpenDir(name string) (vfs.File, error) {
	f, err := h.FS.OpenDir(name)
	if err != nil {
		return nil, err
	}
	return haltingFile{f, h.db}, nil
}

func (h haltingFS) Remove(name string) error {
	if h.db.fault() != nil {
		return nil //nolint:nilerr // the manifest on disk may still list the file
	}
	return h.FS.Remove(name)
}

func (h haltingFS) Rename(from, to string) error {
	h.db.write(func() error { return h.FS.Rename(from, to) })
	return nil
}

type haltingFile struct {
	vfs.File
	db *DB
}

func (f haltingFile) Write(p []byte) (int, error) {
	f.db.write(func() error {
		_, err := f.File.Write(p)
		return err
	})
	return len(p), nil
}

func (f haltingFile) Sync() error {
	f.db.write(f.File.Sync)
	return nil
}

func (f haltingFile) SyncData() error {
	f.db.write(f.File.SyncData)
	return nil
}

func (f haltingFile) SyncTo(length int64) (full bool, _ error) {
	f.db.write(func() (err error) {
		full, err = f.File.SyncTo(length)
		return err
	})
	return full, nil
}
