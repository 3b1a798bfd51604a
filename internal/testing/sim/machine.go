package sim

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"slices"

	"github.com/rafthost/raft-host/shard"
)

// The kinds of state machine.
const (
	inMemory = "memory"
	onDisk   = "disk"
)

// state counts commands, and hashes them with their times.
type state struct {
	Count, Hash uint64
	// Parted is set from the split on, in the parent and in the child.
	Parted bool
}

// A machine is a counter that reports all that it does to its group's checks.
type machine struct {
	group *group
	host  *host
	state
}

func (h *host) openMachine(info shard.Info) (shard.StateMachine, error) {
	m := machine{group: h.world.group(info.ID), host: h}
	if info.Kind == inMemory {
		return &m, nil
	}
	s := &h.stores[info.ID-1]
	m.state = s.latest().state
	return &durableMachine{machine: m, store: s}, nil
}

func (m *machine) Apply(commands []shard.Command) error {
	for i, c := range commands {
		id := binary.LittleEndian.Uint64(c.Data)
		m.Count++
		m.Hash = (m.Hash ^ id ^ uint64(c.Time.UnixNano())) * 0x100000001b3
		m.group.applied(m.host, m.state, id)
		commands[i].Result = binary.LittleEndian.AppendUint64(nil, m.Count)
	}
	return nil
}

func (m *machine) Query([]byte) ([]byte, error) {
	m.group.checkState(m.host, m.state)
	return binary.LittleEndian.AppendUint64(nil, m.Count), nil
}

func (m *machine) Snapshot() (shard.Snapshot, error) {
	b, err := binary.Append(nil, binary.LittleEndian, m.state)
	return snapshotOf(append(b, make([]byte, m.group.padding)...)), err
}

func (m *machine) Restore(r io.Reader) error {
	err := binary.Read(r, binary.LittleEndian, &m.state)
	if n, padErr := io.Copy(io.Discard, r); err != nil || padErr != nil || n != int64(m.group.padding) {
		return errors.Join(errors.New("a damaged snapshot"), err, padErr)
	}
	m.group.checkState(m.host, m.state)
	return nil
}

type snapshot struct{ io.WriterTo }

func snapshotOf(b []byte) snapshot { return snapshot{bytes.NewReader(b)} }

func (snapshot) Close() error { return nil }

// A store is a durable machine's disk. A power cut loses any number of its latest
// unsynced versions, which is the least that the contract allows.
type store struct {
	synced   version
	unsynced []version
	// holds is the claim that is reserved. A crash leaves only that of the data.
	holds byte
}

type version struct {
	state
	marks [][]byte
	index uint64
}

func (s *store) latest() version {
	if n := len(s.unsynced); n > 0 {
		return s.unsynced[n-1]
	}
	return s.synced
}

func (s *store) crash(w *world, powerCut bool) {
	if powerCut {
		s.unsynced = s.unsynced[:w.random.IntN(len(s.unsynced)+1)]
		*s = store{synced: s.latest()}
	}
	s.holds = s.latest().holds()
}

type durableMachine struct {
	machine
	store *store
	// handing is set from a split until its commit.
	handing bool
	closed  bool
}

func (m *durableMachine) ClosesWhileAsleep() bool { return m.host.id%2 == 0 }

func (m *durableMachine) Close() error {
	if m.closed = true; m.host.process != nil && m.store.latest().index != 0 {
		m.group.world.reach(MachineClosed)
	}
	return nil
}

// Restore leaves rubbish on the disk until the commit that follows it.
func (m *durableMachine) Restore(r io.Reader) error {
	v := m.store.latest()
	image, err := io.ReadAll(r)
	if err != nil {
		return err
	}
	if string(image) == inherited {
		if m.state = v.state; !v.Parted || v.index != 0 {
			return errors.New("what the parent left is gone")
		}
		m.group.checkState(m.host, m.state)
		return nil
	}
	err = m.machine.Restore(bytes.NewReader(image))
	m.checkHolds()
	v.Hash++
	v.Parted = m.Parted
	m.store.unsynced = append(m.store.unsynced, v)
	if m.Parted && m.store.holds == holdsWhole {
		*m.store = store{synced: v, holds: holdsPart}
	}
	return err
}

func (m *durableMachine) Commit(mark shard.Mark) error {
	if m.closed {
		m.group.failf(m.host, "unloading: a state machine is used after it was closed")
	}
	m.host.checkLevel("stores", checkReleasedMark, mark.Data)
	marks := slices.Clone(m.store.latest().marks)
	for len(marks) <= int(mark.Slot) {
		marks = append(marks, nil)
	}
	marks[mark.Slot] = bytes.Clone(mark.Data)
	m.store.unsynced = append(m.store.unsynced, version{m.state, marks, mark.Index})
	if m.checkHolds(); m.handing {
		m.handOver()
	}
	return nil
}

func (m *durableMachine) Marks() ([][]byte, error) { return m.store.latest().marks, nil }

func (m *durableMachine) Sync(index uint64) error {
	s := m.store
	for s.synced.index < index && len(s.unsynced) > 0 {
		s.synced, s.unsynced = s.unsynced[0], s.unsynced[1:]
	}
	return nil
}

func (m *durableMachine) Destroy() error {
	m.group.checkDestruction(m.host)
	*m.store = store{}
	return nil
}
