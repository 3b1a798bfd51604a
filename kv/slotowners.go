package kv

import (
	"encoding/binary"
	"errors"
	"sync"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// slotOwners says which replica may touch each slot of the database. A replica
// holds at least the slots of its stored state. Slots are given up here only once
// that is flushed, so a crash cannot give them back to a former holder.
type slotOwners struct {
	mu      sync.Mutex
	byShard map[shard.ID]span
	bySlot  [ops.Slots]shard.ID
}

var errHeld = errors.New("another replica on this host holds some of the shard's slots")

func (h *slotOwners) load(db *pebble.DB) error {
	h.byShard = map[shard.ID]span{}
	return iterate(db, &pebble.IterOptions{LowerBound: []byte{prefixShard}, UpperBound: []byte{prefixShard + 1}}, func(it *pebble.Iterator) error {
		for ok := it.First(); ok; {
			id := shard.ID(binary.BigEndian.Uint64(it.Key()[1:]))
			state, err := decodeCommit(it.Value())
			if err != nil {
				return err
			}
			h.set(id, state.span)
			ok = it.SeekGE(appendShardKey(nil, id, partEnd))
		}
		return nil
	})
}

func (h *slotOwners) of(id shard.ID) (span, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	s, ok := h.byShard[id]
	return s, ok
}

// reserve reports whether the shard now holds the slots. A shard's range only
// shrinks, so one that holds some never needs more.
func (h *slotOwners) reserve(id shard.ID, s span) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if held, ok := h.byShard[id]; ok {
		return held.holds(s.first) && held.holds(s.last)
	}
	for _, holder := range h.bySlot[s.first : s.last+1] {
		if holder != 0 {
			return false
		}
	}
	h.set(id, s)
	return true
}

// assign replaces the holdings of some shards at one instant.
func (h *slotOwners) assign(spans map[shard.ID]span) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for id := range spans {
		h.unset(id)
	}
	for id, s := range spans {
		h.set(id, s)
	}
}

func (h *slotOwners) release(id shard.ID) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.unset(id)
}

func (h *slotOwners) set(id shard.ID, s span) {
	h.byShard[id] = s
	for slot := s.first; slot <= s.last; slot++ {
		h.bySlot[slot] = id
	}
}

func (h *slotOwners) unset(id shard.ID) {
	if s, ok := h.byShard[id]; ok {
		clear(h.bySlot[s.first : s.last+1])
		delete(h.byShard, id)
	}
}

func (m *machine) Claim() []byte { return m.span.appendTo(nil) }

func (m *machine) Reserve(claim []byte) bool {
	d := newDecoder(claim)
	s := d.span()
	return d.finish() == nil && m.db.slotOwners.reserve(m.id, s)
}
