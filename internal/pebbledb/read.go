package pebbledb

import (
	"errors"
	"time"

	"github.com/cockroachdb/pebble/v2"
)

// A KeyRange is the stored keys from Start up to End, which it leaves out.
type KeyRange struct{ Start, End string }

// Bounds returns the options of an iterator over the range.
func (r KeyRange) Bounds() *pebble.IterOptions {
	return &pebble.IterOptions{LowerBound: []byte(r.Start), UpperBound: []byte(r.End)}
}

// PrefixEnd returns the lowest key after all that have the prefix, or nil if there is none.
func PrefixEnd(prefix []byte) []byte {
	for i := len(prefix) - 1; i >= 0; i-- {
		if prefix[i] != 0xff {
			return append(prefix[:i:i], prefix[i]+1)
		}
	}
	return nil
}

// LookUp passes a key's value, valid during the call, to use.
func LookUp(r pebble.Reader, key []byte, use func(value []byte) error) (found bool, err error) {
	value, closer, err := r.Get(key)
	if errors.Is(err, pebble.ErrNotFound) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer func() { err = errors.Join(err, closer.Close()) }() // use may panic
	return true, use(value)
}

// Iterate passes an iterator to use, and closes it.
func Iterate(r pebble.Reader, opts *pebble.IterOptions, use func(*pebble.Iterator) error) (err error) {
	it, err := r.NewIter(opts)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, it.Close()) }() // use may panic
	return use(it)
}

// DiskBytes returns about what a range takes on disk, with its deleted data.
func (db *DB) DiskBytes(r KeyRange) (uint64, error) {
	return db.Pebble.EstimateDiskUsage([]byte(r.Start), []byte(r.End))
}

// A recentSize is what the whole database took on disk a moment ago.
type recentSize struct {
	bytes, flushes uint64
	at             time.Time
}

// AllBytes returns at least what all ranges took on disk within the last second. It is
// cheap enough to ask for each of thousands of shards, before DiskBytes.
func (db *DB) AllBytes() uint64 {
	size, flushes := db.size.Load(), db.flushes.started.Load()
	if size == nil || size.flushes != flushes || time.Since(size.at) > time.Second {
		size = &recentSize{db.Pebble.Metrics().DiskSpaceUsage(), flushes, time.Now()}
		db.size.Store(size)
	}
	return size.bytes
}
