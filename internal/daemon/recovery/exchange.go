package recovery

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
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

var parts = []string{datadir.Identity, datadir.Log, datadir.Registry, datadir.Snapshots, datadir.Store, datadir.Map, datadir.Names}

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

// requireOneMount refuses a part that is a mount of its own. It could not be renamed,
// so the exchange would stop half way, and no host would start on the directory.
func requireOneMount(dir, scratch string) error {
	const probeName = "recovery.probe"
	for _, part := range parts {
		folder, probe := filepath.Join(dir, part), filepath.Join(scratch, probeName)
		if info, err := os.Lstat(folder); err != nil || !info.IsDir() {
			continue
		}
		if err := os.WriteFile(probe, nil, 0o600); err != nil {
			return err
		}
		if err := os.Rename(probe, filepath.Join(folder, probeName)); err != nil {
			return fmt.Errorf("%s seems to be a mount of its own, so copy the whole directory to one file system and recover that: %w", folder, err)
		}
		if err := os.Remove(filepath.Join(folder, probeName)); err != nil {
			return err
		}
	}
	return nil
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
