// Package pebbledb runs one Pebble database for all of a host's replicas. It is the
// part that packages kv and statedb share, and knows nothing of their keys.
//
// The database has no write-ahead log: what a crash loses, the host applies again from
// the Raft log. A commit is durable once it is flushed, and a crash loses only the
// latest commits, whole. The first fault of the disk stops the database for good.
package pebbledb

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/bloom"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/rafthost/raft-host/internal/base/oslimit"
)

const (
	// DefaultCacheBytes is the usual size of the block cache.
	DefaultCacheBytes = 64 << 20
	// TableBlockBytes is about what a scan reads for each small value.
	TableBlockBytes = 4 << 10
	// Two memtables and a recycled one are all that a restore adds to the heap.
	memTableBytes = 16 << 20
	maxOpenTables = 1000
)

// Config describes a database.
type Config struct {
	// Name is what errors and logs call it, after "the".
	Name string
	// FS defaults to the file system that a host would use for the folder.
	FS         vfs.FS
	CacheBytes int64
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
	// Layout says how deleted data is counted.
	Layout Layout
	// Tune, if set, adjusts Pebble's options.
	Tune func(*pebble.Options)
	// Load, if set, reads what the user keeps in memory. Its error fails Open.
	Load func(*DB) error
}

// A DB is an open database. It is safe for concurrent use.
type DB struct {
	// Pebble is for reads, and for batches, which [DB.Commit] writes.
	Pebble *pebble.DB

	name      string
	log       *slog.Logger
	flushes   flushes
	compactor *compactor
	meters    meters
	size      atomic.Pointer[recentSize]

	failOnce sync.Once
	failed   chan struct{}
	failure  error

	closeOnce sync.Once
	// open is held for reading by WhileOpen, and guards closed.
	open   sync.RWMutex
	closed bool
}

// Open opens or creates the database in a folder.
func Open(dir string, cfg Config) (*DB, error) {
	db := &DB{name: cfg.Name, log: cmp.Or(cfg.Logger, slog.Default()), failed: make(chan struct{})}
	db.compactor = newCompactor(db, cfg.Layout)
	var err error
	if db.Pebble, err = db.openPebble(dir, db.options(dir, cfg)); err == nil && cfg.Load != nil {
		if err = cfg.Load(db); err != nil {
			err = errors.Join(cmp.Or(db.fault(), err), db.Pebble.Close())
		}
	}
	if err != nil {
		return nil, fmt.Errorf("opening the %s in %s: %w", db.name, dir, err)
	}
	db.compactor.start()
	return db, nil
}

func (db *DB) options(dir string, cfg Config) *pebble.Options {
	statsLoaded := sync.OnceFunc(func() { close(db.compactor.statsLoaded) })
	options := &pebble.Options{
		FS:                    cfg.FS,
		DisableWAL:            true,
		FormatMajorVersion:    pebble.FormatColumnarBlocks,
		Logger:                pebbleLogger{db},
		EventListener:         &pebble.EventListener{BackgroundError: db.Fail, DataCorruption: db.corrupted},
		CacheSize:             cfg.CacheBytes + 2*memTableBytes, // memtables are charged to the cache
		MemTableSize:          memTableBytes,
		MaxOpenFiles:          min(maxOpenTables, oslimit.TableFiles()),
		L0CompactionThreshold: 8,
		L0StopWritesThreshold: 64,
		LBaseMaxBytes:         256 << 20,
	}
	// Pebble runs more than one compaction only once it is falling behind.
	options.CompactionConcurrencyRange = func() (lower, upper int) { return 1, max(2, runtime.GOMAXPROCS(0)/4) }
	options.EventListener.TableStatsLoaded = func(pebble.TableStatsInfo) { statsLoaded() }
	options.EventListener.WriteStallBegin = func(pebble.WriteStallBeginInfo) { db.meters.beginStall() }
	options.EventListener.WriteStallEnd = db.meters.endStall
	options.TargetFileSizes[0] = 8 << 20
	options.Levels[0].FilterPolicy = bloom.FilterPolicy(10)
	options.Levels[0].BlockSize = TableBlockBytes
	options.Levels[0].IndexBlockSize = 16 << 10
	if cfg.Tune != nil {
		cfg.Tune(options)
	}
	chooseFS(options, dir)
	options.FS = haltingFS{bufferingFS{limitTables(options.FS, oslimit.TableFiles())}, db}
	return options
}

// Format returns the version that is stored under a key, and refuses one that is not
// known. A new database is given the first of them.
func (db *DB) Format(key []byte, known ...string) (format string, err error) {
	found, err := LookUp(db.Pebble, key, func(value []byte) error {
		if format = string(value); !slices.Contains(known, format) {
			return fmt.Errorf("it has format %q, and this version reads up to %q: run the release that wrote it", value, known[len(known)-1])
		}
		return nil
	})
	if found || err != nil {
		return format, err
	}
	return known[0], db.Pebble.Set(key, []byte(known[0]), pebble.NoSync)
}

// Commit writes a batch atomically, and does not sync. It counts what the batch deletes,
// so that the space is freed in time.
func (db *DB) Commit(batch *pebble.Batch, deleted Deletions) error {
	if err := batch.Commit(pebble.NoSync); err != nil {
		return err
	}
	db.compactor.garbage.add(deleted)
	return nil
}

// Done is closed when a fault has stopped the database.
func (db *DB) Done() <-chan struct{} { return db.failed }

// Err returns the fault that stopped the database, or nil.
func (db *DB) Err() error {
	if err := db.fault(); err != nil {
		return fmt.Errorf("the %s has stopped: %w", db.name, err)
	}
	return nil
}

func (db *DB) fault() error {
	select {
	case <-db.failed:
		return db.failure
	default:
		return nil
	}
}

// Fail stops the database.
func (db *DB) Fail(err error) {
	db.failOnce.Do(func() {
		db.failure = err
		db.log.Error("The "+db.name+" has stopped", "error", err)
		close(db.failed)
	})
}

// WhileOpen calls read unless the database is closed, and keeps it open meanwhile. It is for reads
// that no replica makes, and that closing the host therefore does not end. Pebble panics on a
// read after it is closed. Calls must not be nested.
func (db *DB) WhileOpen(read func() error) error {
	db.open.RLock()
	defer db.open.RUnlock()
	if db.closed {
		return fmt.Errorf("the %s is closed", db.name)
	}
	return read()
}

// Close flushes and closes the database.
func (db *DB) Close() error { return db.closeAfter(db.Flush) }

// Abandon closes the database without a flush, and so loses what a crash would.
func (db *DB) Abandon() error { return db.closeAfter(db.Err) }

func (db *DB) closeAfter(last func() error) (err error) {
	db.closeOnce.Do(func() {
		db.open.Lock()
		db.closed = true
		db.open.Unlock()
		db.meters.close()
		db.compactor.stop()
		err = errors.Join(last(), db.Pebble.Close())
	})
	return err
}

// pebbleLogger turns Pebble's fatal errors, which would end the process, into
// the database's failure.
type pebbleLogger struct{ db *DB }

func (l pebbleLogger) Infof(format string, args ...any) { l.db.log.Debug(fmt.Sprintf(format, args...)) }
func (l pebbleLogger) Errorf(format string, args ...any) {
	l.db.log.Error(fmt.Sprintf(format, args...))
}
func (l pebbleLogger) Fatalf(format string, args ...any) { l.db.Fail(fmt.Errorf(format, args...)) }
