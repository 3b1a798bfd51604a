package replica

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// marks is how a state machine on disk keeps the applied index and the table of
// results in the same atomic writes as its own data.
//
// Slot 0 holds the whole table. Each later commit takes the next slot, with a
// journal of changes, until the journals outweigh the table; then slot 0 is
// written again. Nothing is ever deleted: a slot whose index is not above slot
// 0's is known to be left over.
//
//	version (1), host (8 bytes), replica, slot, index, table or journal
type marks struct {
	due     bool   // entries were applied since the last commit
	next    uint32 // the slot of the next commit
	journal uint64 // bytes in the slots before it
}

const (
	markVersion = 1
	maxSlots    = 1024
)

// commit stores what the state machine has staged.
func (m *Machine) commit(a *Applier) {
	if m.durable != nil && m.marks.due {
		m.monitor.enter(methodCommit)
		m.guard(func() (err error) {
			a.mark, err = m.commitMark(a.mark[:0], a.journal)
			return err
		})
	}
	a.journal = a.journal[:0]
}

func (m *Machine) commitMark(b, journal []byte) ([]byte, error) {
	k := &m.marks
	k.journal += uint64(len(journal))
	if k.next == maxSlots || k.journal >= m.table.Bytes() {
		k.next = 0
	}
	b = binary.LittleEndian.AppendUint64(append(b, markVersion), uint64(m.shared.Host))
	for _, v := range []uint64{uint64(m.self), uint64(k.next), m.reached.Index} {
		b = binary.AppendUvarint(b, v)
	}
	if k.next == 0 {
		b, k.journal = m.table.Append(b), 0
	} else {
		b = append(b, journal...)
	}
	if err := m.durable.Commit(shard.Mark{Index: m.reached.Index, Slot: k.next, Data: b}); err != nil {
		return b, fmt.Errorf("committing entry %d: %w", m.reached.Index, err)
	}
	k.due, k.next = false, k.next+1
	return b, nil
}

type storedMark struct {
	slot, index uint64
	body        []byte
}

// loadMarks rebuilds the table of results, and returns the applied index: zero
// for a state machine that is new or in memory.
func (m *Machine) loadMarks() (index uint64, err error) {
	if m.durable == nil {
		return 0, nil
	}
	raw, err := m.durable.Marks()
	if err != nil {
		return 0, fmt.Errorf("reading the state machine's marks: %w", err)
	}
	stored := make([]storedMark, len(raw))
	for i, b := range raw {
		if stored[i], err = m.parseMark(b); err != nil {
			return 0, err
		}
	}
	slices.SortFunc(stored, func(a, b storedMark) int { return cmp.Compare(a.slot, b.slot) })
	for i, mark := range stored {
		switch {
		case i > 0 && mark.index <= stored[0].index:
			continue
		case mark.slot != uint64(m.marks.next):
			return 0, fmt.Errorf("the state machine has lost its mark in slot %d", m.marks.next)
		case i == 0:
			err = m.table.Load(mark.body)
		default:
			err = m.table.Replay(mark.body)
			m.marks.journal += uint64(len(mark.body))
		}
		if err != nil {
			return 0, fmt.Errorf("the state machine's mark in slot %d: %w", mark.slot, err)
		}
		index = mark.index
		m.marks.next++
	}
	return index, nil
}

func (m *Machine) parseMark(b []byte) (storedMark, error) {
	c := codec.NewCursor(b)
	if v := c.Uint(); v != markVersion {
		return storedMark{}, fmt.Errorf("the state machine has a mark of version %d, and this release reads %d", v, markVersion)
	}
	host, replica := shard.HostID(c.Fixed()), raft.ReplicaID(c.Uint())
	mark := storedMark{slot: c.Uint(), index: c.Uint(), body: c.Rest()}
	if c.Err() == nil && (host != m.shared.Host || replica != m.self) {
		return mark, errors.New("the state machine's data belongs to another host or replica: it does not go with this log")
	}
	return mark, c.Err()
}
