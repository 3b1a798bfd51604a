package replica

import (
	"bufio"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
)

// The bounds keep the copies cheap when a host is drained of many or large shards.
const (
	maxRemovedFiles     = 1024
	maxRemovedBytes     = 64 << 20
	maxRemovedFileBytes = 16 << 20
)

// removedName is the format of a copy's name: its shard, its index, and the Unix
// time at which it is deleted.
const removedName = "%d-%d-%d.removed"

// RemovedCopies are the last snapshots of replicas that were moved off this host.
// They stay on disk for a while, so that a person can get the data back if the move
// was a mistake or the new members are lost at once. The host never reads them.
type RemovedCopies struct {
	// KeepFor is how long a copy is kept. With zero, none is made.
	KeepFor time.Duration

	mu    sync.Mutex
	files []removedCopy
}

type removedCopy struct {
	name    string
	bytes   int64
	expires int64
}

// room returns how large the next copy may be.
func (c *RemovedCopies) room() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.files) >= maxRemovedFiles {
		return 0
	}
	left := int64(maxRemovedBytes)
	for _, f := range c.files {
		left -= f.bytes
	}
	return min(left, maxRemovedFileBytes)
}

func (c *RemovedCopies) add(f removedCopy) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.files = append(c.files, f)
}

// FindRemovedCopies takes over the copies that an earlier run left among some files.
func (s *Shared) FindRemovedCopies(names []string) error {
	for _, name := range names {
		found := removedCopy{name: name}
		if _, err := fmt.Sscanf(name, removedName, new(uint64), new(uint64), &found.expires); err != nil {
			continue
		}
		f, err := s.FS.Open(filepath.Join(s.ImageDir, name))
		if err != nil {
			return err
		}
		found.bytes, err = f.Size()
		if err = errors.Join(err, f.Close()); err != nil {
			return err
		}
		s.Removed.add(found)
	}
	return nil
}

// ExpireRemovedCopies deletes the copies whose time is up.
func (s *Shared) ExpireRemovedCopies() {
	c := &s.Removed
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.files) == 0 {
		return
	}
	now := s.Now().Unix()
	c.files = slices.DeleteFunc(c.files, func(f removedCopy) bool {
		if f.expires <= now {
			s.DiscardImage(codec.Image{File: f.name})
		}
		return f.expires <= now
	})
}

// keepCopy stores the state of a machine that is about to be destroyed, if there is
// room. A failure costs only the copy.
func (m *Machine) keepCopy() {
	s := m.shared
	if s.Removed.KeepFor == 0 || s.Level() == level.First || m.failed.Load() || m.reached.Index <= raft.Origin.Index {
		return
	}
	room := s.Removed.room()
	if room <= 0 {
		return
	}
	f, err := s.createImage(m.info.ID)
	if err != nil {
		return
	}
	image, err := f.finish(protect(func() error {
		snapshot, err := m.state.Snapshot()
		if err != nil {
			return err
		}
		out := bufio.NewWriter(boundedImage{f, room})
		_, err = snapshot.WriteTo(out)
		return errors.Join(err, out.Flush(), snapshot.Close())
	}))
	if err != nil {
		return
	}
	expires := s.Now().Add(s.Removed.KeepFor).Unix()
	name := fmt.Sprintf(removedName, m.info.ID, m.reached.Index, expires)
	if s.FS.Rename(filepath.Join(s.ImageDir, image.File), filepath.Join(s.ImageDir, name)) != nil {
		s.RemoveImage(image)
		return
	}
	s.Removed.add(removedCopy{name, image.FileBytes, expires})
	_ = s.FS.SyncDir(s.ImageDir) // at worst a power cut takes the copy
}

// A boundedImage refuses to grow past a limit.
type boundedImage struct {
	file  *imageFile
	limit int64
}

func (b boundedImage) Write(p []byte) (int, error) {
	if b.file.image.FileBytes+int64(len(p)) > b.limit {
		return 0, errors.New("the snapshot is too large to keep")
	}
	return b.file.Write(p)
}
