package pebbledb

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2"
)

// flushes numbers the flushes that were asked for, so that callers can share one.
type flushes struct {
	running sync.Mutex
	started atomic.Uint64
	done    uint64 // guarded by running
}

// Flush makes every commit so far durable. Callers that wait together share
// one flush.
func (db *DB) Flush() error { return db.flushAfter(db.flushes.started.Load()) }

// Flushes returns how many flushes have been started by Flush and Sync.
func (db *DB) Flushes() uint64 { return db.flushes.started.Load() }

// Sync makes a replica's commit of the given index durable. It does not flush if that
// commit is durable already, which it learns by passing the durable value of the first
// key within the bounds to indexOf.
func (db *DB) Sync(index uint64, bounds *pebble.IterOptions, indexOf func(value []byte) (uint64, error)) error {
	// Counted first, so that a flush which begins during the look is enough.
	before := db.flushes.started.Load()
	bounds.OnlyReadGuaranteedDurable = true
	var durable uint64
	err := Iterate(db.Pebble, bounds, func(it *pebble.Iterator) (err error) {
		if it.First() {
			durable, err = indexOf(it.Value())
		}
		return err
	})
	if err != nil || durable >= index {
		return errors.Join(err, db.Err())
	}
	return db.flushAfter(before)
}

// flushAfter waits for a flush that began later than the first so many.
func (db *DB) flushAfter(before uint64) error {
	f := &db.flushes
	f.running.Lock()
	defer f.running.Unlock()
	if err := db.Err(); err != nil || f.done > before {
		return err
	}
	n := f.started.Add(1)
	done, err := db.Pebble.AsyncFlush()
	if err != nil {
		return err
	}
	select {
	case <-done:
		f.done = n
	case <-db.failed:
	}
	return db.Err()
}
