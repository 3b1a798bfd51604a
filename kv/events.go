package kv

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

// An event's key is the user's. Its value is
//
//	type:1, operation:1, version, expiry, value     for a key
//	type:1, 0, version, first slot, last slot       for a flush

// recording reports whether the shard keeps a history. If not, a write pays for this test alone.
func (m *machine) recording() bool { return m.history != nil && m.history.Recording() }

// emitChange records what a transaction does to a key, before that is staged.
func (m *machine) emitChange(stored []byte, c *change) error {
	if due := m.sweep.due; due != 0 && due <= m.clock && !c.alive {
		// The key may have expired with no sweep since, and that comes first.
		if err := m.getRecord(stored, func(r record) { m.emitIfExpired(c.key, r) }); err != nil {
			return err
		}
	}
	if c.version == 0 {
		m.emit(ops.EventDelete, c.op, c.key, record{version: m.version})
	} else {
		m.emit(ops.EventPut, c.op, c.key, c.record)
	}
	if c.version != 0 && c.expiredBy(m.history.since) { // it was prepared before the history began, so no sweep will
		m.emit(ops.EventExpire, 0, c.key, record{version: c.version, expires: c.expires})
	}
	return nil
}

func (m *machine) emitIfExpired(key []byte, r record) {
	if m.owesEvent(r) {
		m.emit(ops.EventExpire, 0, key, record{version: r.version, expires: r.expires})
	}
}

// owesEvent reports whether a stored record has expired while the shard was recording.
func (m *machine) owesEvent(r record) bool {
	return m.recording() && r.expiredBy(m.clock) && !r.expiredBy(m.history.since)
}

func (m *machine) emit(t ops.EventType, op ops.Kind, key []byte, r record) {
	var head [2 + 2*binary.MaxVarintLen64]byte
	m.history.Emit(m.history.at, key, appendNumbers(append(head[:0], byte(t), byte(op)), r.version, uint64(r.expires)), r.value)
}

func (m *machine) emitFlush(slots span) {
	if m.recording() {
		m.history.EmitToAll(m.history.at, appendNumbers([]byte{byte(ops.EventFlush), 0}, m.version, uint64(slots.first), uint64(slots.last)))
	}
}

// decodeEvents appends a batch's events.
func decodeEvents(events []ops.Event, b *feed.Batch, keysOnly bool) ([]ops.Event, error) {
	for i := range b.Events {
		from := &b.Events[i]
		d := newDecoder(from.Value)
		e := ops.Event{Type: ops.EventType(d.byte()), Op: ops.Kind(d.byte()), Position: from.Place.Position}
		if e.Key, e.Version = from.Key, d.Uint(); e.Type == ops.EventFlush {
			e.FirstSlot, e.LastSlot = uint16(d.slot()), uint16(d.slot())
		} else if e.Expires = d.time(); !keysOnly {
			e.Value = d.Unread()
		}
		if d.err() != nil {
			return nil, fmt.Errorf("an event of shard %d: %w", b.End.Shard, d.err())
		}
		events = append(events, e)
	}
	// The events of one command have the same check. So the expiries of one sweep count as a transaction.
	for i := range events {
		if check := events[i].Position.Check; i+1 < len(events) {
			events[i].More = check == events[i+1].Position.Check
		} else {
			events[i].More = b.Partial && check == b.End.Check
		}
	}
	return events, nil
}

var _ shard.Emitter = (*machine)(nil)

func (m *machine) Feed() shard.Feed { return m }

func (m *machine) ApplyFeed(command []byte, at shard.Stamp) (bool, error) {
	h := m.history
	if h == nil {
		h = new(history)
	}
	starts := !h.Recording()
	if !h.Apply(command, at) {
		return false, nil
	}
	if m.history = h; starts {
		h.since, h.sweepSlot = m.clock, 0
		m.sweep.inPass, m.sweep.changed = false, true
	}
	return true, nil
}

func (m *machine) feedState() feed.State {
	return feed.State{Generation: m.generation}
}

func (m *machine) QueryFeed(query []byte) ([]byte, error) {
	log := new(feed.Log)
	if m.history != nil {
		log = &m.history.Log
	}
	page, err := log.Query(query, m.feedState(), pebbledb.ReadHistory(m.pebble, historyPrefix(m.id)))
	return page, errors.Join(err, m.db.Err())
}

func (m *machine) TakeFeed(wanted bool) []byte {
	if m.history == nil {
		return nil
	}
	return m.history.Take(wanted, m.feedState())
}
