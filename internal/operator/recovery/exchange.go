package recovery

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/datadir"
)

// The folder in which a recovery works has three names in turn:
//
//	recovering.tmp      the new parts are being built in its folder "new"; it counts for nothing
//	recovering          they are whole, and change places with the old; no host starts
//	before-recovery-N   it holds the old parts, and is a whole data directory
const (
	scratchName = datadir.Recovering + ".tmp"
	newName     = "new"
	keptPrefix  = "before-recovery-"
)

var parts = []string{datadir.Identity, datadir.Log, datadir.Snapshots, datadir.Store, datadir.Map}

// exchange puts the new parts in place of the old, going on from wherever a crash
// left off. It returns where the old ones are.
func exchange(files vfs.FS, dir string) (kept string, err error) {
	old := filepath.Join(dir, datadir.Recovering)
	fresh := filepath.Join(old, newName)
	present, err := files.List(dir)
	if err != nil {
		return "", err
	}
	if !slices.Contains(present, datadir.Recovering) {
		if err := move(files, filepath.Join(dir, scratchName), old); err != nil {
			return "", err
		}
	}
	waiting, err := files.List(fresh)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	for _, part := range parts {
		if !slices.Contains(waiting, part) {
			continue
		}
		if slices.Contains(present, part) {
			if err := move(files, filepath.Join(dir, part), filepath.Join(old, part)); err != nil {
				return "", err
			}
		}
		if err := move(files, filepath.Join(fresh, part), filepath.Join(dir, part)); err != nil {
			return "", err
		}
	}
	for _, leftover := range []string{filepath.Join(fresh, vfs.LockName), fresh} {
		if err := files.Remove(leftover); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return "", err
		}
	}
	n := 1
	for slices.Contains(present, fmt.Sprint(keptPrefix, n)) {
		n++
	}
	kept = filepath.Join(dir, fmt.Sprint(keptPrefix, n))
	return kept, move(files, old, kept)
}

// move syncs the new name before the loss of the old.
func move(files vfs.FS, from, to string) error {
	if err := files.Rename(from, to); err != nil {
		return err
	}
	if err := files.SyncDir(filepath.Dir(to)); err != nil {
		return err
	}
	return files.SyncDir(filepath.Dir(from))
}
