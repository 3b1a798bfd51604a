package wal

import (
	"errors"
	"fmt"
	"io"
	"io/fs"

	"github.com/rafthost/raft-host/internal/base/vfs"
)

const readBytes = 256 << 10

// Scan calls fn, in order, for each live batch that was synced before Scan
// began. The payload is valid only during the call. An error from fn ends the
// scan and is returned.
func (l *Log) Scan(fn func(at Batch, payload []byte) error) error {
	first, end, err := l.bounds()
	if err != nil {
		return err
	}
	r := reader{dir: l.dir}
	for segment := first; segment <= end.segment; segment++ {
		err := r.within(segment, func() error {
			if segment == end.segment {
				r.limit = min(r.limit, end.offset)
			}
			found, err := r.readSegment(fn)
			if err == nil && !found.linked() && (position{segment, found.end}).before(end) {
				return r.damaged(found.stopped, "a synced batch is cut short or fails its checksum")
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// reader reads one segment at a time. It holds no more than its window and the
// largest batch.
type reader struct {
	dir     directory
	segment uint64
	name    string
	file    vfs.File
	limit   int64 // it reads nothing from here on

	window   []byte
	windowAt int64
	payload  []byte
}

// within runs fn with the reader on a segment.
func (r *reader) within(segment uint64, fn func() error) error {
	r.segment, r.name, r.window = segment, r.dir.segmentFile(segment), r.window[:0]
	f, err := r.dir.fs.Open(r.name)
	if errors.Is(err, fs.ErrNotExist) {
		return r.damaged(0, "this live segment is missing")
	} else if err != nil {
		return err
	}
	defer f.Close()
	size, err := f.Size()
	if err != nil {
		return err
	}
	r.file, r.limit = f, size/sectorBytes*sectorBytes
	return fn()
}

func (r *reader) damaged(offset int64, reason string) error { return damaged(r.name, offset, reason) }

// sector returns the stamp and body of the sector at offset. The body is nil if
// there is no valid sector there.
func (r *reader) sector(offset int64) (stamp, []byte, error) {
	if offset >= r.limit {
		return stamp{}, nil, nil
	}
	if offset < r.windowAt || offset >= r.windowAt+int64(len(r.window)) {
		size := int(min(r.limit-offset, readBytes))
		if size > cap(r.window) {
			r.window = make([]byte, size)
		}
		r.window, r.windowAt = r.window[:size], offset
		if err := readFull(r.file, r.window, offset); err != nil {
			return stamp{}, nil, fmt.Errorf("read %s at offset %d: %w", r.name, offset, err)
		}
	}
	sector := r.window[offset-r.windowAt:][:sectorBytes]
	s, ok := r.dir.decodeSector(sector, position{r.segment, offset})
	if !ok {
		return stamp{}, nil, nil
	}
	return s, sector[stampBytes:], nil
}

func readFull(f io.ReaderAt, b []byte, offset int64) error {
	if n, err := f.ReadAt(b, offset); n < len(b) {
		return err
	}
	return nil
}

// contents describes the whole records at the start of a segment.
type contents struct {
	last    stamp // of the last of them, or zero if there are none
	end     int64 // just past the last of them
	stopped int64 // the first sector after them that is not as it should be
}

func (c contents) linked() bool { return c.last.length == lengthLink }

// readSegment calls fn for each batch, up to a link or to the first record that
// is not whole.
func (r *reader) readSegment(fn func(at Batch, payload []byte) error) (contents, error) {
	h, err := r.dir.readHeader(r.file, r.name, segmentMagic)
	if err != nil {
		return contents{}, err
	}
	if h.segment != r.segment {
		return contents{}, r.damaged(0, "the file is really "+segmentName(h.segment))
	}
	found := contents{end: sectorBytes}
	var record stamp
	for found.stopped = found.end; !found.linked(); found.stopped += sectorBytes {
		s, body, err := r.sector(found.stopped)
		if found.stopped == found.end {
			record, r.payload = s, r.payload[:0]
			// The claimed length is trusted no further than the file's size.
			if body != nil && s.isBatch() && s.end() <= r.limit && int(s.length) > cap(r.payload) {
				r.payload = make([]byte, 0, s.end()-s.start)
			}
		}
		if err != nil || body == nil || s != record || s.start != found.end || s.end() > r.limit {
			return found, err
		}
		if s.isBatch() {
			r.payload = append(r.payload, body[:min(bodyBytes, int(s.length)-len(r.payload))]...)
		}
		if found.stopped+sectorBytes < s.end() {
			continue
		}
		found.last, found.end = s, s.end()
		if s.isBatch() {
			if err := fn(batchAt(position{r.segment, s.start}), r.payload); err != nil {
				return found, err
			}
		}
	}
	return found, nil
}

// hasRecordAfter reports whether any sector belongs to a record that starts
// after offset, which proves that the record at offset was synced.
func (r *reader) hasRecordAfter(offset int64) (bool, error) {
	for at := offset + sectorBytes; at < r.limit; at += sectorBytes {
		s, body, err := r.sector(at)
		if err != nil {
			return false, err
		}
		if body != nil && s.start > offset {
			return true, nil
		}
	}
	return false, nil
}
