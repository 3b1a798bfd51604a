// Package statedbtest checks a state machine that is built on package statedb.
package statedbtest

import (
	"errors"
	"log/slog"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/shard/shardtest"
	"github.com/rafthost/raft-host/statedb"
)

// Check is [shardtest.Check] for a state machine that open makes in a database. It sets the
// Open and PowerCut of config, so that each copy has a disk in memory that loses what was not synced.
func Check(open func(*statedb.DB) (shard.StateMachine, error), config shardtest.Config) error {
	if open == nil {
		return errors.New("statedbtest: open is required")
	}
	disks := map[string]*memfs.FS{}
	var opened []*statedb.DB
	config.PowerCut = func(dir string) { disks[dir] = disks[dir].Durable() }
	config.Open = func(dir string) (shard.StateMachine, error) {
		if disks[dir] == nil {
			disks[dir] = memfs.New()
		}
		defer vfs.Mount(dir, disks[dir])()
		db, err := statedb.Open(dir, statedb.Config{Logger: slog.New(slog.DiscardHandler)})
		if err != nil {
			return nil, err
		}
		opened = append(opened, db)
		return open(db)
	}
	err := shardtest.Check(config)
	for _, db := range opened {
		err = errors.Join(err, db.Close())
	}
	return err
}
