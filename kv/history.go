package kv

import (
	"encoding/binary"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/shard"
)

// A history is the state of a shard's feed, on which its replicas agree. A shard that was never
// watched has none.
type history struct {
	pebbledb.History
	// since is the shard's clock when it began to record. Keys that had expired by then get no event.
	since int64
	// sweepSlot is where the next sweep goes on, or zero for the shard's first slot.
	sweepSlot int

	// at is the command that is being applied, and is not stored.
	at shard.Stamp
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
	d.require(h.Load(d.Rest()) == nil)
	return h
}

func historyPrefix(id shard.ID) []byte {
	return binary.BigEndian.AppendUint64(append(make([]byte, 0, 9), prefixHistory), uint64(id))
}

func historyBounds(id shard.ID) *pebble.IterOptions {
	return pebbledb.HistoryKeys(historyPrefix(id)).Bounds()
}

func (m *machine) stageHistory(id shard.ID, h *history) error {
	if h == nil {
		return nil
	}
	return h.Stage(m.disk, m.writer(), &m.deleted, historyPrefix(id))
}

func (s *snapshot) writeHistory(pair func(key, value []byte) error) error {
	if s.history == nil {
		return nil
	}
	if err := pair([]byte{prefixHistory}, s.history.appendTo(nil)); err != nil {
		return err
	}
	return s.history.WritePieces(s.Snapshot, historyPrefix(s.id), []byte{prefixHistory}, pair)
}

func (m *machine) restoreHistory(key, value []byte) error {
	if len(key) == 1+8 && m.history != nil {
		return m.set(append(historyPrefix(m.id), key[1:]...), value, nil)
	}
	d := newDecoder(value)
	m.history = d.history()
	d.require(len(key) == 1)
	return d.finish()
}
