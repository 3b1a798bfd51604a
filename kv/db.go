package kv

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/bloom"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/internal/base/oslimit"
	hostfs "github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/kv/ops"
)

// Kind names the store's key space and state machine.
const Kind = "kv"

const (
	defaultCacheBytes = 64 << 20
	// Two memtables and a recycled one are all that a restore adds to the heap.
	memTableBytes = 16 << 20
	// tableBlockBytes is about what a scan reads for each small value.
	tableBlockBytes = 4 << 10
	maxOpenTables   = 1000
)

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
	pebble *pebble.DB
	log    *slog.Logger
	sweeps schedule

	compactor *compactor
	indexing  indexing

	slotOwners slotOwners
	splitBytes int64

	flushing       sync.Mutex
	flushesStarted atomic.Uint64
	flushesDone    uint64 // guarded by flushing

	failOnce sync.Once
	failed   chan struct{}
	failure  error

	closeOnce sync.Once
}

// A pebbleMount is a test's file system that can hold the database too. It puts
// itself in the options, and may shrink the sizes in them.
type pebbleMount interface{ ConfigurePebble(*pebble.Options) }

// OpenDB opens or creates the database in a folder, which may be inside the host's.
func OpenDB(dir string, cfg Config) (*DB, error) { return openDB(vfs.Default, dir, cfg) }

func openDB(fs vfs.FS, dir string, cfg Config) (*DB, error) {
	db := &DB{log: cmp.Or(cfg.Logger, slog.Default()), sweeps: newSchedule(), failed: make(chan struct{})}
	db.splitBytes = cmp.Or(cfg.SplitBytes, defaultSplitBytes)
	cacheBytes := cmp.Or(cfg.CacheBytes, defaultCacheBytes)
	db.compactor, db.indexing.builds, db.indexing.cacheBytes = newCompactor(db), newSchedule(), cacheBytes/indexCacheShare
	statsLoaded := sync.OnceFunc(func() { close(db.compactor.statsLoaded) })
	options := &pebble.Options{
		FS:                    fs,
		DisableWAL:            true,
		FormatMajorVersion:    pebble.FormatColumnarBlocks,
		Logger:                pebbleLogger{db},
		EventListener:         &pebble.EventListener{BackgroundError: db.fail, DataCorruption: db.corrupted},
		CacheSize:             cacheBytes + 2*memTableBytes, // memtables are charged to the cache
		MemTableSize:          memTableBytes,
		MaxOpenFiles:          min(maxOpenTables, oslimit.TableFiles()),
		L0CompactionThreshold: 8,
		L0StopWritesThreshold: 64,
		LBaseMaxBytes:         256 << 20,
	}
	options.EventListener.TableStatsLoaded = func(pebble.TableStatsInfo) { statsLoaded() }
	index := pebble.KeyRange{Start: []byte{prefixBuild}, End: []byte{prefixIndex + 1}}
	options.Experimental.SpanPolicyFunc = pebble.MakeStaticSpanPolicyFunc(bytes.Compare, index, pebble.SpanPolicy{}) // tables end at its bounds
	options.TargetFileSizes[0] = 8 << 20
	options.Levels[0].FilterPolicy = bloom.FilterPolicy(10)
	options.Levels[0].BlockSize = tableBlockBytes
	options.Levels[0].IndexBlockSize = 16 << 10
	if mounted, ok := hostfs.For(dir).(pebbleMount); ok {
		mounted.ConfigurePebble(options)
	}
	options.FS = haltingFS{bufferingFS{options.FS}, db}
	var err error
	if db.pebble, err = db.openPebble(dir, options); err != nil {
		return nil, fmt.Errorf("opening the store in %s: %w", dir, err)
	}
	if err = db.checkFormat(); err == nil {
		err = db.slotOwners.load(db.pebble)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("opening the store in %s: %w", dir, cmp.Or(db.fault(), err)), db.pebble.Close())
	}
	db.compactor.start()
	return db, nil
}

func (db *DB) checkFormat() error {
	key := []byte{prefixFormat}
	found, err := lookUp(db.pebble, key, func(value []byte) error {
		switch string(value) {
		case formatPlain:
		case formatIndexed:
			db.indexing.enable()
		default:
			return fmt.Errorf("it has format %q, and this version reads up to %q: run the release that wrote it", value, formatIndexed)
		}
		return nil
	})
	if found || err != nil {
		return err
	}
	return db.pebble.Set(key, []byte(formatPlain), pebble.NoSync)
}

// Space returns the store's key space for [cluster.Config]. A new cluster gets
// the given number of shards, with equal shares of the slots.
func (db *DB) Space(shards int) (cluster.Space, error) {
	if shards < 1 || shards > ops.Slots {
		return cluster.Space{}, fmt.Errorf("the store has from 1 to %d shards, not %d", ops.Slots, shards)
	}
	space := cluster.Space{Kind: Kind, Machine: db.openMachine, Oversized: db.oversized}
	for i := 1; i < shards; i++ {
		space.Splits = append(space.Splits, ops.SlotKey(i*ops.Slots/shards))
	}
	return space, nil
}

// Done is closed when a disk fault has stopped the database. Its replicas then
// stop too, and the host should be closed.
func (db *DB) Done() <-chan struct{} { return db.failed }

// Err returns the fault that stopped the database, or nil.
func (db *DB) Err() error {
	if err := db.fault(); err != nil {
		return fmt.Errorf("the store has stopped: %w", err)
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

func (db *DB) fail(err error) {
	db.failOnce.Do(func() {
		db.failure = err
		db.log.Error("The store has stopped", "error", err)
		close(db.failed)
	})
}

// flush makes every commit so far durable. Callers that wait together share
// one flush.
func (db *DB) flush() error { return db.flushAfter(db.flushesStarted.Load()) }

// flushAfter waits for a flush that began later than the first so many.
func (db *DB) flushAfter(before uint64) error {
	db.flushing.Lock()
	defer db.flushing.Unlock()
	if err := db.Err(); err != nil || db.flushesDone > before {
		return err
	}
	n := db.flushesStarted.Add(1)
	done, err := db.pebble.AsyncFlush()
	if err != nil {
		return err
	}
	select {
	case <-done:
		db.flushesDone = n
	case <-db.failed:
	}
	return db.Err()
}

// Close flushes and closes the database. Close the cluster first.
func (db *DB) Close() (err error) {
	db.closeOnce.Do(func() {
		db.compactor.stop()
		err = errors.Join(db.flush(), db.pebble.Close())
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
func (l pebbleLogger) Fatalf(format string, args ...any) { l.db.fail(fmt.Errorf(format, args...)) }

// lookUp passes a key's value, valid during the call, to use.
func lookUp(r pebble.Reader, key []byte, use func(value []byte) error) (found bool, err error) {
	value, closer, err := r.Get(key)
	if errors.Is(err, pebble.ErrNotFound) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	return true, errors.Join(use(value), closer.Close())
}

// iterate passes an iterator to use, and closes it.
func iterate(r pebble.Reader, opts *pebble.IterOptions, use func(*pebble.Iterator) error) error {
	it, err := r.NewIter(opts)
	if err != nil {
		return err
	}
	return errors.Join(use(it), it.Close())
}
