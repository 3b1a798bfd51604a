package host

import (
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/datadir"
	"github.com/rafthost/raft-host/shard"
)

// Recover is the last resort when a quorum is gone for good, and may lose
// acknowledged writes. It reads the directory of a stopped host, which it leaves
// as it is, and writes a new one. There the host is alone in a new cluster, which
// refuses the old one's hosts, and is the only voter of each shard that it held,
// but for those in without. It returns the replicas as they were.
//
// Every entry in the log counts as committed. The caller copies the data of any
// [shard.Durable] state machine. After an error or a crash, delete the new
// directory and begin again.
func Recover(from, to string, without ...shard.ID) (_ []shard.Status, err error) {
	if !datadir.Has(from, datadir.Identity) {
		return nil, fmt.Errorf("%s has no identity file, so it is not a host's directory", from)
	}
	unlock, err := vfs.LockDir(from)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, unlock()) }()
	return datadir.ForceNewCluster(from, to, without...)
}
