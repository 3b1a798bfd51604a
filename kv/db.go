package kv

import (
	"bytes"
	"cmp"
	"fmt"
	"log/slog"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
)

// Kind names the store's key space and state machine.
const Kind = "kv"

// Config tunes a [DB]. The zero value works.
type Config struct {
	// CacheBytes is the size of the block cache. The default is 64 MiB.
	CacheBytes int64
	// SplitBytes is the size on disk past which a shard is split in two. The
	// default is 1 GiB, and a negative size is never.
	SplitBytes int64
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
}

// A DB is the storage of one host's replicas. It has no log of its own: what a
// crash loses, the host applies again from the Raft log.
type DB struct {
	disk   *pebbledb.DB
	pebble *pebble.DB
	sweeps schedule
	// transactions has the replicas that take part in one across slots.
	transactions multishard.Tracker

	indexing indexing
	sizes    sizeHints

	slotOwners slotOwners
	splitBytes int64
}

// OpenDB opens or creates the database in a folder, which may be inside the host's.
func OpenDB(dir string, cfg Config) (*DB, error) { return openDB(vfs.Default, dir, cfg) }

func openDB(fs vfs.FS, dir string, cfg Config) (*DB, error) {
	db := &DB{sweeps: newSchedule(), splitBytes: cmp.Or(cfg.SplitBytes, defaultSplitBytes)}
	cacheBytes := cmp.Or(cfg.CacheBytes, pebbledb.DefaultCacheBytes)
	db.indexing.builds, db.indexing.cacheBytes = newSchedule(), cacheBytes/indexCacheShare
	_, err := pebbledb.Open(dir, pebbledb.Config{
		Name: "store", FS: fs, CacheBytes: cacheBytes, Logger: cfg.Logger, Layout: garbageLayout(), Tune: separateIndexes, Load: db.load,
	})
	if err != nil {
		return nil, err
	}
	return db, nil
}

// separateIndexes makes tables end at the bounds of the indexes.
func separateIndexes(options *pebble.Options) {
	index := pebble.KeyRange{Start: []byte{prefixBuild}, End: []byte{prefixIndex + 1}}
	options.Experimental.SpanPolicyFunc = pebble.MakeStaticSpanPolicyFunc(bytes.Compare, index, pebble.SpanPolicy{})
}

func (db *DB) load(disk *pebbledb.DB) error {
	db.disk, db.pebble = disk, disk.Pebble
	format, err := disk.Format([]byte{prefixFormat}, formatPlain, formatIndexed)
	if err != nil {
		return err
	}
	if format == formatIndexed {
		db.indexing.enable()
	}
	return db.slotOwners.load(db.pebble)
}

// Space returns the store's key space for [cluster.Config]. A new cluster gets
// the given number of shards, with equal shares of the slots.
func (db *DB) Space(shards int) (cluster.Space, error) {
	if shards < 1 || shards > ops.Slots {
		return cluster.Space{}, fmt.Errorf("the store has from 1 to %d shards, not %d", ops.Slots, shards)
	}
	space := cluster.Space{Kind: Kind, Machine: db.openMachine, Oversized: db.oversized, Transactions: &db.transactions}
	for i := 1; i < shards; i++ {
		space.Splits = append(space.Splits, ops.SlotKey(i*ops.Slots/shards))
	}
	return space, nil
}

// Done is closed when a disk fault has stopped the database. Its replicas then
// stop too, and the host should be closed.
func (db *DB) Done() <-chan struct{} { return db.disk.Done() }

// Err returns the fault that stopped the database, or nil.
func (db *DB) Err() error { return db.disk.Err() }

// Close flushes and closes the database. Close the cluster first.
func (db *DB) Close() error { return db.disk.Close() }

func lookUp(r pebble.Reader, key []byte, use func(value []byte) error) (found bool, err error) {
	return pebbledb.LookUp(r, key, use)
}

func iterate(r pebble.Reader, opts *pebble.IterOptions, use func(*pebble.Iterator) error) error {
	return pebbledb.Iterate(r, opts, use)
}
