package kv

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// A snapshot is a list of pairs, each part after its length as a uvarint:
//
//	snapshotMagic, shardState
//	stored key, stored value    for each live 'd' key and each 'w' key, in order
//	empty, empty
const snapshotMagic = "RHKV\x01"

const (
	maxStoredKey   = slotKeyBytes + ops.MaxKeyBytes
	maxStoredValue = 2*binary.MaxVarintLen64 + ops.MaxValueBytes
)

type snapshot struct {
	*pebble.Snapshot
	state shardState
}

func (m *machine) Snapshot() (shard.Snapshot, error) {
	if err := m.db.Err(); err != nil {
		return nil, err
	}
	return &snapshot{m.pebble.NewSnapshot(), m.shardState}, nil
}

func (s *snapshot) WriteTo(w io.Writer) (int64, error) {
	return pebbledb.WritePairs(w, func(pair func(key, value []byte) error) error {
		err := pair([]byte(snapshotMagic), s.state.appendTo(nil))
		for _, prefix := range []byte{prefixData, prefixStamp} {
			if err == nil {
				err = s.each(prefix, pair)
			}
		}
		return err
	})
}

func (s *snapshot) each(prefix byte, pair func(key, value []byte) error) error {
	return iterate(s.Snapshot, s.state.bounds(prefix), func(it *pebble.Iterator) error {
		for ok := it.First(); ok; ok = it.Next() {
			value, err := it.ValueAndErr()
			var r record
			if err == nil && prefix == prefixData {
				r, err = decodeRecord(value)
			}
			if err == nil && !r.expiredBy(s.state.clock) {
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
	if err := m.restore(newPairReader(r)); err != nil {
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
		if err := m.restorePair(p.Key, p.Value); err != nil {
			return err
		}
		if m.batch.Len() < pebbledb.RestoreBatchBytes {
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
	m.shardState, m.sweep = state, sweepState{changed: true}
	// Written by itself, because clearing makes the batch an indexed one.
	if err := errors.Join(m.clear(held), m.keyIndex.reset(), m.stageState(m.id, &state, 0)); err != nil {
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
