package datadir

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/core/engine"
	"github.com/rafthost/raft-host/internal/net/mesh"
	"github.com/rafthost/raft-host/shard"
)

// ForceNewCluster is host.Recover for a caller that holds the lock of from.
func ForceNewCluster(from, to string, without ...shard.ID) ([]shard.Status, error) {
	stored, err := mesh.ReadStored(vfs.OS, from, "")
	switch {
	case err != nil:
		return nil, err
	case stored.Cluster == 0:
		return nil, fmt.Errorf("the host in %s never founded or joined a cluster: recover from another host", from)
	case Has(to, Identity) || !isEmpty(to, Log):
		return nil, fmt.Errorf("%s holds a host already, or part of one: recover into an empty directory", to)
	}
	were, err := engine.ForceNewCluster(vfs.OS, from, to, stored.Self.ID, without)
	if err != nil {
		return nil, err
	}
	if err := Clone(filepath.Join(from, Snapshots), filepath.Join(to, Snapshots), CopyFile); err != nil {
		return nil, err
	}
	// The identity comes last, since no host opens a log without one.
	return were, stored.ForceNewCluster(vfs.OS, to)
}

// Clone durably makes a folder with the files of another, if that exists.
func Clone(from, to string, cloneFile func(from, to string) error) error {
	entries, err := os.ReadDir(from)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if err := vfs.OS.MkdirAll(to); err != nil {
		return err
	}
	for _, e := range entries {
		if e.IsDir() {
			continue
		}
		if err := cloneFile(filepath.Join(from, e.Name()), filepath.Join(to, e.Name())); err != nil {
			return err
		}
	}
	return vfs.OS.SyncDir(to)
}

// CopyFile makes a new file with the bytes of another, and syncs them.
func CopyFile(from, to string) error {
	in, err := os.Open(from)
	if err != nil {
		return err
	}
	defer in.Close()
	out, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(out, in)
	return errors.Join(err, out.Sync(), out.Close())
}
