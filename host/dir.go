package host

import (
	"errors"
	"io/fs"
	"path/filepath"
	"slices"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/datadir"
)

// A dataDir is a data directory that this process has to itself.
type dataDir struct {
	fs     vfs.FS
	path   string
	unlock func() error
}

func openDir(c Config) (*dataDir, error) {
	unlock, err := vfs.LockDir(c.Dir)
	if err != nil {
		return nil, err
	}
	return &dataDir{vfs.For(c.Dir), c.Dir, unlock}, nil
}

// contents reports which of the two parts of a host's state are there. Each is
// worthless without the other: a host with its identity and no log would vote
// again, having forgotten its promises.
func (d *dataDir) contents() (identity, log bool, err error) {
	top, err := d.fs.List(d.path)
	if err != nil {
		return false, false, err
	}
	segments, err := d.fs.List(filepath.Join(d.path, datadir.Log))
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return slices.Contains(top, datadir.Identity), len(segments) > 0, err
}

// freeBytes fails where the room on the disk cannot be known.
func (d *dataDir) freeBytes() (int64, error) {
	free, _, err := vfs.Space(d.path)
	return free, err
}
