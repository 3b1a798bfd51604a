package memfs

import (
	"errors"
	"io/fs"
	"maps"
	"math/rand/v2"
	"slices"
)

// ErrPowerCut halts the file system if a hook returns it: that operation and all
// later ones fail and change nothing, until [FS.Crash] or [FS.Kill].
var ErrPowerCut = errors.New("power cut")

// OpKind says what an operation does.
type OpKind string

// The kinds of operation: every method of a file system or file but Close.
const (
	OpCreate   OpKind = "create"
	OpOpen     OpKind = "open"
	OpRemove   OpKind = "remove"
	OpRename   OpKind = "rename"
	OpList     OpKind = "list"
	OpMkdir    OpKind = "mkdir"
	OpSyncDir  OpKind = "syncdir"
	OpRead     OpKind = "read"
	OpWrite    OpKind = "write"
	OpTruncate OpKind = "truncate"
	OpSync     OpKind = "sync"
	OpSize     OpKind = "size"
)

// Op is an operation that is about to happen.
type Op struct {
	Kind OpKind
	Name string
	// N counts operations since New, from 1.
	N int
}

// SetHook has hook called before each operation; nil removes it. It runs with no
// lock held, so it may block to stall the disk.
//
// If it returns an error, the operation fails with it and has no effect, except
// that a failed Sync drops the file's dirty pages as Linux does: they can still
// be read, but no later Sync writes them, and a crash loses them.
func (m *FS) SetHook(hook func(Op) error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.hook = hook
}

// FailAt sets a hook that fails the nth operation from now with err. The next
// operation is the first.
func (m *FS) FailAt(n int, err error) {
	n += m.Ops()
	m.SetHook(func(op Op) error {
		if op.N == n {
			return err
		}
		return nil
	})
}

// Ops returns how many operations there have been.
func (m *FS) Ops() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.ops
}

// OpenFiles returns how many files are open.
func (m *FS) OpenFiles() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.openFiles
}

// SetCapacity limits the sum of the files' sizes; zero lifts the limit. A write
// past it stores what fits and fails with [syscall.ENOSPC].
func (m *FS) SetCapacity(bytes int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.capacity = bytes
}

// Used returns the sum of the files' sizes.
func (m *FS) Used() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.used()
}

func (m *FS) used() int64 {
	var bytes int64
	for _, n := range m.cache {
		bytes += int64(len(n.cache))
	}
	return bytes
}

// Kill ends the process but not the machine. Open files stop working, and
// unsynced changes stay visible and stay unsynced. The hook is kept.
func (m *FS) Kill() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.restart()
}

func (m *FS) restart() {
	m.process++
	m.openFiles, m.halted = 0, false
}

// Crash is a Kill that also cuts the power. Each unsynced sector, change of size,
// creation, removal and rename is kept or lost as rng decides, except that the
// changes to one name are kept only in order.
func (m *FS) Crash(rng *rand.Rand) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.restart()
	var lost []nameChange
	for _, c := range m.pending {
		if c.overlaps(lost) || rng.IntN(2) == 0 {
			lost = append(lost, c)
		} else {
			c.apply(m.disk)
		}
	}
	m.pending, m.cache = nil, maps.Clone(m.disk)
	for _, name := range slices.Sorted(maps.Keys(m.disk)) {
		m.disk[name].crash(rng)
	}
}

// do runs one operation under the lock, unless a fault stops it.
func (m *FS) do(kind OpKind, name string, fn func() error) error {
	var err error
	m.mu.Lock()
	m.ops++
	op, process := Op{Kind: kind, Name: name, N: m.ops}, m.process
	if hook := m.hook; hook != nil && !m.halted {
		m.mu.Unlock()
		err = hook(op)
		m.mu.Lock()
	}
	defer m.mu.Unlock()
	switch {
	case m.halted || m.process != process:
		err = ErrPowerCut
	case err != nil:
		m.halted = errors.Is(err, ErrPowerCut)
	default:
		err = fn()
	}
	if err != nil {
		return &fs.PathError{Op: string(kind), Path: name, Err: err}
	}
	return nil
}
