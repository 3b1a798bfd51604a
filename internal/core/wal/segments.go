package wal

import (
	"errors"
	"fmt"

	"github.com/rafthost/raft-host/internal/base/vfs"
)

const (
	// minPreparedBytes is the size of the first segment prepared after Open.
	minPreparedBytes = 256 << 10
	// fillBytes is how much zero-filling is synced at a time, and so the most
	// that a batch's sync can find ahead of it in the device's queue.
	fillBytes = 256 << 10
	// largeBatchBytes is the size from which filling a batch's place ahead of it
	// costs the disk more than its sync then saves.
	largeBatchBytes = 32 << 10
	maxSpares       = 4
)

// zeros is never written to.
var zeros [fillBytes]byte

// segmentFile is a segment that is open for writing. The zero value is none.
type segmentFile struct {
	file vfs.File
	// room is how far it can be written without growing, in whole sectors.
	room int64
}

func (s segmentFile) close() error {
	if s.file == nil {
		return nil
	}
	return s.file.Close()
}

// NeedsPrepare reports whether it is time to call Prepare. It never waits for
// the disk. After Prepare fails it is false until the log has moved on a segment.
func (l *Log) NeedsPrepare() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err == nil && l.next.file == nil && !l.prepareFailed &&
		l.end.offset+trailerBytes >= l.current.room/2 &&
		(len(l.spares) > 0 || l.typicalBytes < largeBatchBytes)
}

// Prepare readies the next segment, by recycling a file or zero-filling one,
// since a sync is much faster when it need not allocate blocks. Write does not
// wait for the filling, and works without it. A failure does not stop the log.
func (l *Log) Prepare() error {
	l.upkeep.Lock()
	defer l.upkeep.Unlock()
	l.mu.Lock()
	err, prepared := l.err, l.next.file != nil
	size := min(max(2*l.writtenBytes, minPreparedBytes), l.segmentBytes)
	l.mu.Unlock()
	if err != nil || prepared {
		return err
	}
	if err := l.prepare(size); err != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.prepareFailed = true
		return fmt.Errorf("prepare a log segment: %w", err)
	}
	return nil
}

func (l *Log) prepare(size int64) error {
	source, recycled := l.takeSpare()
	if !recycled {
		source = l.dir.file(fillingName)
		if err := l.dir.fill(source, size); err != nil {
			// On a full disk, the space is of more use to Write.
			return errors.Join(err, l.dir.fs.Remove(source))
		}
	}
	l.rotating.Lock()
	defer l.rotating.Unlock()
	return l.startNext(source)
}

func (l *Log) takeSpare() (file string, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.spares) == 0 {
		return "", false
	}
	spare := l.spares[len(l.spares)-1]
	l.spares = l.spares[:len(l.spares)-1]
	return l.dir.segmentFile(spare), true
}

// fill creates a file of size zero bytes.
func (d directory) fill(name string, size int64) error {
	f, err := d.fs.Create(name)
	if err != nil {
		return err
	}
	for offset := int64(0); offset < size && err == nil; offset += fillBytes {
		if _, err = f.WriteAt(zeros[:min(size-offset, fillBytes)], offset); err == nil {
			err = f.Sync()
		}
	}
	return errors.Join(err, f.Close())
}

// install turns the file source into an empty segment. The header is durable
// before the name is, so a segment's header is never torn.
func (d directory) install(source string, segment uint64) error {
	f, err := d.fs.Open(source)
	if err != nil {
		return err
	}
	if _, err = f.WriteAt(d.encodeHeader(segmentMagic, header{segment: segment}), 0); err == nil {
		err = f.Sync()
	}
	if err := errors.Join(err, f.Close()); err != nil {
		return err
	}
	if err := d.fs.Rename(source, d.segmentFile(segment)); err != nil {
		return err
	}
	return d.fs.SyncDir(d.path)
}

// startNext makes source the segment after the current one. The caller holds
// l.rotating.
func (l *Log) startNext(source string) error {
	_, end, err := l.bounds()
	if err != nil {
		return err
	}
	if err := l.dir.install(source, end.segment+1); err != nil {
		return err
	}
	f, err := l.dir.fs.Open(l.dir.segmentFile(end.segment + 1))
	if err != nil {
		return err
	}
	size, err := f.Size()
	if err != nil {
		return errors.Join(err, f.Close())
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.next = segmentFile{file: f, room: min(size, l.segmentBytes) / sectorBytes * sectorBytes}
	return nil
}

// rotate moves the log to the next segment. The caller holds l.writing.
func (l *Log) rotate() error {
	l.rotating.Lock()
	defer l.rotating.Unlock()
	// The log stops before the lock is given up, so that no Prepare replaces a
	// segment that a half-written link may lead to.
	return l.fail(l.linkNext())
}

func (l *Log) linkNext() error {
	if l.next.file == nil {
		source, recycled := l.takeSpare()
		if !recycled {
			source = l.dir.file(startingName)
			if err := l.dir.fill(source, 0); err != nil {
				return err
			}
		}
		if err := l.startNext(source); err != nil {
			return err
		}
	}
	if err := l.appendRecord(lengthLink, nil); err != nil {
		return err
	}
	old := l.current
	l.mu.Lock()
	l.finished = append(l.finished, l.end.offset)
	l.liveBytes += l.end.offset
	l.current, l.next = l.next, segmentFile{}
	l.end = position{l.end.segment + 1, sectorBytes}
	l.prepareFailed = false
	l.mu.Unlock()
	return old.close()
}

// Release gives up the segments below before, but never the current one. A crash
// leaves all of them live or none. A failure does not stop the log.
func (l *Log) Release(before uint64) error {
	l.upkeep.Lock()
	defer l.upkeep.Unlock()
	first, end, err := l.bounds()
	before = min(before, end.segment)
	if err != nil || before <= first {
		return err
	}
	if err := l.dir.writeManifest(header{segment: before, synced: end}); err != nil {
		return fmt.Errorf("release log segments: %w", err)
	}

	var unwanted []uint64
	l.mu.Lock()
	for ; l.first < before; l.first++ {
		size := l.finished[0]
		l.finished = l.finished[1:]
		l.liveBytes -= size
		// Recycling a file far from the usual size would keep it for good.
		if len(l.spares) < maxSpares && size > l.segmentBytes/2 && size <= 2*l.segmentBytes {
			l.spares = append(l.spares, l.first)
		} else {
			unwanted = append(unwanted, l.first)
		}
	}
	l.mu.Unlock()

	// The removals need no sync: Open removes whatever comes back.
	for _, segment := range unwanted {
		err = errors.Join(err, l.dir.fs.Remove(l.dir.segmentFile(segment)))
	}
	return err
}

// HasSpares reports whether released segments wait to be recycled. It never waits
// for the disk.
func (l *Log) HasSpares() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.spares) > 0
}

// DropSpares gives their space back. A failure does not stop the log.
func (l *Log) DropSpares() error {
	l.upkeep.Lock()
	defer l.upkeep.Unlock()
	_, _, err := l.bounds()
	for err == nil {
		spare, ok := l.takeSpare()
		if !ok {
			break
		}
		err = l.dir.fs.Remove(spare)
	}
	return err
}
