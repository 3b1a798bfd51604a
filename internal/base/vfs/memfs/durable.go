package memfs

import (
	"bytes"
	"maps"
)

// Durable returns a copy of what is sure to survive [FS.Crash]. It counts as no
// operation, and the copy has no hook.
func (m *FS) Durable() *FS {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := New()
	maps.Copy(c.dirs, m.dirs)
	for name, n := range m.disk {
		c.disk[name] = &inode{cache: bytes.Clone(n.disk), disk: bytes.Clone(n.disk), intact: len(n.disk)}
	}
	maps.Copy(c.cache, c.disk)
	return c
}
