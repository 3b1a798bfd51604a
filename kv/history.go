package kv

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/shard"
)

const (
	// historyPieceBytes is the most of a history that one pair holds, on disk or in a snapshot.
	historyPieceBytes = 256 << 10
	// trimBytes is how much of a history is deleted at once.
	trimBytes = 4 << 20
)

// A history is the state of a shard's feed, on which its replicas agree. A shard that was never
// watched has none.
type history struct {
	feed.Log
	// since is the shard's clock when it began to record. Keys that had expired by then get no event.
	since int64
	// sweepSlot is where the next sweep goes on, or zero for the shard's first slot.
	sweepSlot int

	// at is the command that is being applied.
	at shard.Stamp
	// trimmed is where the history began at the replica's last commit.
	trimmed uint64
}

// appendTo may be called on a nil history, and then appends nothing.
func (h *history) appendTo(b []byte) []byte {
	if h == nil {
		return b
	}
	return h.Append(appendNumbers(b, uint64(h.since), uint64(h.sweepSlot)))
}

// history reads all that is left.
func (d *decoder) history() *history {
	if !d.More() {
		return nil
	}
	h := &history{since: d.time(), sweepSlot: d.slot()}
	rest, err := h.Decode(d.Rest())
	d.require(err == nil && len(rest) == 0)
	h.trimmed, _ = h.Bounds()
	return h
}

// appendHistoryKey gives the key of the piece that ends at an offset.
func appendHistoryKey(b []byte, id shard.ID, end uint64) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(append(b, prefixHistory), uint64(id)), end)
}

func historyBounds(id shard.ID) *pebble.IterOptions {
	return &pebble.IterOptions{LowerBound: appendHistoryKey(nil, id, 0), UpperBound: appendHistoryKey(nil, id, 1<<64-1)}
}

// stageHistory stages what a history has gained, and the deletion of what it no longer needs.
func (m *machine) stageHistory(id shard.ID, h *history) error {
	if h == nil {
		return nil
	}
	oldest, head := h.Bounds()
	var err error
	switch {
	case oldest == head && h.trimmed != oldest:
		err = m.deleteRange(historyBounds(id))
	case oldest/trimBytes != h.trimmed/trimBytes:
		// This is not counted as garbage, since the writes that go on bring compactions.
		err = m.writer().DeleteRange(appendHistoryKey(nil, id, 0), appendHistoryKey(nil, id, oldest+1), nil)
	}
	h.trimmed = oldest
	data := h.Unsaved()
	end := head - uint64(len(data))
	for piece := range slices.Chunk(data, historyPieceBytes) {
		var key [17]byte
		end += uint64(len(piece))
		err = errors.Join(err, m.set(appendHistoryKey(key[:0], id, end), piece, nil))
	}
	return err
}

// readHistory appends the bytes between two offsets.
func readHistory(r pebble.Reader, id shard.ID, b []byte, from, to uint64) ([]byte, error) {
	b = slices.Grow(b, int(to-from))
	err := iterate(r, historyBounds(id), func(it *pebble.Iterator) error {
		for ok := it.SeekGE(appendHistoryKey(nil, id, from+1)); ok && from < to; ok = it.Next() {
			piece, err := it.ValueAndErr()
			end := binary.BigEndian.Uint64(it.Key()[len(it.Key())-8:])
			start := end - uint64(len(piece))
			if err != nil || start > from {
				return err
			}
			b, from = append(b, piece[from-start:min(end, to)-start]...), min(end, to)
		}
		return nil
	})
	if err == nil && from < to {
		err = fmt.Errorf("the history of shard %d lacks offset %d", id, from)
	}
	return b, err
}

// writeHistory adds a history to a snapshot. Replicas store it in different pieces, so it is cut anew.
func (s *snapshot) writeHistory(pair func(key, value []byte) error) error {
	if s.history == nil {
		return nil
	}
	err := pair([]byte{prefixHistory}, s.history.appendTo(nil))
	var piece []byte
	for from, head := s.history.Bounds(); from < head && err == nil; from += uint64(len(piece)) {
		to := min(from+historyPieceBytes, head)
		if piece, err = readHistory(s.Snapshot, s.id, piece[:0], from, to); err == nil {
			err = pair(binary.BigEndian.AppendUint64([]byte{prefixHistory}, to), piece)
		}
	}
	return err
}

func (m *machine) restoreHistory(key, value []byte) error {
	if len(key) == 1+8 && m.history != nil {
		return m.set(appendHistoryKey(nil, m.id, binary.BigEndian.Uint64(key[1:])), value, nil)
	}
	d := newDecoder(value)
	m.history = d.history()
	d.require(len(key) == 1)
	return d.finish()
}
