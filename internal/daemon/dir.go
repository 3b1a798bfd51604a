package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/datadir"
	"github.com/rafthost/raft-host/kv"
)

// watchInterval is how often a daemon looks whether its directory is still there.
const watchInterval = time.Second

// ErrRemoved stops a host that is no longer a member of its cluster. It is stored
// in the directory, so every later start there fails with it too.
var ErrRemoved = errors.New("removed from its cluster")

func removed(h host.Config) error {
	return fmt.Errorf("host %q was %w: it was expelled, or its name was taken over, or it was left behind by a recovery or found to be an old copy; "+
		"to come back, move %s aside and join from an empty directory", h.Name, ErrRemoved, h.Dir)
}

// explainStop tells a host's removal from a fault.
func explainStop(cause error, h host.Config) error {
	if stored, err := datadir.Check(h.Dir, h.Name); err == nil && stored != nil && stored.Self.Removed {
		return removed(h)
	}
	return cause
}

// openDB opens the store only in a directory that is whole, idle and this host's:
// opening changes its files, and makes a lost store anew.
func openDB(h host.Config, cfg kv.Config) (*kv.DB, error) {
	unlock, err := vfs.LockDir(h.Dir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unlock() }() // the host locks it again
	if stored, err := datadir.Check(h.Dir, h.Name); err != nil {
		return nil, err
	} else if stored != nil && stored.Self.Removed {
		return nil, removed(h)
	}
	return kv.OpenDB(filepath.Join(h.Dir, datadir.Store), cfg)
}

// watchDir stops a daemon whose directory is deleted or replaced. Its open files
// would go on taking writes that no restart could find.
func (s *Server) watchDir(dir string) {
	opened := map[string]fs.FileInfo{}
	for {
		for _, name := range []string{datadir.Log, datadir.Store} {
			path := filepath.Join(dir, name)
			now, err := os.Stat(path)
			switch {
			case errors.Is(err, fs.ErrNotExist) || err == nil && opened[path] != nil && !os.SameFile(opened[path], now):
				s.end(fmt.Errorf("%s was deleted or moved while the host ran: move it back, or join the cluster as a new host from an empty directory", path))
			case err == nil:
				opened[path] = now
			}
		}
		if !backoff.Sleep(s.life, watchInterval) {
			return
		}
	}
}
