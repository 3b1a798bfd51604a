package kv

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sort"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// A child's first snapshot is the one pair inheritMagic, shardState. Its keys
// are in the database already.
const inheritMagic = "RHKS\x01"

const (
	errSplitPoint = shard.Rejection("a shard of the store can give up only its last slots, and not all of them")

	defaultSplitBytes = 1 << 30
)

var (
	_ shard.Splitter = (*machine)(nil)
	_ shard.Reserver = (*machine)(nil)
)

// childSlots are the slots that the next commit gives to a child.
type childSlots struct {
	child shard.ID
	span
}

type childSnapshot struct{ *bytes.Reader }

func (childSnapshot) Close() error { return nil }

func childSnapshotOf(s shardState) shard.Snapshot {
	return childSnapshot{bytes.NewReader(appendBytes(appendBytes(nil, []byte(inheritMagic)), s.appendTo(nil)))}
}

// Split stores the child's state at index zero, beside the parent's. Both go on
// from the same last version, so no key's versions repeat.
func (m *machine) Split(child shard.Info) (shard.Snapshot, error) {
	r, err := cluster.RangeOf(child)
	if err != nil || len(r.Start) != slotKeyBytes || r.Start[0] != prefixData {
		return nil, errSplitPoint
	}
	first, last := ops.SlotSpan(r.Start, r.End)
	if r.Generation <= m.generation {
		c, err := readCommit(m.pebble, child.ID)
		if err != nil || !c.found || c.index != 0 {
			return nil, err
		}
		return childSnapshotOf(c.shardState), nil
	}
	if first <= m.first || first > last || last != m.last {
		return nil, errSplitPoint
	}
	state := m.shardState
	state.span = span{first, last, r.Generation}
	m.last, m.generation, m.childSlots = first-1, r.Generation, &childSlots{child.ID, state.span}
	var childHistory *history
	if m.recording() {
		childHistory = &history{since: m.history.since}
		childHistory.Log = m.history.Split(r)
		m.history.sweepSlot, m.sweep.inPass = 0, false
	}
	if m.participant != nil {
		if err := m.stageParticipant(child.ID, m.participant.Split(r.Start)); err != nil {
			return nil, err
		}
	}
	return childSnapshotOf(state), errors.Join(m.stageState(child.ID, &state, childHistory, 0), m.keyIndex.drop())
}

// commitSplit ends a split, at its commit.
func (m *machine) commitSplit() error {
	if err := m.db.disk.Flush(); err != nil {
		return err
	}
	m.db.slotOwners.assign(map[shard.ID]span{m.id: m.span, m.childSlots.child: m.childSlots.span})
	m.childSlots = nil
	return nil
}

// inherit takes up the state that the parent left.
func (m *machine) inherit(state shardState) error {
	c, err := readCommit(m.pebble, m.id)
	if err != nil {
		return err
	}
	if !c.found || c.index != 0 || c.shardState != state {
		return errors.New("the keys that its parent left it are gone")
	}
	m.shardState, m.sweep, m.history = state, sweepState{due: c.due, changed: true}, c.history
	return errors.Join(m.loadParticipant(), m.keyIndex.drop())
}

// Split makes a slot the first of its shard, as [cluster.Keys.Split] does, and
// returns that shard.
func (s *Store) Split(ctx context.Context, slot int) (shard.ID, error) {
	if slot < 1 || slot >= ops.Slots {
		return 0, fmt.Errorf("%w: a shard can be split at slots 1 to %d, not %d", ops.ErrInvalid, ops.Slots-1, slot)
	}
	return s.keys.Split(ctx, ops.SlotKey(slot))
}

// LocalShard returns the shard whose replica on this host holds a slot, or zero.
// It changes with a split, before the map of shards does.
func (s *Store) LocalShard(slot int) shard.ID {
	if slot < 0 || slot >= ops.Slots {
		return 0
	}
	h := &s.db.slotOwners
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.bySlot[slot]
}

// oversized returns the slot that halves a shard's bytes, if too many are live. A
// slot that is too large by itself is thus alone after two splits.
func (db *DB) oversized(ctx context.Context, _ host.Shard, keys router.Range) (string, error) {
	slots, held := db.slotOwners.of(keys.Shard)
	if !held || db.splitBytes < 0 || slots.first == slots.last || db.disk.AllBytes() <= uint64(db.splitBytes) {
		return "", nil
	}
	size, err := db.disk.DiskBytes(dataRegion(slots.first, slots.last).KeyRange)
	if err != nil || size <= uint64(db.splitBytes) {
		return "", err
	}
	if live, err := db.disk.LiveBytes(ctx, dataRegion(slots.first, slots.last)); err != nil || live <= uint64(db.splitBytes) {
		return "", err
	}
	kept := sort.Search(slots.last-slots.first-1, func(n int) bool {
		part, failure := db.disk.DiskBytes(dataRegion(slots.first, slots.first+n).KeyRange)
		err = cmp.Or(err, failure)
		return part >= size/2
	})
	return ops.SlotKey(slots.first + kept + 1), err
}
