// Package memfs is an in-memory [vfs.FS] that crashes and fails as a real one
// may. The same calls and the same random source give the same results.
//
// It keeps two views of everything: the cache, which calls see, and the disk,
// which is what is sure to survive [FS.Crash].
package memfs

import (
	"io/fs"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"github.com/rafthost/raft-host/internal/base/vfs"
)

// FS is an in-memory file system. It is safe for concurrent use. Directories are
// made and removed durably at once, and cannot be renamed.
type FS struct {
	mu      sync.Mutex
	dirs    map[string]bool
	cache   map[string]*inode
	disk    map[string]*inode
	pending []nameChange // from disk to cache, in order

	process   int // rises at a crash or kill, which ends all open files
	openFiles int
	halted    bool
	capacity  int64
	ops       int
	hook      func(Op) error
}

var _ vfs.FS = (*FS)(nil)

// nameChange is a creation (no from), a removal (no to) or a rename.
type nameChange struct {
	from, to string
	inode    *inode
}

func (c nameChange) apply(names map[string]*inode) {
	delete(names, c.from)
	if c.to != "" {
		names[c.to] = c.inode
	}
}

// overlaps reports whether c shares a name with any of others. Such changes
// reach the disk only in order.
func (c nameChange) overlaps(others []nameChange) bool {
	return slices.ContainsFunc(others, func(o nameChange) bool {
		return c.from != "" && (c.from == o.from || c.from == o.to) ||
			c.to != "" && (c.to == o.from || c.to == o.to)
	})
}

func (c nameChange) in(dir string) bool {
	return c.from != "" && filepath.Dir(c.from) == dir || c.to != "" && filepath.Dir(c.to) == dir
}

// New returns an empty file system.
func New() *FS {
	return &FS{dirs: map[string]bool{}, cache: map[string]*inode{}, disk: map[string]*inode{}}
}

func (m *FS) change(c nameChange) {
	c.apply(m.cache)
	m.pending = append(m.pending, c)
}

func (m *FS) isDir(name string) bool { return m.dirs[name] || filepath.Dir(name) == name }

// canHoldFile says why name cannot be a file's, if it cannot.
func (m *FS) canHoldFile(name string) error {
	if m.isDir(name) {
		return syscall.EISDIR
	}
	if !m.isDir(filepath.Dir(name)) {
		return fs.ErrNotExist
	}
	return nil
}

// Create implements [vfs.FS].
func (m *FS) Create(name string) (vfs.File, error) {
	name = filepath.Clean(name)
	var f vfs.File
	err := m.do(OpCreate, name, func() error {
		if err := m.canHoldFile(name); err != nil {
			return err
		}
		if m.cache[name] == nil {
			m.change(nameChange{to: name, inode: &inode{}})
		}
		m.cache[name].truncate(0)
		f = m.open(name)
		return nil
	})
	return f, err
}

// Open implements [vfs.FS].
func (m *FS) Open(name string) (vfs.File, error) {
	name = filepath.Clean(name)
	var f vfs.File
	err := m.do(OpOpen, name, func() error {
		if err := m.canHoldFile(name); err != nil {
			return err
		}
		if m.cache[name] == nil {
			return fs.ErrNotExist
		}
		f = m.open(name)
		return nil
	})
	return f, err
}

func (m *FS) open(name string) *file {
	m.openFiles++
	return &file{fs: m, name: name, inode: m.cache[name], process: m.process}
}

// Remove implements [vfs.FS].
func (m *FS) Remove(name string) error {
	name = filepath.Clean(name)
	return m.do(OpRemove, name, func() error {
		switch {
		case m.cache[name] != nil:
			m.change(nameChange{from: name})
		case !m.dirs[name]:
			return fs.ErrNotExist
		case len(m.list(name)) > 0:
			return syscall.ENOTEMPTY
		default:
			m.syncDir(name)
			delete(m.dirs, name)
		}
		return nil
	})
}

// Rename implements [vfs.FS].
func (m *FS) Rename(oldName, newName string) error {
	oldName, newName = filepath.Clean(oldName), filepath.Clean(newName)
	return m.do(OpRename, oldName, func() error {
		for _, name := range []string{oldName, newName} {
			if err := m.canHoldFile(name); err != nil {
				return err
			}
		}
		if m.cache[oldName] == nil {
			return fs.ErrNotExist
		}
		m.change(nameChange{from: oldName, to: newName, inode: m.cache[oldName]})
		return nil
	})
}

// List implements [vfs.FS].
func (m *FS) List(dir string) ([]string, error) {
	dir = filepath.Clean(dir)
	var names []string
	err := m.do(OpList, dir, func() error {
		if !m.isDir(dir) {
			return fs.ErrNotExist
		}
		names = m.list(dir)
		return nil
	})
	return names, err
}

func (m *FS) list(dir string) []string {
	var names []string
	add := func(name string) {
		if filepath.Dir(name) == dir {
			names = append(names, filepath.Base(name))
		}
	}
	for name := range m.cache {
		add(name)
	}
	for name := range m.dirs {
		add(name)
	}
	slices.Sort(names)
	return names
}

// MkdirAll implements [vfs.FS].
func (m *FS) MkdirAll(dir string) error {
	dir = filepath.Clean(dir)
	return m.do(OpMkdir, dir, func() error {
		var missing []string
		for d := dir; !m.isDir(d); d = filepath.Dir(d) {
			if m.cache[d] != nil {
				return syscall.ENOTDIR
			}
			missing = append(missing, d)
		}
		for _, d := range missing {
			m.dirs[d] = true
			m.syncDir(filepath.Dir(d))
		}
		return nil
	})
}

// SyncDir implements [vfs.FS].
func (m *FS) SyncDir(dir string) error {
	dir = filepath.Clean(dir)
	return m.do(OpSyncDir, dir, func() error {
		if !m.isDir(dir) {
			return fs.ErrNotExist
		}
		m.syncDir(dir)
		return nil
	})
}

func (m *FS) syncDir(dir string) {
	var synced, left []nameChange
	for _, c := range slices.Backward(m.pending) {
		if c.in(dir) || c.overlaps(synced) {
			synced = append(synced, c)
		} else {
			left = append(left, c)
		}
	}
	for _, c := range slices.Backward(synced) {
		c.apply(m.disk)
	}
	slices.Reverse(left)
	m.pending = left
}
