package statedb

import (
	"cmp"
	"fmt"
	"log/slog"
	"sync"

	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/router"
)

const defaultSplitBytes = 1 << 30

// Config tunes a [DB]. The zero value works.
type Config struct {
	// CacheBytes is the size of the block cache. The default is 64 MiB.
	CacheBytes int64
	// SplitBytes is the size past which [DB.Oversized] has a shard split. The default is 1 GiB.
	SplitBytes int64
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
}

// A DB holds the replicas of one host, of any number of kinds. It has no log of its own:
// what a crash loses, the host applies again from the Raft log.
type DB struct {
	disk       *pebbledb.DB
	owners     owners
	splitBytes uint64
	// trackers has a *multishard.Tracker for each kind.
	trackers sync.Map
}

// Open opens or creates the database in a folder of its own, which may be inside the host's.
func Open(dir string, cfg Config) (*DB, error) {
	if dir == "" || cfg.CacheBytes < 0 || cfg.SplitBytes < 0 {
		return nil, fmt.Errorf("opening the database in %q: it needs a folder, and no size can be negative", dir)
	}
	db := &DB{splitBytes: uint64(cmp.Or(cfg.SplitBytes, defaultSplitBytes))}
	_, err := pebbledb.Open(dir, pebbledb.Config{
		Name: "database", CacheBytes: cmp.Or(cfg.CacheBytes, pebbledb.DefaultCacheBytes), Logger: cfg.Logger,
		Layout: garbageLayout(), Load: db.load,
	})
	if err != nil {
		return nil, err
	}
	return db, nil
}

func (db *DB) load(disk *pebbledb.DB) error {
	db.disk = disk
	if _, err := disk.Format([]byte{prefixFormat}, format); err != nil {
		return err
	}
	return db.owners.load(disk.Pebble)
}

// Ranges returns the keys that this host's replicas of a key space hold, in order.
// It is the function that cluster.Recover needs.
func (db *DB) Ranges(kind string) []router.Range { return db.owners.ranges(kind) }

// Done is closed when a disk fault has stopped the database. Its replicas then
// stop too, and the host should be closed.
func (db *DB) Done() <-chan struct{} { return db.disk.Done() }

// Err returns the fault that stopped the database, or nil.
func (db *DB) Err() error { return db.disk.Err() }

// Close flushes and closes the database. Close the host first.
func (db *DB) Close() error { return db.disk.Close() }
