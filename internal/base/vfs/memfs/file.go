package memfs

import (
	"io"
	"io/fs"
	"math/rand/v2"
	"slices"
	"syscall"
)

// SectorBytes is the unit in which a crash keeps or loses unsynced writes.
const SectorBytes = 512

// inode is a file's contents.
type inode struct {
	cache, disk []byte
	dirty       []span
	// intact is how much of disk no truncation has cut since the last sync.
	intact int
}

// span is a range of bytes that starts at a sector's start.
type span struct{ from, to int }

// resize cuts b to size, or extends it with zeros.
func resize(b []byte, size int) []byte {
	if size <= len(b) {
		return b[:size]
	}
	old := len(b)
	b = slices.Grow(b, size-old)[:size]
	clear(b[old:])
	return b
}

func (n *inode) truncate(size int) {
	n.cache = resize(n.cache, size)
	n.intact = min(n.intact, size)
}

func (n *inode) write(b []byte, offset int) {
	end := offset + len(b)
	n.cache = resize(n.cache, max(len(n.cache), end))
	copy(n.cache[offset:], b)
	n.dirty = append(n.dirty, span{offset / SectorBytes * SectorBytes, (end + SectorBytes - 1) / SectorBytes * SectorBytes})
}

// writeBack copies to the disk as much of s as lies within the file.
func (n *inode) writeBack(s span) {
	if to := min(s.to, len(n.cache), len(n.disk)); s.from < to {
		copy(n.disk[s.from:to], n.cache[s.from:to])
	}
}

func (n *inode) sync() {
	n.disk = resize(n.disk[:n.intact], len(n.cache))
	for _, s := range n.dirty {
		n.writeBack(s)
	}
	n.dirty, n.intact = n.dirty[:0], len(n.disk)
}

func (n *inode) crash(rng *rand.Rand) {
	if n.intact < len(n.disk) && rng.IntN(2) == 0 {
		n.disk = n.disk[:n.intact]
	}
	if growth := len(n.cache) - len(n.disk); growth > 0 {
		n.disk = resize(n.disk, len(n.disk)+[]int{0, rng.IntN(growth), growth, growth}[rng.IntN(4)])
	}
	if len(n.dirty) > 0 {
		// Fair coins alone would almost never keep all, or nearly all, of a write.
		keep := []float64{0, 0.5, 0.9, 1}[rng.IntN(4)]
		for _, s := range n.dirty {
			for from := s.from; from < s.to; from += SectorBytes {
				if rng.Float64() < keep {
					n.writeBack(span{from, from + SectorBytes})
				}
			}
		}
	}
	n.cache = append(n.cache[:0], n.disk...)
	n.dirty, n.intact = n.dirty[:0], len(n.disk)
}

// file is an open file.
type file struct {
	fs      *FS
	name    string
	inode   *inode
	process int
	closed  bool
}

func (f *file) isOpen() bool { return !f.closed && f.process == f.fs.process }

func (f *file) do(kind OpKind, fn func() error) error {
	return f.fs.do(kind, f.name, func() error {
		if !f.isOpen() {
			return fs.ErrClosed
		}
		return fn()
	})
}

func (f *file) ReadAt(b []byte, offset int64) (int, error) {
	var n int
	err := f.do(OpRead, func() error {
		if offset < 0 {
			return fs.ErrInvalid
		}
		n = copy(b, f.inode.cache[min(offset, int64(len(f.inode.cache))):])
		return nil
	})
	if err == nil && n < len(b) {
		err = io.EOF
	}
	return n, err
}

func (f *file) WriteAt(b []byte, offset int64) (int, error) {
	var n int
	err := f.do(OpWrite, func() error {
		if offset < 0 {
			return fs.ErrInvalid
		}
		n = int(max(0, f.reach(offset+int64(len(b)))-offset))
		if n > 0 {
			f.inode.write(b[:n], int(offset))
		}
		if n < len(b) {
			return syscall.ENOSPC
		}
		return nil
	})
	return n, err
}

// reach returns how near to size the capacity lets the file come.
func (f *file) reach(size int64) int64 {
	if f.fs.capacity == 0 {
		return size
	}
	return min(size, int64(len(f.inode.cache))+max(0, f.fs.capacity-f.fs.used()))
}

func (f *file) Truncate(size int64) error {
	return f.do(OpTruncate, func() error {
		if size < 0 {
			return fs.ErrInvalid
		}
		if f.reach(size) < size {
			return syscall.ENOSPC
		}
		f.inode.truncate(int(size))
		return nil
	})
}

func (f *file) Sync() error {
	err := f.do(OpSync, func() error {
		f.inode.sync()
		return nil
	})
	if err != nil {
		f.fs.mu.Lock()
		defer f.fs.mu.Unlock()
		if f.isOpen() && !f.fs.halted {
			f.inode.dirty = f.inode.dirty[:0]
		}
	}
	return err
}

func (f *file) Size() (int64, error) {
	var size int64
	err := f.do(OpSize, func() error {
		size = int64(len(f.inode.cache))
		return nil
	})
	return size, err
}

func (f *file) Close() error {
	f.fs.mu.Lock()
	defer f.fs.mu.Unlock()
	if !f.isOpen() {
		return &fs.PathError{Op: "close", Path: f.name, Err: fs.ErrClosed}
	}
	f.closed = true
	f.fs.openFiles--
	return nil
}
