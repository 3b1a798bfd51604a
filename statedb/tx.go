package statedb

import (
	"context"
	"fmt"

	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

// Limits on what a command writes.
const (
	// MaxKeyBytes is the length of the longest key.
	MaxKeyBytes = 16 << 10
	// MaxValueBytes is the size of the largest value, once encoded.
	MaxValueBytes = shard.MaxCommandBytes

	// A replica holds all that one log entry writes in memory. These count keys and
	// values, with changeOverheadBytes for each change.
	maxCommandWriteBytes = 64 << 20
	maxEntryWriteBytes   = 256 << 20
	changeOverheadBytes  = 64
	maxEventBytes        = 8 << 20
)

const (
	// ErrTooLarge rejects a command or query that passes the limit on a key or a value, or
	// a command that writes more than 64 MiB. The text names the limit.
	ErrTooLarge = shard.Rejection("too large for the database")
	// ErrEntryFull rejects a command because it and those that arrived with it write more
	// than 256 MiB together. Send it again.
	ErrEntryFull = shard.Rejection("the commands that arrived with this one write too much: send it again")
)

// A Tx is one shard's tables, as a command sees and changes them. It reads its own
// changes, which take effect together and only if the command succeeds. The rules of
// [View] apply to it.
type Tx struct {
	View
	staged *staged
	// changes, by stored key, are not yet in the staged batch, so they cost nothing to undo.
	changes map[string]change
	// before is set once a scan has needed some changes to be in the batch.
	before *savepoint
	bytes  int
	// written, unless nil, gathers all the changes of a command that is being prepared.
	written map[string]change

	at      shard.Stamp
	history *pebbledb.History
	events  []event
}

// A change sets a key, or with a nil value deletes one that has deletedBytes.
type change struct {
	value        []byte
	deletedBytes int
}

func (r *replica) begin(at shard.Stamp) *Tx {
	s := r.stage()
	if s.entryIndex != at.Index {
		s.entryIndex, s.entryBytes = at.Index, 0
	}
	tx := &Tx{staged: s, at: at, history: r.history}
	tx.View = View{ctx: context.Background(), info: &r.info, location: r.location, from: s.Batch, tx: tx}
	return tx
}

// changeOf may be called on a nil Tx.
func (tx *Tx) changeOf(stored string) (c change, ok bool) {
	if tx != nil {
		c, ok = tx.changes[stored]
	}
	return c, ok
}

func (tx *Tx) change(key, stored string, c change) {
	if tx.guard != nil {
		tx.fail(tx.guard(multishard.Lock{Key: firstPart(key), Write: true}))
	}
	if tx.written != nil {
		tx.written[stored] = c
	}
	// The prefix is left out, so that the limits do not depend on how a shard is stored.
	tx.bytes += len(stored) - len(tx.prefix) + len(c.value) + changeOverheadBytes
	switch {
	case len(c.value) > MaxValueBytes:
		tx.fail(fmt.Errorf("%w: a value has %d bytes, and the limit is 9 MiB", ErrTooLarge, len(c.value)))
	case !tx.checkSize():
	case tx.changes == nil:
		tx.changes = map[string]change{stored: c}
	default:
		tx.changes[stored] = c
	}
}

// checkSize fails the command if it has written too much.
func (tx *Tx) checkSize() (ok bool) {
	switch {
	case tx.bytes > maxCommandWriteBytes:
		tx.fail(fmt.Errorf("%w: the command writes more than 64 MiB", ErrTooLarge))
	case tx.staged.entryBytes+tx.bytes > maxEntryWriteBytes:
		tx.fail(ErrEntryFull)
	default:
		return true
	}
	return false
}

func (tx *Tx) showToScans() error {
	if len(tx.changes) > 0 && tx.before == nil {
		tx.before = tx.staged.savepoint()
	}
	return tx.stageChanges()
}

func (tx *Tx) stageChanges() (err error) {
	for stored, c := range tx.changes {
		if c.value != nil {
			err = tx.staged.Set([]byte(stored), c.value, nil)
		} else {
			err = tx.staged.delete([]byte(stored), c.deletedBytes)
		}
		if err != nil {
			return err
		}
	}
	tx.changes = nil
	return nil
}

// finish keeps the changes of a command that has succeeded, and undoes those of one that has not.
func (tx *Tx) finish(outcome error) error {
	if outcome == nil {
		tx.staged.entryBytes += tx.bytes
		for _, e := range tx.events {
			tx.history.Emit(tx.at, []byte(e.key), e.value, nil)
		}
		return tx.stageChanges()
	}
	if tx.before != nil {
		if err := tx.staged.rollBack(tx.before); err != nil {
			return err
		}
	}
	return outcome
}
