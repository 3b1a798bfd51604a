package kv

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/cockroachdb/pebble/v2"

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
	streamBufferBytes = 64 << 10
	// restoreBatchBytes is under the size up to which Pebble reuses a batch.
	restoreBatchBytes = 512 << 10
	maxStoredKey      = slotKeyBytes + ops.MaxKeyBytes
	maxStoredValue    = 2*binary.MaxVarintLen64 + ops.MaxValueBytes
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

func (s *snapshot) WriteTo(w io.Writer) (written int64, err error) {
	out := bufio.NewWriterSize(w, streamBufferBytes)
	var head []byte
	pair := func(key, value []byte) error {
		head = appendNumbers(appendBytes(head[:0], key), uint64(len(value)))
		n, _ := out.Write(head) // the next write repeats its error
		more, err := out.Write(value)
		written += int64(n + more)
		return err
	}
	err = pair([]byte(snapshotMagic), s.state.appendTo(nil))
	for _, prefix := range []byte{prefixData, prefixStamp} {
		if err == nil {
			err = s.each(prefix, pair)
		}
	}
	if err == nil {
		err = errors.Join(pair(nil, nil), out.Flush())
	}
	return written - int64(out.Buffered()), err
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
	if err := m.restore(&pairReader{in: bufio.NewReaderSize(r, streamBufferBytes)}); err != nil {
		return fmt.Errorf("restoring shard %d: %w", m.id, err)
	}
	return nil
}

func (m *machine) restore(p *pairReader) error {
	if err := p.next(); err != nil {
		return err
	}
	if err := checkSnapshotFormat(p.key); err != nil {
		return err
	}
	d := newDecoder(p.value)
	state := d.shardState()
	d.require(string(p.key) == snapshotMagic || string(p.key) == inheritMagic)
	if err := d.finish(); err != nil {
		return err
	}
	if string(p.key) == inheritMagic {
		return m.inherit(state)
	}
	if err := m.reset(state); err != nil {
		return err
	}
	for {
		if err := p.next(); err != nil || len(p.key) == 0 {
			return err
		}
		if err := m.restorePair(p.key, p.value); err != nil {
			return err
		}
		if m.batch.Len() < restoreBatchBytes {
			continue
		}
		if err := errors.Join(m.write(), m.db.Err()); err != nil {
			return err
		}
	}
}

// checkSnapshotFormat refuses a first key that is a later version of a known one.
func checkSnapshotFormat(key []byte) error {
	for _, magic := range []string{snapshotMagic, inheritMagic} {
		last := len(magic) - 1
		if len(key) == len(magic) && string(key[:last]) == magic[:last] && key[last] > magic[last] {
			return fmt.Errorf("it has format %d, and this release reads %d", key[last], magic[last])
		}
	}
	return nil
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
	if err := m.db.flush(); err != nil {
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

// A pairReader reuses its key and value.
type pairReader struct {
	in         *bufio.Reader
	key, value []byte
}

func (p *pairReader) next() (err error) {
	if p.key, err = p.part(p.key, maxStoredKey); err == nil {
		p.value, err = p.part(p.value, maxStoredValue)
	}
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (p *pairReader) part(b []byte, limit uint64) ([]byte, error) {
	n, err := binary.ReadUvarint(p.in)
	if err != nil {
		return nil, err
	}
	if n > limit {
		return nil, errMalformed
	}
	b = slices.Grow(b[:0], int(n))[:n]
	_, err = io.ReadFull(p.in, b)
	return b, err
}
