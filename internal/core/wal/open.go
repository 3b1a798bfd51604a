package wal

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/base/vfs"
)

// Open opens the log in dir, or creates one, and calls replay for each live
// batch in order. The payload is valid only during the call. What was replayed
// may be acted on once Open has succeeded: only then is all of it durable.
//
// A torn last batch is cut off. A log that is damaged, is another host's or has
// a newer format is refused and left as it was. The caller must see to it that
// only one Log has dir open.
func Open(fs vfs.FS, dir string, opts Options, replay func(at Batch, payload []byte) error) (*Log, error) {
	if opts.SegmentBytes < 0 || opts.SegmentBytes > MaxSegmentBytes {
		return nil, fmt.Errorf("log segment size %d is not between 0 and %d bytes", opts.SegmentBytes, MaxSegmentBytes)
	}
	l := &Log{
		dir:          directory{fs: fs, path: dir, identity: opts.Identity},
		segmentBytes: cmp.Or(opts.SegmentBytes, defaultSegmentBytes),
	}
	if err := l.open(replay); err != nil {
		return nil, errors.Join(err, l.current.close())
	}
	return l, nil
}

func (l *Log) open(replay func(Batch, []byte) error) error {
	if err := l.dir.fs.MkdirAll(l.dir.path); err != nil {
		return err
	}
	// After a kill, names that are about to be relied on may not be durable.
	if err := l.dir.fs.SyncDir(l.dir.path); err != nil {
		return err
	}
	names, err := l.dir.fs.List(l.dir.path)
	if err != nil {
		return err
	}
	manifest, err := l.dir.loadOrCreate(names)
	if err != nil {
		return err
	}
	tail, leftovers, err := l.inspect(manifest, names, replay)
	if err != nil {
		return err
	}

	// The log is sound, and only from here on is anything in it changed.
	for _, name := range leftovers {
		if err := l.dir.fs.Remove(l.dir.file(name)); err != nil {
			return err
		}
	}
	return l.resume(tail)
}

// inspect replays the log and checks that it is whole. It changes nothing.
func (l *Log) inspect(manifest header, names []string, replay func(Batch, []byte) error) (t tail, leftovers []string, err error) {
	l.first = manifest.segment

	r := reader{dir: l.dir}
	t, err = l.followChain(&r, replay)
	if err != nil {
		return t, nil, err
	}
	leftovers, wentOn, err := l.findLeftovers(&r, names)
	if err != nil {
		return t, nil, err
	}
	if t.witnessed || wentOn || l.end.before(manifest.synced) {
		return t, nil, damaged(l.dir.segmentFile(l.end.segment), t.stopped, "a synced batch is cut short or fails its checksum")
	}
	return t, leftovers, nil
}

// Read replays and refuses as Open does, but creates and changes nothing.
func Read(fs vfs.FS, dir string, identity uint64, replay func(at Batch, payload []byte) error) error {
	l := &Log{dir: directory{fs: fs, path: dir, identity: identity}}
	names, err := fs.List(dir)
	if err != nil {
		return err
	}
	manifest, err := l.dir.readManifest()
	if err == nil {
		_, _, err = l.inspect(manifest, names, replay)
	}
	return err
}

// loadOrCreate returns the manifest, having created the log if there is none. A
// manifest exists before any segment does, so that its loss shows.
func (d directory) loadOrCreate(names []string) (header, error) {
	if slices.Contains(names, manifestName) {
		if manifest, err := d.readManifest(); err != nil || manifest.segment != 0 {
			return manifest, err
		}
	} else {
		for _, name := range names {
			if _, ok := parseSegmentName(name); ok {
				return header{}, damaged(d.file(manifestName), 0, "the file is missing, though there are segments")
			}
		}
		if err := d.writeManifest(header{}); err != nil {
			return header{}, err
		}
	}
	if !slices.Contains(names, segmentName(1)) {
		if err := d.fill(d.file(startingName), 0); err != nil {
			return header{}, err
		}
		if err := d.install(d.file(startingName), 1); err != nil {
			return header{}, err
		}
	}
	manifest := header{segment: 1}
	return manifest, d.writeManifest(manifest)
}

// tail describes where the chain ends.
type tail struct {
	contents        // of the last segment
	witnessed bool  // a later record lies beyond the point where reading stopped
	link      stamp // the link that leads to the last segment, if that is live
}

// followChain replays the live segments, and sets the log's end.
func (l *Log) followChain(r *reader, replay func(Batch, []byte) error) (tail, error) {
	var t tail
	for segment := l.first; ; segment++ {
		err := r.within(segment, func() (err error) {
			if t.contents, err = r.readSegment(replay); err == nil && !t.linked() {
				t.witnessed, err = r.hasRecordAfter(t.end)
			}
			return err
		})
		if err != nil || !t.linked() {
			l.end = position{segment, t.end}
			return t, err
		}
		t.link = t.last
		l.finished = append(l.finished, t.end)
		l.liveBytes += t.end
	}
}

// findLeftovers returns the log's files that are outside the chain, and whether
// they show that the chain once went further.
func (l *Log) findLeftovers(r *reader, names []string) (leftovers []string, wentOn bool, err error) {
	for _, name := range names {
		if name == fillingName {
			leftovers = append(leftovers, name)
		}
		segment, ok := parseSegmentName(name)
		if !ok || l.first <= segment && segment <= l.end.segment {
			continue
		}
		leftovers = append(leftovers, name)
		err := r.within(segment, func() error {
			// A crash during recycling may tear a header, but a file that says
			// it is not ours is not ours to remove.
			if _, err := l.dir.readHeader(r.file, r.name, segmentMagic); err != nil && !errors.Is(err, ErrDamaged) {
				return err
			}
			if segment < l.first {
				return nil
			}
			// Only one segment is prepared ahead, and it is empty until linked.
			used, err := r.hasRecordAfter(0)
			wentOn = wentOn || used || segment > l.end.segment+1
			return err
		})
		if err != nil {
			return nil, false, err
		}
	}
	return leftovers, wentOn, nil
}

// resume makes the last record durable, erases what follows it, and seals it.
func (l *Log) resume(t tail) error {
	segment, last := l.end.segment, t.last
	if last == (stamp{}) {
		segment, last = segment-1, t.link
	}
	if last != (stamp{}) {
		if err := l.dir.rewrite(segment, last); err != nil {
			return err
		}
	}

	f, err := l.dir.fs.Open(l.dir.segmentFile(l.end.segment))
	if err != nil {
		return err
	}
	l.current = segmentFile{file: f, room: l.end.offset}
	// Left in place, a torn batch's sectors could combine with those of the next
	// batch that is torn at the same offset.
	if err := f.Truncate(l.end.offset); err != nil {
		return err
	}
	if err := f.Sync(); err != nil {
		return err
	}
	l.sealed = last == (stamp{}) || !last.isBatch()
	return l.seal()
}

// rewrite writes a record over itself and syncs it. A sync alone would not do:
// after one has failed, Linux keeps the pages readable but counts them clean.
func (d directory) rewrite(segment uint64, record stamp) error {
	f, err := d.fs.Open(d.segmentFile(segment))
	if err != nil {
		return err
	}
	defer f.Close()
	buffer := make([]byte, min(record.end()-record.start, readBytes))
	for offset := record.start; offset < record.end(); offset += readBytes {
		chunk := buffer[:min(record.end()-offset, readBytes)]
		if err := readFull(f, chunk, offset); err != nil {
			return err
		}
		// Such pages may also have been evicted since they were replayed.
		for i := 0; i < len(chunk); i += sectorBytes {
			at := position{segment, offset + int64(i)}
			if s, ok := d.decodeSector(chunk[i:i+sectorBytes], at); !ok || s != record {
				return fmt.Errorf("%s changed at offset %d while it was being read; open it again", d.segmentFile(segment), at.offset)
			}
		}
		if _, err := f.WriteAt(chunk, offset); err != nil {
			return err
		}
	}
	return f.Sync()
}
