package statedb

import (
	"errors"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/batchrepr"

	"github.com/rafthost/raft-host/internal/pebbledb"
)

// maxSingleDeletes is how many keys of a range are deleted one by one. Thousands of
// range tombstones, from the removal of many small shards, would slow every read.
const maxSingleDeletes = 64

// A batch is changes that are written atomically.
type batch struct {
	*pebble.Batch
	disk    *pebbledb.DB
	deleted pebbledb.Deletions
}

func (db *DB) newBatch() *batch { return &batch{Batch: db.disk.Pebble.NewBatch(), disk: db.disk} }

// newReadableBatch returns a batch that reads as the database would after it.
func (db *DB) newReadableBatch() *batch {
	return &batch{Batch: db.disk.Pebble.NewIndexedBatch(), disk: db.disk}
}

func (b *batch) delete(key []byte, valueBytes int) error {
	return b.disk.Delete(b.Batch, &b.deleted, key, valueBytes)
}

// clear deletes what the database has in a range.
func (b *batch) clear(r pebbledb.KeyRange) error {
	return pebbledb.Iterate(b.disk.Pebble, r.Bounds(), func(it *pebble.Iterator) error {
		count := 0
		for ok := it.First(); ok; ok = it.Next() {
			if count++; count > maxSingleDeletes {
				return b.disk.DeleteRange(b.Batch, &b.deleted, r.Bounds())
			}
		}
		if err := it.Error(); err != nil || count == 0 {
			return err
		}
		for ok := it.First(); ok; ok = it.Next() {
			value := it.LazyValue()
			if err := b.delete(it.Key(), value.Len()); err != nil {
				return err
			}
		}
		return nil
	})
}

// write stores the changes, and does not sync. It leaves the batch empty.
func (b *batch) write() error {
	if err := b.disk.Err(); err != nil {
		return err
	}
	err := b.disk.Commit(b.Batch, b.deleted)
	// Pebble may keep a batch's memory until it is flushed, so this one is not reused.
	b.discard()
	b.Batch, b.deleted = b.disk.Pebble.NewBatch(), pebbledb.Deletions{}
	return errors.Join(err, b.disk.Err())
}

func (b *batch) discard() { _ = b.Close() } // it fails only when closed twice

// A savepoint is an earlier state of a batch.
type savepoint struct {
	bytes   int
	count   uint32
	deleted pebbledb.Deletions
}

func (b *batch) savepoint() *savepoint { return &savepoint{b.Len(), b.Count(), b.deleted} }

// rollBack drops the changes after a savepoint from a readable batch. Pebble cannot take
// them out of the batch's index, so this copies the earlier ones to a new batch.
func (b *batch) rollBack(to *savepoint) error {
	old := b.Batch
	defer func() { _ = old.Close() }() // it fails only when closed twice
	b.Batch, b.deleted = b.disk.Pebble.NewIndexedBatch(), to.deleted
	kept := old.Repr()[:to.bytes]
	batchrepr.SetCount(kept, to.count)
	var earlier pebble.Batch
	if err := earlier.SetRepr(kept); err != nil {
		return err
	}
	return b.Apply(&earlier, nil)
}
