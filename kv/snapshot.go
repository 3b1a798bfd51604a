package kv

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

// A snapshot is a list of pairs, each part after its length as a uvarint:
//
//	snapshotMagic, shardState
//	't' name, value             for each pair of the participant, in order
//	stored key, stored value    for each 'd' key that is live or owes an event, and each 'w' key, in order
//	'h', history                if the shard was ever watched
//	'h' end:8, bytes            for each piece of its history
//	empty, empty
const snapshotMagic = "RHKV\x01"

const (
	maxStoredKey   = slotKeyBytes + ops.MaxKeyBytes
	maxStoredValue = 2*binary.MaxVarintLen64 + ops.MaxValueBytes
)

type snapshot struct {
	*pebble.Snapshot
	state shardState
	// id and history are unset in a dump.
	id      shard.ID
	history *history
}

func (m *machine) Snapshot() (shard.Snapshot, error) {
	if err := m.db.Err(); err != nil {
		return nil, err
	}
	s := &snapshot{Snapshot: m.pebble.NewSnapshot(), state: m.shardState, id: m.id}
	if m.history != nil {
		s.history = new(*m.history)
	}
	return s, nil
}

func (s *snapshot) WriteTo(w io.Writer) (int64, error) {
	return pebbledb.WritePairs(w, func(pair func(key, value []byte) error) error {
		err := pair([]byte(snapshotMagic), s.state.appendTo(nil))
		if err == nil && s.id != 0 {
			err = s.writeParticipant(pair)
		}
		for _, prefix := range []byte{prefixData, prefixStamp} {
			if err == nil {
				err = s.each(prefix, pair)
			}
		}
		if err != nil {
			return err
		}
		return s.writeHistory(pair)
	})
}

func (s *snapshot) writeParticipant(pair func(key, value []byte) error) error {
	var p multishard.Participant
	if err := eachParticipantPair(s.Snapshot, s.id, p.Load); err != nil {
		return err
	}
	for name, value := range p.Pairs() {
		if err := pair(append([]byte{prefixParticipant}, name...), value); err != nil {
			return err
		}
	}
	return nil
}

func (s *snapshot) each(prefix byte, pair func(key, value []byte) error) error {
	cutoff := s.state.clock
	if s.history != nil && s.history.Recording() {
		cutoff = s.history.since
	}
	return iterate(s.Snapshot, s.state.bounds(prefix), func(it *pebble.Iterator) error {
		for ok := it.First(); ok; ok = it.Next() {
			value, err := it.ValueAndErr()
			var r record
			if err == nil && prefix == prefixData {
				r, err = decodeRecord(value)
			}
			if err == nil && !r.expiredBy(cutoff) {
				err = pair(it.Key(), value)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// Restore leaves its last batch, and the shard's index, to the Commit that follows.
func (m *machine) Restore(r io.Reader) error {
	m.discard()
	if err := m.restore(newSnapshotReader(r)); err != nil {
		return fmt.Errorf("restoring shard %d: %w", m.id, err)
	}
	return nil
}

func (m *machine) restore(p *pebbledb.PairReader) error {
	if err := p.Header(snapshotMagic, inheritMagic); err != nil {
		return err
	}
	d := newDecoder(p.Value)
	state := d.shardState()
	if err := d.finish(); err != nil {
		return err
	}
	if string(p.Key) == inheritMagic {
		return m.inherit(state)
	}
	if err := m.reset(state); err != nil {
		return err
	}
	for {
		if err := p.Next(); err != nil || len(p.Key) == 0 {
			return err
		}
		restore := m.restorePair
		switch p.Key[0] {
		case prefixHistory:
			restore = m.restoreHistory
		case prefixParticipant:
			restore = m.restoreParticipant
		}
		if err := restore(p.Key, p.Value); err != nil {
			return err
		}
		if m.Staged() < pebbledb.RestoreBatchBytes {
			continue
		}
		if err := errors.Join(m.write(), m.db.Err()); err != nil {
			return err
		}
	}
}

// reset empties all that the replica holds, and gives up the slots that it has
// lost in splits which it missed.
func (m *machine) reset(state shardState) error {
	if !m.db.slotOwners.reserve(m.id, state.span) {
		return errHeld
	}
	held, _ := m.db.slotOwners.of(m.id)
	m.shardState, m.sweep, m.history = state, sweepState{changed: true}, nil
	m.dropParticipant()
	// Written by itself, because clearing makes the batch an indexed one.
	err := errors.Join(
		m.clear(held), m.deleteRange(historyBounds(m.id)), m.deleteRange(participantBounds(m.id)), m.keyIndex.reset(), m.stageState(m.id, &state, nil, 0))
	if err != nil {
		return err
	}
	if err := m.write(); err != nil || held == state.span {
		return err
	}
	if err := m.db.disk.Flush(); err != nil {
		return err
	}
	m.db.slotOwners.assign(map[shard.ID]span{m.id: state.span})
	return nil
}

func (m *machine) restorePair(key, value []byte) error {
	if len(value) > maxStoredValue {
		return errMalformed
	}
	if len(key) < slotKeyBytes || key[0] != prefixData && key[0] != prefixStamp || !m.holds(slotOf(key)) {
		return errors.New("the snapshot has a key outside the shard's range")
	}
	if err := m.set(key, value, nil); err != nil || key[0] != prefixData {
		return err
	}
	r, err := decodeRecord(value)
	if err == nil {
		err = m.keyIndex.put(key[slotKeyBytes:], r)
	}
	if err != nil || r.expires == 0 {
		return err
	}
	m.sweep.note(r.expires)
	return m.set(appendExpiryKey(nil, slotOf(key), r.expires, key[slotKeyBytes:]), nil, nil)
}

func newPairReader(r io.Reader) *pebbledb.PairReader {
	return pebbledb.NewPairReader(r, maxStoredKey, maxStoredValue)
}

// newSnapshotReader leaves room for the participant's pairs, which a dump does not have.
func newSnapshotReader(r io.Reader) *pebbledb.PairReader {
	return pebbledb.NewPairReader(r, maxStoredKey, multishard.MaxRecordBytes)
}
