// Package wal is a host's write-ahead log: one append-only sequence of atomic,
// checksummed batches, whose payloads it does not interpret. It has no
// goroutines, clock or randomness, so a simulator can drive it.
//
// The log is a chain of numbered segment files. The manifest names the first,
// and each but the last ends in a link to the next, written only once the next
// exists durably. A file outside that chain holds nothing of value.
//
// Each record is synced before the next is written, so only the last can be
// torn. A bad record with a valid one after it is therefore damage.
package wal

import (
	"errors"
	"fmt"
	"sync"
)

// MaxPayloadBytes is the size of the largest payload.
const MaxPayloadBytes = 1 << 30

// MaxSegmentBytes is the largest Options.SegmentBytes.
const MaxSegmentBytes = 1 << 30

const (
	defaultSegmentBytes = 16 << 20
	// maxWriteBytes bounds the buffer. A larger batch takes several writes.
	maxWriteBytes = 4 << 20
	pageBytes     = 4096
	// trailerBytes is the room kept after a batch for a seal and a link.
	trailerBytes = 2 * sectorBytes
)

// Errors that this package's errors match with [errors.Is].
var (
	ErrDamaged     = errors.New("log is damaged")
	ErrNewerFormat = errors.New("log has a newer format")
	ErrOtherHost   = errors.New("log belongs to another host")
	ErrTooLarge    = errors.New("batch is too large for the log")
	ErrClosed      = errors.New("log is closed")
)

func damaged(file string, offset int64, reason string) error {
	return fmt.Errorf("%w: %s at offset %d: %s; nothing was deleted: undo what changed the file, or replace this host",
		ErrDamaged, file, offset, reason)
}

// Options configure a log.
type Options struct {
	// SegmentBytes is the size that segments grow towards: 16 MiB if zero, and
	// at most 1 GiB. It may differ from one Open to the next.
	SegmentBytes int64
	// Identity is the host's. Files written under another are refused.
	Identity uint64
}

// Extent says what is live in a log.
type Extent struct {
	// First and Current are the oldest and newest live segments. No later Write
	// lands in a segment below Current.
	First, Current uint64
	// Bytes is how much has been written to those segments, framing included.
	Bytes int64
}

// Log is an open log. It is safe for concurrent use, except that Scan must not
// overlap Release.
type Log struct {
	dir          directory
	segmentBytes int64

	// The locks are taken in the order in which they are declared.

	// upkeep admits one of Prepare, Release, DropSpares and Close. Write never takes it.
	upkeep sync.Mutex

	// writing guards buffer and sealed. Changing current or end takes it and mu.
	writing sync.Mutex
	buffer  []byte
	sealed  bool

	// rotating is held while the next segment is given its number, and while
	// the log moves to it. Changing next or end.segment takes it and mu.
	rotating sync.Mutex

	// mu guards the rest, and is never held across I/O.
	mu            sync.Mutex
	err           error // the first failure to write, or ErrClosed
	current, next segmentFile
	end           position // everything before it is synced
	first         uint64
	finished      []int64  // bytes in each live segment before the current one
	liveBytes     int64    // the sum of finished
	writtenBytes  int64    // since Open
	typicalBytes  int64    // a running mean of the records' sizes
	spares        []uint64 // released segments that wait to be recycled
	prepareFailed bool     // since the last rotation
}

// Write appends payload as one batch, and returns once it is durable. After a
// crash the batch is there whole or not at all.
//
// After a failure to write or sync, the batch may or may not be in the log, and
// every later call fails: the kernel may have dropped the pages, so a later
// sync that succeeds would prove nothing.
func (l *Log) Write(payload []byte) error {
	_, err := l.Append(payload)
	return err
}

// Append is Write, and also returns where the batch lies.
func (l *Log) Append(payload []byte) (Batch, error) {
	if len(payload) > MaxPayloadBytes {
		return Batch{}, fmt.Errorf("%w: %d bytes, and the limit is %d", ErrTooLarge, len(payload), MaxPayloadBytes)
	}
	l.writing.Lock()
	defer l.writing.Unlock()
	length := uint32(len(payload))

	l.mu.Lock()
	err, prepared := l.err, l.next.file != nil
	l.mu.Unlock()
	if err != nil {
		return Batch{}, err
	}
	// With no segment prepared, growing this one costs less than starting one.
	needed := stamp{l.end.offset, length}.end() + trailerBytes
	full := needed > l.segmentBytes && l.end.offset > sectorBytes
	if full || prepared && needed > l.current.room {
		if err := l.rotate(); err != nil {
			return Batch{}, err
		}
	}
	at := batchAt(l.end)
	return at, l.fail(l.appendRecord(length, payload))
}

// Seal syncs a witness after the last batch, if it has none. Until then, damage
// to that batch looks like a torn write, and Open would cut it off.
func (l *Log) Seal() error {
	l.writing.Lock()
	defer l.writing.Unlock()
	return l.seal()
}

func (l *Log) seal() error {
	if _, _, err := l.bounds(); err != nil || l.sealed {
		return err
	}
	return l.fail(l.appendRecord(lengthSeal, nil))
}

// appendRecord writes and syncs one record at the end of the current segment.
func (l *Log) appendRecord(length uint32, payload []byte) error {
	s := stamp{l.end.offset, length}
	end := s.end()
	// Writing to the end of a page saves the kernel from reading that page in.
	padded := max(end, min((end+pageBytes-1)/pageBytes*pageBytes, l.current.room))
	if size := int(min(padded-s.start, maxWriteBytes)); size > len(l.buffer) {
		l.buffer = make([]byte, min(max(size, 2*len(l.buffer)), maxWriteBytes))
	}
	for at := l.end; at.offset < end; {
		offset := at.offset
		chunk := l.buffer[:min(padded-offset, int64(len(l.buffer)))]
		rest := chunk
		for ; len(rest) > 0 && at.offset < end; at.offset += sectorBytes {
			payload = l.dir.encodeSector(rest[:sectorBytes], at, s, payload)
			rest = rest[sectorBytes:]
		}
		clear(rest)
		if _, err := l.current.file.WriteAt(chunk, offset); err != nil {
			return err
		}
	}
	if err := l.current.file.Sync(); err != nil {
		return err
	}
	l.sealed = !s.isBatch()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.writtenBytes += end - s.start
	l.typicalBytes += (end - s.start - l.typicalBytes) / 16
	l.end.offset = end
	return nil
}

// fail makes err, unless it is nil, the answer to every later call.
func (l *Log) fail(err error) error {
	if err == nil {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.err = fmt.Errorf("log stopped after a failed write: %w", err)
	return l.err
}

// bounds returns the first live segment, the synced end, and why the log has
// stopped, if it has.
func (l *Log) bounds() (first uint64, end position, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.first, l.end, l.err
}

// Extent returns what is live. It never waits for the disk.
func (l *Log) Extent() Extent {
	l.mu.Lock()
	defer l.mu.Unlock()
	return Extent{First: l.first, Current: l.end.segment, Bytes: l.liveBytes + l.end.offset}
}

// BytesBefore returns the size of the live segments before one.
func (l *Log) BytesBefore(segment uint64) (bytes int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for s := l.first; s < min(segment, l.end.segment); s++ {
		bytes += l.finished[s-l.first]
	}
	return bytes
}

// OldestWithin returns the oldest live segment from which those before another take no
// more than so many bytes.
func (l *Log) OldestWithin(bytes int64, before uint64) uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	oldest := min(before, l.end.segment)
	for ; oldest > l.first && l.finished[oldest-1-l.first] <= bytes; oldest-- {
		bytes -= l.finished[oldest-1-l.first]
	}
	return oldest
}

// Close seals the log and closes its files. A log that has failed writes nothing
// more, and returns that failure.
func (l *Log) Close() error {
	l.upkeep.Lock()
	defer l.upkeep.Unlock()
	l.writing.Lock()
	defer l.writing.Unlock()
	err := l.seal()
	if errors.Is(err, ErrClosed) {
		return err
	}
	if err == nil {
		// A witness in another file outlives the loss of a segment's whole tail.
		err = l.dir.writeManifest(header{segment: l.first, synced: l.end})
	}
	l.mu.Lock()
	l.err = ErrClosed
	l.mu.Unlock()
	return errors.Join(err, l.current.close(), l.next.close())
}
