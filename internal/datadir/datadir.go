// Package datadir is the layout of the daemon's data directory.
package datadir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/net/mesh"
)

// The names in a data directory.
const (
	Identity  = "identity"
	Log       = engine.LogDir
	Snapshots = engine.ImageDir
	Registry  = "ids"
	Store     = "store"
	Map       = "cluster.map"
	Names     = "cluster.names"
	// Recovering exists while a recovery exchanges the others for new ones.
	Recovering = "recovering"
)

// Stored is what an identity file holds.
type Stored = mesh.Stored

// Has reports whether a directory may hold a name: it is false only if it
// certainly does not.
func Has(dir, name string) bool {
	_, err := os.Lstat(filepath.Join(dir, name))
	return !errors.Is(err, fs.ErrNotExist)
}

// Check refuses a directory that has lost a part or, unless name is empty, is
// another host's. It returns the stored identity, or nil for a new directory. It
// changes nothing.
func Check(dir, name string) (*Stored, error) {
	if Has(dir, Recovering) {
		return nil, fmt.Errorf("the recovery of %s was interrupted: finish it with 'raft-host recover --dir %[1]s --accept-data-loss'", dir)
	}
	stored, err := mesh.ReadStored(vfs.OS, dir, name)
	switch {
	case errors.Is(err, fs.ErrNotExist) && (Has(dir, Map) || !isEmpty(dir, Log)):
		return nil, Lost(dir, "identity file")
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	}
	for _, part := range []string{Log, Store} {
		if stored.Cluster != 0 && isEmpty(dir, part) {
			return nil, Lost(dir, part)
		}
	}
	return stored, nil
}

// Lost returns the refusal of a directory that lacks a part.
func Lost(dir, part string) error {
	return fmt.Errorf("%s has lost its %s: put that back, or move the directory aside and join the cluster as a new host", dir, part)
}

// isEmpty leaves any other failure to whoever opens the folder.
func isEmpty(dir, name string) bool {
	entries, err := vfs.OS.List(filepath.Join(dir, name))
	return errors.Is(err, fs.ErrNotExist) || err == nil && len(entries) == 0
}
