package statedb

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

// A replica is the stored state of one shard, with the methods of [shard.Durable] that do
// not depend on the application's types. An idle one holds nothing but these fields.
type replica struct {
	db   *DB
	info shard.Info
	location
	// partial is set from the start of a restore until its end.
	partial bool
	// holding is set once the replica is known to hold its keys.
	holding bool
	// staged is nil unless something awaits Commit.
	staged *staged
	// history is nil unless the shard was ever watched.
	history *pebbledb.History
	// participant is nil until the shard has had a transaction.
	participant *multishard.Participant
}

// staged is a replica's changes since its last commit.
type staged struct {
	*batch
	// entryBytes is what the commands of the log entry entryIndex have written. The host
	// never commits within an entry, so it is the same on every replica.
	entryIndex uint64
	entryBytes int
	// child is the keys that the next commit gives to the child of a split.
	child *holding
}

var errPartial = errors.New("the replica has only a part of a snapshot")

// openReplica uses the extent only if the shard has no stored state.
func (db *DB) openReplica(info shard.Info, initial extent) (*replica, error) {
	stored, found, err := readRecord(db.disk.Pebble, info.ID)
	if err != nil {
		return nil, err
	}
	r := &replica{db: db, info: info, location: location{string(shardKey(prefixOwn, info.ID)), initial}}
	if r.inSpace() {
		r.prefix = string(spaceKey(info.Kind))
	}
	if !found {
		return r, nil
	}
	if stored.inSpace() != r.inSpace() || stored.kind != r.space() {
		return nil, fmt.Errorf("shard %d was stored by another kind: a kind cannot change between NewKind and NewRangeKind", info.ID)
	}
	r.extent, r.partial = stored.extent, stored.phase == phaseRestoring
	return r, errors.Join(r.loadHistory(), r.loadParticipant())
}

// space returns the name of the replica's key space, if it is in one.
func (r *replica) space() string {
	if r.inSpace() {
		return r.info.Kind
	}
	return ""
}

// usable returns the reason why the replica's values must not be read, if there is one.
func (r *replica) usable() error {
	if r.partial {
		return errPartial
	}
	return r.db.Err()
}

func (r *replica) stage() *staged {
	if r.staged == nil {
		r.staged = &staged{batch: r.db.newReadableBatch()}
	}
	return r.staged
}

func (r *replica) discard() {
	if r.staged != nil {
		r.staged.discard()
		r.staged = nil
	}
}

// Staged returns how many bytes await Commit, so that the host can commit early.
func (r *replica) Staged() int {
	if r.staged == nil {
		return 0
	}
	if r.history != nil {
		return r.staged.Len() + r.history.UnsavedBytes()
	}
	return r.staged.Len()
}

func (r *replica) setRecord(b *batch, id shard.ID, p phase, index uint64, e extent) error {
	return b.Set(shardKey(prefixRecord, id), record{p, index, r.space(), e}.encode(), nil)
}

func (r *replica) Commit(mark shard.Mark) error {
	defer r.discard()
	if err := r.usable(); err != nil {
		return err
	}
	if r.holding = r.holding || r.reserve(r.extent); !r.holding {
		return errHeld
	}
	s := r.stage()
	err := errors.Join(
		s.stageHistory(r.info.ID, r.history),
		stageParticipant(s.batch, r.info.ID, r.participant),
		r.setRecord(s.batch, r.info.ID, phaseCommitted, mark.Index, r.extent),
		s.Set(binary.BigEndian.AppendUint32(shardKey(prefixMark, r.info.ID), mark.Slot), mark.Data, nil))
	if err == nil {
		err = s.write()
	}
	if err != nil || s.child == nil {
		return err
	}
	return r.shrink(s.child)
}

func (r *replica) reserve(e extent) bool {
	return !e.inSpace() || r.db.owners.reserve(r.info.ID, r.info.Kind, e)
}

// shrink gives up the keys outside the replica's extent, to its children or to nobody,
// once its record says so durably.
func (r *replica) shrink(children ...*holding) error {
	if err := r.db.disk.Flush(); err != nil {
		return err
	}
	r.db.owners.assign(append(children, &holding{id: r.info.ID, kind: r.info.Kind, extent: r.extent})...)
	return nil
}

// Marks has none after a crash during a restore, so that the host restores again.
func (r *replica) Marks() (marks [][]byte, err error) {
	if r.partial {
		return nil, nil
	}
	err = pebbledb.Iterate(r.db.disk.Pebble, under(shardKey(prefixMark, r.info.ID)).Bounds(), func(it *pebble.Iterator) error {
		for ok := it.First(); ok; ok = it.Next() {
			marks = append(marks, bytes.Clone(it.Value()))
		}
		return nil
	})
	return marks, err
}

// Sync runs beside the other methods, so it uses only fields that never change.
func (r *replica) Sync(index uint64) error {
	return r.db.disk.Sync(index, under(shardKey(prefixRecord, r.info.ID)).Bounds(), func(value []byte) (uint64, error) {
		stored, err := decodeRecord(value)
		return stored.index, err
	})
}

// held returns where the values lie that the replica may delete. In a key space that
// is not its own extent, which may be out of date or in another replica's hands.
func (r *replica) held() (l location, ok bool) {
	if !r.inSpace() {
		return r.location, true
	}
	h := r.db.owners.of(r.info.ID)
	if h == nil {
		return l, false
	}
	return location{r.prefix, h.extent}, true
}

func (r *replica) Destroy() error {
	r.discard()
	held, ok := r.held()
	if !ok {
		// It has stored nothing. Its parent may be handing it keys right now, and the
		// host then destroys it again. Until then the record that names them must stay.
		return nil
	}
	b := r.db.newBatch()
	defer b.discard()
	err := errors.Join(
		b.clear(under(shardKey(prefixRecord, r.info.ID))),
		b.clear(under(shardKey(prefixHistory, r.info.ID))),
		b.clear(under(shardKey(prefixMark, r.info.ID))),
		b.clear(under(shardKey(prefixParticipant, r.info.ID))),
		held.eachRange(r.db.disk.Pebble, b.clear))
	if err != nil {
		return cmp.Or(r.db.Err(), err) // a fault is the cause of whatever a read says after it
	}
	if err := errors.Join(b.write(), r.db.disk.Flush()); err != nil {
		return err
	}
	r.db.owners.release(r.info.ID)
	r.holding = false
	return r.loadParticipant()
}

// ClosesWhileAsleep is true since the database, and not the replica, holds its commits and its keys.
func (r *replica) ClosesWhileAsleep() bool { return true }

func (r *replica) Close() error {
	r.discard()
	return nil
}
