package statedb

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

// A snapshot is a list of pairs, which [pebbledb.WritePairs] encodes:
//
//	snapshotMagic, extent
//	"t" 0x00 name, value     for each pair of the participant, in order
//	table 0x00 key, value    for each value, in order
//	0x00, history            if the shard was ever watched
//	0x00 end:8, bytes        for each piece of its history
//
// It names neither the shard nor the host, so equal states have equal bytes. A child's
// first snapshot is only the pair inheritMagic, extent: its values are in place already.
const (
	snapshotMagic = "RHDB\x01"
	inheritMagic  = "RHDS\x01"
	historyTable  = "\x00"

	maxSnapshotKey = len(tableOfApplication) + maxTableNameBytes + len(tableEnd) + MaxKeyBytes
)

type snapshot struct {
	*pebble.Snapshot
	location
	id      shard.ID
	history *pebbledb.History
}

func (r *replica) Snapshot() (shard.Snapshot, error) {
	if err := r.usable(); err != nil {
		return nil, err
	}
	s := snapshot{Snapshot: r.db.disk.Pebble.NewSnapshot(), location: r.location, id: r.info.ID}
	if r.history != nil {
		s.history = new(*r.history)
	}
	return s, nil
}

func (s snapshot) WriteTo(w io.Writer) (int64, error) {
	return pebbledb.WritePairs(w, func(pair func(key, value []byte) error) error {
		if err := pair([]byte(snapshotMagic), s.appendTo(nil)); err != nil {
			return err
		}
		var participant multishard.Participant
		if err := (location{prefix: string(shardKey(prefixParticipant, s.id))}).eachPair(s.Snapshot, participant.Load); err != nil {
			return err
		}
		for name, value := range participant.Pairs() {
			if err := pair(append([]byte(tableOfParticipant), name...), value); err != nil {
				return err
			}
		}
		if err := s.eachPair(s.Snapshot, pair); err != nil {
			return err
		}
		return s.writeHistory(pair)
	})
}

// An inheritance is the first snapshot of a split's child.
type inheritance struct{ extent }

func (i inheritance) WriteTo(w io.Writer) (int64, error) {
	return pebbledb.WritePairs(w, func(pair func(key, value []byte) error) error {
		return pair([]byte(inheritMagic), i.appendTo(nil))
	})
}

func (inheritance) Close() error { return nil }

// Restore writes as it reads, so it needs little memory.
func (r *replica) Restore(from io.Reader) error {
	r.discard()
	if err := r.restore(pebbledb.NewPairReader(from, uint64(maxSnapshotKey), multishard.MaxRecordBytes)); err != nil {
		return fmt.Errorf("restoring shard %d: %w", r.info.ID, cmp.Or(r.db.Err(), err))
	}
	return nil
}

func (r *replica) restore(p *pebbledb.PairReader) error {
	if err := p.Header(snapshotMagic, inheritMagic); err != nil {
		return err
	}
	e, err := decodeExtent(p.Value)
	switch {
	case err != nil:
		return err
	case e.inSpace() != r.inSpace():
		return errors.New("of the snapshot and the shard, only one is part of a key space")
	case string(p.Key) == inheritMagic:
		return r.inherit(e)
	}
	b := r.db.newBatch()
	defer b.discard()
	if err := r.reset(b, e); err != nil {
		return err
	}
	if err := r.load(b, p); err != nil {
		return err
	}
	r.partial = false
	return r.loadParticipant()
}

// reset empties all that the replica holds, and gives up the keys that it has lost in
// splits which it missed.
func (r *replica) reset(b *batch, e extent) error {
	if !r.reserve(e) {
		return errHeld
	}
	held, _ := r.held()
	r.extent, r.partial, r.history = e, true, nil
	err := errors.Join(
		held.eachRange(r.db.disk.Pebble, b.clear),
		b.clear(under(shardKey(prefixHistory, r.info.ID))),
		b.clear(under(shardKey(prefixParticipant, r.info.ID))),
		r.setRecord(b, r.info.ID, phaseRestoring, 0, e))
	if err != nil {
		return err
	}
	if err := b.write(); err != nil || held.extent == e {
		return err
	}
	return r.shrink()
}

func (r *replica) load(b *batch, p *pebbledb.PairReader) error {
	stored := []byte(r.prefix)
	for {
		if err := p.Next(); err != nil {
			return err
		}
		if len(p.Key) == 0 {
			return b.write()
		}
		var err error
		switch table, key, ok := bytes.Cut(p.Key, []byte(tableEnd)); {
		case !ok || len(p.Value) == 0:
			return pebbledb.ErrMalformed
		case len(table) == 0:
			err = r.restoreHistory(b, key, p.Value)
		case bytes.HasPrefix(p.Key, []byte(tableOfParticipant)):
			err = b.Set(append(shardKey(prefixParticipant, r.info.ID), key...), p.Value, nil)
		case len(p.Value) > MaxValueBytes:
			return pebbledb.ErrMalformed
		case !r.contains(string(key)):
			return errors.New("the snapshot has a key outside the shard's range")
		default:
			stored = append(stored[:len(r.prefix)], p.Key...)
			err = b.Set(stored, p.Value, nil)
		}
		if err == nil && b.Len() >= pebbledb.RestoreBatchBytes {
			err = b.write()
		}
		if err != nil {
			return err
		}
	}
}

// inherit takes up the values that the parent left.
func (r *replica) inherit(e extent) error {
	stored, _, err := readRecord(r.db.disk.Pebble, r.info.ID)
	if err != nil {
		return err
	}
	if stored.phase != phaseInherited || stored.extent != e {
		return errors.New("the keys that its parent left it are gone")
	}
	r.extent = e
	return errors.Join(r.loadHistory(), r.loadParticipant())
}
