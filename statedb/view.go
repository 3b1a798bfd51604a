package statedb

import (
	"context"
	"errors"
	"fmt"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// A Reader is a [*View] or a [*Tx].
type Reader interface {
	// Info describes the shard. The caller must not change its Params.
	Info() shard.Info
	// Keys returns the keys that the shard owns.
	Keys() Range
	// Err returns the first failure of an operation on a table.
	Err() error

	view() *View
}

// A View is one shard's tables, as a query sees them. It is valid only during that call,
// and on one goroutine at a time.
//
// The operations on a table return no errors. Once one has failed, the rest find nothing
// and change nothing, and the query or command fails with that first error, whatever it
// returns and even if it panics. So it need not check [View.Err].
type View struct {
	ctx  context.Context
	info *shard.Info
	location
	from pebble.Reader
	// tx is nil in a query.
	tx *Tx
	// guard is nil if the request need not care for locks.
	guard guard
	err   error
}

// Info describes the shard. The caller must not change its Params.
func (v *View) Info() shard.Info { return *v.info }

// Keys returns the keys that the shard owns. Outside a key space, that is every key.
func (v *View) Keys() Range { return v.Range }

// Err returns the first failure of an operation on a table.
func (v *View) Err() error { return v.err }

func (v *View) view() *View { return v }

var errEnded = errors.New("a Tx or a View was used after its call had returned")

// fail records an error, unless it is nil or there is an earlier one. A rejection must be
// one that every replica arrives at. In Apply any other error stops the replica.
func (v *View) fail(err error) {
	if v.err == nil {
		v.err = err
	}
}

// run calls the application, and returns the outcome.
func (v *View) run(call func() error) (err error) {
	defer func() {
		if v.err != nil {
			// A panic after a failed read is most likely due to the value that it did not get.
			_, err = recover(), v.err
		}
		v.err = errEnded
	}()
	if err = call(); err != nil && !errors.Is(err, shard.ErrRejected) {
		return rejectedError{err}
	}
	return err
}

// A rejectedError makes a rejection of an error, and keeps its text.
type rejectedError struct{ error }

func (e rejectedError) Unwrap() []error { return []error{e.error, shard.ErrRejected} }

// storedKey returns a key as the database has it, unless it may not be used.
func (v *View) storedKey(table, key string) (stored string, ok bool) {
	if len(key) > MaxKeyBytes {
		v.fail(fmt.Errorf("%w: a key has %d bytes, and the limit is 16 KiB", ErrTooLarge, len(key)))
	}
	if v.guard != nil && v.err == nil {
		v.fail(v.guard(multishard.Lock{Key: firstPart(key)}))
	}
	if !v.contains(key) {
		v.fail(fmt.Errorf("%w: %.80q", router.ErrWrongRange, key))
	}
	return v.prefix + table + key, v.err == nil
}

// get passes a value, which is valid during the call, to use.
func (v *View) get(stored string, use func(value []byte) error) (found bool) {
	var err error
	if c, changed := v.tx.changeOf(stored); !changed {
		found, err = pebbledb.LookUp(v.from, []byte(stored), use)
	} else if found = c.value != nil; found {
		err = use(c.value)
	}
	v.fail(err)
	return found && err == nil
}

// scan passes keys and values, which are valid during the call, to use until it returns false.
func (v *View) scan(table string, keys Range, backward bool, use func(key, value []byte) bool) {
	if keys.isEmpty() {
		return
	}
	if v.guard != nil && v.err == nil {
		v.fail(v.guard(lockOfRange(keys)))
	}
	if !v.covers(keys) {
		v.fail(fmt.Errorf("%w: a scan from %.80q to %.80q", router.ErrWrongRange, keys.Start, keys.End))
	}
	if v.err == nil && v.tx != nil {
		v.fail(v.tx.showToScans())
	}
	if v.err != nil {
		return
	}
	first, next := (*pebble.Iterator).First, (*pebble.Iterator).Next
	if backward {
		first, next = (*pebble.Iterator).Last, (*pebble.Iterator).Prev
	}
	prefix := v.prefix + table
	it, err := v.from.NewIter(storedRange(prefix, keys).Bounds())
	if v.fail(err); err != nil {
		return
	}
	defer func() { v.fail(it.Close()) }() // use may panic
	for ok := first(it); ok; ok = next(it) {
		value, err := it.ValueAndErr()
		v.fail(err)
		v.fail(v.ctx.Err())
		if v.err != nil || !use(it.Key()[len(prefix):], value) {
			return
		}
	}
}
