package wal

import (
	"bytes"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"syscall"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
)

var seeds = flag.Int("seeds", 4, "how many workloads to interrupt at every operation")

// groups is what a host keeps in its log: a byte of state for each of a few
// groups, or zero if the group does not exist. A batch is a sequence number, a
// group and its new state, then filler.
type groups [3]byte

// model drives a log as a host does, and knows what it may hold after a fault.
type model struct {
	t   *testing.T
	fs  *memfs.FS
	rng *rand.Rand
	log *Log

	sequence uint32 // of the last batch that was acknowledged or replayed
	state    groups // as of that batch
	inDoubt  []byte // the batch whose Write failed
}

func newModel(t *testing.T, seed int) *model {
	t.Helper()
	return &model{t: t, fs: memfs.New(), rng: seeded(seed)}
}

func (m *model) set(group int, state byte) error {
	b := binary.LittleEndian.AppendUint32(nil, m.sequence+1)
	b = append(b, byte(group), state)
	b = append(b, payload(m.rng.IntN(251), []int{0, 700, 2500, 9000}[m.rng.IntN(4)])...)
	if err := m.log.Write(b); err != nil {
		m.inDoubt = b
		return err
	}
	m.sequence++
	m.state[group] = state
	return nil
}

// rewrite copies the groups that exist out of the old segments, and releases those.
func (m *model) rewrite() error {
	from := m.log.Extent().Current
	for group, state := range m.state {
		if state != 0 {
			if err := m.set(group, state); err != nil {
				return err
			}
		}
	}
	// One more batch carries the sequence number even if no group exists.
	if err := m.set(0, m.state[0]); err != nil {
		return err
	}
	return m.log.Release(from)
}

// open checks that the log holds, without gaps, all that was acknowledged or
// replayed before, and nothing more but the batch in doubt.
func (m *model) open() error {
	var state groups
	var sequence uint32
	var last []byte
	l, err := Open(m.fs, testDir, testOptions, func(_ Batch, b []byte) error {
		next := binary.LittleEndian.Uint32(b)
		if sequence != 0 && next != sequence+1 {
			m.t.Fatalf("batch %d follows batch %d", next, sequence)
		}
		sequence, state[b[4]], last = next, b[5], append(last[:0], b...)
		return nil
	})
	if err != nil {
		return err
	}
	if m.inDoubt != nil && bytes.Equal(last, m.inDoubt) {
		m.sequence++
		m.state[last[4]] = last[5]
	}
	if sequence != m.sequence || state != m.state {
		m.t.Fatalf("replay gave %v at batch %d, want %v at batch %d", state, sequence, m.state, m.sequence)
	}
	m.log, m.inDoubt = l, nil
	return nil
}

// run opens the log and works on it, until the first error.
func (m *model) run(steps int) error {
	m.log = nil
	err := m.open()
	for ; err == nil && steps > 0; steps-- {
		switch choice := m.rng.IntN(20); {
		case choice < 10:
			err = m.set(m.rng.IntN(len(m.state)), byte(m.rng.IntN(3)))
		case choice < 14:
			err = m.log.Prepare()
		case choice < 16:
			err = m.log.Seal()
		case choice < 19:
			err = m.rewrite()
		default:
			if err = m.log.Close(); err == nil {
				err = m.open()
			}
		}
	}
	return err
}

func (m *model) wantError(err, want error) {
	m.t.Helper()
	if err != nil && !errors.Is(err, want) {
		m.t.Fatalf("got %v, want %v", err, want)
	}
}

// finish checks that the log is whole and that it goes on working.
func (m *model) finish() {
	m.fs.SetHook(nil)
	check(m.t, m.open())
	m.fs.Crash(m.rng) // What has just been replayed must be durable.
	check(m.t, m.run(5))
	m.fs.Crash(m.rng)
	check(m.t, m.open())
}

// atEveryOperation makes each operation of a workload in turn fail with fault,
// and then calls after. The workload creates, deletes and re-creates groups,
// rotates, recycles, rewrites, releases and reopens.
func atEveryOperation(t *testing.T, fault error, after func(*model)) {
	t.Helper()
	const steps = 30
	workloads := *seeds
	if testing.Short() {
		workloads = 1
	}
	for seed := range workloads {
		whole := newModel(t, seed)
		check(t, whole.run(steps))
		if whole.log.Extent().First < 3 {
			t.Fatalf("workload %d releases too little: %+v", seed, whole.log.Extent())
		}
		for n := range whole.fs.Ops() {
			t.Run(fmt.Sprintf("seed=%d/op=%d", seed, n+1), func(t *testing.T) {
				m := newModel(t, seed)
				m.fs.FailAt(n+1, fault)
				if err := m.run(steps); !errors.Is(err, fault) {
					t.Fatalf("got %v, want %v", err, fault)
				}
				m.rng = seeded(seed<<16 + n)
				after(m)
				m.finish()
			})
		}
	}
}

func TestF24F26PowerCutKeepsWhatWasAcknowledgedOrRewritten(t *testing.T) {
	atEveryOperation(t, memfs.ErrPowerCut, func(m *model) { m.fs.Crash(m.rng) })
}

func TestF24KillThenPowerCutKeepsWhatWasReplayed(t *testing.T) {
	atEveryOperation(t, memfs.ErrPowerCut, func(m *model) { m.fs.Kill() })
}

func TestFaultsDuringRecoveryLoseNothing(t *testing.T) {
	atEveryOperation(t, memfs.ErrPowerCut, func(m *model) {
		for range 4 {
			if m.rng.IntN(2) == 0 {
				m.fs.Kill()
			} else {
				m.fs.Crash(m.rng)
			}
			fault := []error{memfs.ErrPowerCut, errDisk}[m.rng.IntN(2)]
			m.fs.FailAt(1+m.rng.IntN(50), fault)
			m.wantError(m.run(3), fault)
		}
		m.fs.Crash(m.rng)
	})
}

func TestF23FirstFailureStopsAcknowledgements(t *testing.T) {
	atEveryOperation(t, errDisk, func(m *model) {
		if m.inDoubt != nil {
			ops := m.fs.Ops()
			for _, err := range []error{m.log.Write(nil), m.log.Seal(), m.log.Prepare(), m.log.Release(1 << 60), m.log.Close()} {
				if !errors.Is(err, errDisk) {
					m.t.Fatalf("after a failed Write: %v", err)
				}
			}
			if m.fs.Ops() != ops || m.fs.OpenFiles() != 0 {
				m.t.Fatalf("a failed log did %d more operations, and left %d files open", m.fs.Ops()-ops, m.fs.OpenFiles())
			}
		} else if m.log != nil {
			// After any other failure, what the log still acknowledges must last.
			for range 4 {
				if m.set(1, 1) != nil {
					m.inDoubt = nil
				}
			}
		}
		m.fs.Kill() // The dropped pages can still be read.
	})
}

func TestFullDiskLosesNothing(t *testing.T) {
	for capacity := int64(100); capacity < 20_000; capacity += 97 {
		m := newModel(t, int(capacity))
		m.fs.SetCapacity(capacity)
		if err := m.run(500); !errors.Is(err, syscall.ENOSPC) {
			t.Fatalf("with %d bytes: %v", capacity, err)
		}
		m.fs.Kill()
		m.wantError(m.run(5), syscall.ENOSPC)
		m.fs.Crash(m.rng)
		m.fs.SetCapacity(0)
		m.finish()
	}
}

func TestPrepareOnAFullDiskLeavesTheRoomToWrite(t *testing.T) {
	fs := memfs.New()
	l, _ := open(t, fs)
	fs.SetCapacity(testOptions.SegmentBytes)
	if err := l.Prepare(); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("Prepare: %v", err)
	}
	if l.NeedsPrepare() {
		t.Error("NeedsPrepare asks for the failure again at once")
	}
	write(t, l, payload(0, 4000))
}
