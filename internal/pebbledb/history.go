package pebbledb

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/feed"
)

const (
	// historyPieceBytes is the most of a history that one pair holds, on disk or in a snapshot.
	historyPieceBytes = 256 << 10
	// historyTrimBytes is how much of a history is deleted at once.
	historyTrimBytes = 4 << 20
)

// A History stores the bytes of a [feed.Log] in pieces. Each is under a prefix of its shard's own,
// followed by the offset at which it ends. The encoded log is for the caller to store.
type History struct {
	feed.Log
	// trimmed is where the history began at the last call of Stage.
	trimmed uint64
}

// HistoryKey returns the key of the piece that ends at an offset.
func HistoryKey(prefix []byte, end uint64) []byte {
	return binary.BigEndian.AppendUint64(append(make([]byte, 0, len(prefix)+8), prefix...), end)
}

// HistoryKeys returns the range of all the pieces.
func HistoryKeys(prefix []byte) KeyRange {
	return KeyRange{string(HistoryKey(prefix, 0)), string(HistoryKey(prefix, math.MaxUint64))}
}

// Load is [feed.Log.Decode] for data that holds nothing else.
func (h *History) Load(data []byte) error {
	if rest, err := h.Decode(data); err != nil {
		return err
	} else if len(rest) > 0 {
		return ErrMalformed
	}
	h.trimmed, _ = h.Bounds()
	return nil
}

// Stage adds to a batch what the history has gained, and the deletion of what it no longer needs.
func (h *History) Stage(db *DB, batch *pebble.Batch, deleted *Deletions, prefix []byte) (err error) {
	oldest, head := h.Bounds()
	switch {
	case oldest == head && h.trimmed != oldest:
		err = db.DeleteRange(batch, deleted, HistoryKeys(prefix).Bounds())
	case oldest/historyTrimBytes != h.trimmed/historyTrimBytes:
		// This is not counted as garbage, since the writes that go on bring compactions.
		err = batch.DeleteRange(HistoryKey(prefix, 0), HistoryKey(prefix, oldest+1), nil)
	}
	h.trimmed = oldest
	data := h.Unsaved()
	end := head - uint64(len(data))
	for piece := range slices.Chunk(data, historyPieceBytes) {
		end += uint64(len(piece))
		err = errors.Join(err, batch.Set(HistoryKey(prefix, end), piece, nil))
	}
	return err
}

// ReadHistory returns what reads a stored history.
func ReadHistory(r pebble.Reader, prefix []byte) feed.ReadFunc {
	return func(b []byte, from, to uint64) ([]byte, error) {
		b = slices.Grow(b, int(to-from))
		err := Iterate(r, HistoryKeys(prefix).Bounds(), func(it *pebble.Iterator) error {
			for ok := it.SeekGE(HistoryKey(prefix, from+1)); ok && from < to; ok = it.Next() {
				piece, err := it.ValueAndErr()
				end := binary.BigEndian.Uint64(it.Key()[len(prefix):])
				start := end - uint64(len(piece))
				if err != nil || start > from {
					return err
				}
				b, from = append(b, piece[from-start:min(end, to)-start]...), min(end, to)
			}
			return nil
		})
		if err == nil && from < to {
			err = fmt.Errorf("the stored history of events lacks offset %d", from)
		}
		return b, err
	}
}

// WritePieces adds the pieces to a snapshot, under another prefix. Replicas store a history in
// different pieces, so it is cut anew.
func (h *History) WritePieces(r pebble.Reader, prefix, inSnapshot []byte, pair func(key, value []byte) error) (err error) {
	var piece []byte
	for from, head := h.Bounds(); from < head && err == nil; from += uint64(len(piece)) {
		to := min(from+historyPieceBytes, head)
		if piece, err = ReadHistory(r, prefix)(piece[:0], from, to); err == nil {
			err = pair(HistoryKey(inSnapshot, to), piece)
		}
	}
	return err
}
