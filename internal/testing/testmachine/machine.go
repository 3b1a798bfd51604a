// Package testmachine is the state machine of the fault tests: a count and a hash
// of its commands, in memory or on a file system that can crash.
package testmachine

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/shard"
)

// The kinds of machine.
const (
	Memory = "memory"
	Disk   = "disk"
)

// Machines opens the machines of one host, and watches them.
type Machines struct {
	// FS holds those of kind Disk, in Dir.
	FS vfs.FS
	// BeforeApply, if set, may hold up or fail a machine.
	BeforeApply atomic.Pointer[func(shard.ID) error]
	// Views counts the snapshots that are open, and Written the bytes that all have written.
	Views, Written atomic.Int64
	// Restores counts the calls of Restore, and Garbled those that were given wrong bytes.
	Restores, Garbled atomic.Int64
}

// Factories returns a factory for each kind.
func (ms *Machines) Factories() map[string]shard.Factory {
	return map[string]shard.Factory{
		Memory: func(i shard.Info) (shard.StateMachine, error) { return &machine{all: ms, info: i}, nil },
		Disk:   func(i shard.Info) (shard.StateMachine, error) { return openDisk(machine{all: ms, info: i}) },
	}
}

// OnApply sets BeforeApply.
func (ms *Machines) OnApply(fn func(shard.ID) error) { ms.BeforeApply.Store(&fn) }

// Padding returns the Params of a shard whose snapshots have so many more bytes.
func Padding(n int) []byte { return binary.AppendUvarint(nil, uint64(n)) }

// A State is the result of every command and query.
type State struct{ Count, Hash uint64 }

const stateBytes = 16

// Parse decodes a result. Anything else gives the zero State.
func Parse(b []byte) State {
	if len(b) != stateBytes {
		return State{}
	}
	return State{binary.BigEndian.Uint64(b), binary.BigEndian.Uint64(b[8:])}
}

func (s State) bytes() []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, s.Count), s.Hash)
}

type machine struct {
	all   *Machines
	info  shard.Info
	state State
}

func (m *machine) Apply(commands []shard.Command) error {
	if before := m.all.BeforeApply.Load(); before != nil {
		if err := (*before)(m.info.ID); err != nil {
			return err
		}
	}
	for i := range commands {
		m.state = State{m.state.Count + 1, m.state.Hash*31 + uint64(crc32.ChecksumIEEE(commands[i].Data)) + 1}
		commands[i].Result = m.state.bytes()
	}
	return nil
}

func (m *machine) Query([]byte) ([]byte, error) { return m.state.bytes(), nil }

// image makes a snapshot's bytes as they are read, so that its size costs no memory.
func (m *machine) image(s State) io.Reader {
	padding, _ := binary.Uvarint(m.info.Params)
	var seed [32]byte
	copy(seed[:], s.bytes())
	return io.MultiReader(bytes.NewReader(s.bytes()), io.LimitReader(rand.NewChaCha8(seed), int64(padding)))
}

func (m *machine) Snapshot() (shard.Snapshot, error) {
	m.all.Views.Add(1)
	return view{m.all, m.image(m.state)}, nil
}

type view struct {
	all   *Machines
	image io.Reader
}

func (v view) Read(p []byte) (int, error) {
	n, err := v.image.Read(p)
	v.all.Written.Add(int64(n))
	return n, err
}

func (v view) WriteTo(w io.Writer) (int64, error) {
	return io.CopyBuffer(w, struct{ io.Reader }{v}, make([]byte, 4<<10))
}

func (v view) Close() error {
	v.all.Views.Add(-1)
	return nil
}

func (m *machine) Restore(r io.Reader) error {
	m.all.Restores.Add(1)
	got, want, head := crc32.NewIEEE(), crc32.NewIEEE(), make([]byte, stateBytes)
	if _, err := io.ReadFull(io.TeeReader(r, got), head); err != nil {
		return err
	}
	m.state = Parse(head)
	if _, err := io.Copy(got, r); err != nil {
		return err
	}
	if _, err := io.Copy(want, m.image(m.state)); err != nil || got.Sum32() != want.Sum32() {
		m.all.Garbled.Add(1)
		return errors.New("the snapshot is not one that was written")
	}
	return nil
}

// Split gives the child a copy of the state. The host refuses it for kind Disk.
func (m *machine) Split(shard.Info) (shard.Snapshot, error) { return m.Snapshot() }
