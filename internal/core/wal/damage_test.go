package wal

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
)

// pendingWrite is a log's files before and after its last Write.
type pendingWrite struct {
	files         image
	name          string
	before, after []byte
	start, end    int
	synced        [][]byte
}

// newPendingWrite writes last into a recycled segment.
func newPendingWrite(t *testing.T, last func(*Log) []byte) pendingWrite {
	t.Helper()
	fs := memfs.New()
	l, _ := open(t, fs)
	writeUntil(t, l, 4)
	check(t, l.Release(4))
	writeUntil(t, l, 6)
	w := pendingWrite{name: segmentName(6), start: int(l.end.offset)}
	check(t, l.Scan(collect(&w.synced)))
	w.before = capture(t, fs)[w.name]
	write(t, l, last(l))
	w.files, w.end = capture(t, fs), int(l.end.offset)
	w.after = w.files[w.name]
	return w
}

// wantCut checks that the log opens without the last batch, and carries on.
func (w pendingWrite) wantCut(t *testing.T, torn []byte) {
	t.Helper()
	fs := w.files.with(w.name, torn).mount(t)
	l, got := open(t, fs)
	wantBatches(t, got, w.synced)
	write(t, l, payload(7, 10))
	fs.Kill()
	_, got = open(t, fs)
	wantBatches(t, got, append(slices.Clone(w.synced), payload(7, 10)))
}

func TestF22TailCutAtEachByteIsDropped(t *testing.T) {
	w := newPendingWrite(t, func(*Log) []byte { return payload(99, 2*bodyBytes) })
	for cut := w.start; cut < w.end; cut++ {
		w.wantCut(t, w.after[:cut])
		w.wantCut(t, slices.Concat(w.after[:cut], w.before[cut:]))
	}
}

func TestF22TailMissingAnySectorsIsDropped(t *testing.T) {
	const sectors = 6
	// The payload is sectors that would be valid later records, shifted so that
	// each lines up with its place in the file.
	w := newPendingWrite(t, func(l *Log) []byte {
		var forged []byte
		for i := range int64(sectors) {
			sector, at := make([]byte, sectorBytes), position{l.end.segment, l.end.offset + i*sectorBytes}
			l.dir.encodeSector(sector, at, stamp{at.offset, 1}, []byte{1})
			forged = append(forged, sector...)
		}
		return forged[stampBytes:][:sectors*bodyBytes]
	})
	for kept := range 1<<sectors - 1 {
		torn := bytes.Clone(w.before)
		for i := range sectors {
			if at := w.start + i*sectorBytes; kept>>i&1 == 1 {
				copy(torn[at:], w.after[at:at+sectorBytes])
			}
		}
		w.wantCut(t, torn)
	}
}

func TestF22TornHeaderOfAnUnusedSegmentIsHarmless(t *testing.T) {
	fs := memfs.New()
	l, _ := open(t, fs)
	want := writeUntil(t, l, 3)
	check(t, l.Prepare())
	files := capture(t, fs)
	next := files[segmentName(4)]
	for cut := range headerBytes {
		for _, torn := range [][]byte{next[:cut], slices.Concat(next[:cut], make([]byte, len(next)-cut))} {
			l, got := open(t, files.with(segmentName(4), torn).mount(t))
			wantBatches(t, got, want)
			writeUntil(t, l, 5)
		}
	}
}

func TestTwoTornBatchesNeverMakeAWholeOne(t *testing.T) {
	// Both batches are torn at one offset, and their payloads differ throughout.
	first, second := payload(1, 2*bodyBytes), payload(2, 2*bodyBytes)
	for seed := range 300 {
		fs, rng := memfs.New(), seeded(seed)
		var got [][]byte
		for _, b := range [][]byte{first, second} {
			var l *Log
			l, got = open(t, fs)
			fs.FailAt(2, memfs.ErrPowerCut)
			if l.Write(b) == nil {
				t.Fatal("Write outlived the power")
			}
			fs.Crash(rng)
		}
		_, after := open(t, fs)
		if len(after) > len(got) {
			got = append(got, second)
		}
		wantBatches(t, after, got)
	}
}

// sealedLog has live segments 2 to 4, and was killed once it had gone idle.
func sealedLog(tb testing.TB) (*Log, *memfs.FS) {
	tb.Helper()
	fs := memfs.New()
	l, _ := open(tb, fs)
	writeUntil(tb, l, 3)
	check(tb, l.Release(2))
	writeUntil(tb, l, 4)
	check(tb, l.Seal())
	return l, fs
}

func flipped(b []byte, at int64) []byte {
	b = bytes.Clone(b)
	b[at] ^= 0x10
	return b
}

func TestDamageToSyncedDataIsRefusedByFileAndOffset(t *testing.T) {
	l, fs := sealedLog(t)
	files := capture(t, fs)
	for i, end := range append(l.finished, l.end.offset-sectorBytes) {
		name := segmentName(l.first + uint64(i))
		for at := int64(sectorBytes); at < end; at += 37 {
			wantRefused(t, files.with(name, flipped(files[name], at)), ErrDamaged,
				fmt.Sprintf("%s at offset %d:", name, at/sectorBytes*sectorBytes))
		}
	}
	for _, name := range []string{manifestName, segmentName(2), segmentName(4)} {
		for at := range int64(headerBytes) {
			kind := ErrDamaged
			if 8 <= at && at < 12 {
				kind = ErrNewerFormat
			}
			wantRefused(t, files.with(name, flipped(files[name], at)), kind, name)
		}
	}
}

func TestMissingOrMisplacedFilesAreRefused(t *testing.T) {
	l, fs := sealedLog(t)
	files := capture(t, fs)
	for name := range files {
		wantRefused(t, files.with(name, nil), ErrDamaged, name)
		wantRefused(t, files.with(name, []byte{}), ErrDamaged, name)
	}
	wantRefused(t, image{manifestName: files[manifestName]}, ErrDamaged, segmentName(2))
	wantRefused(t, files.with(segmentName(3), files[segmentName(2)]), ErrDamaged, "really "+segmentName(2))
	wantRefused(t, files.with(segmentName(3), files[segmentName(3)][:3*sectorBytes]), ErrDamaged, segmentName(3))

	check(t, l.Close())
	files = capture(t, fs)
	wantRefused(t, files.with(segmentName(4), files[segmentName(4)][:sectorBytes]), ErrDamaged, segmentName(4))
}

func TestAnotherHostsFilesAreRefused(t *testing.T) {
	_, fs := sealedLog(t)
	files := capture(t, fs)
	other := directory{identity: 7}
	wantRefused(t, files.with(manifestName, other.encodeHeader(manifestMagic, header{segment: 2})), ErrOtherHost, manifestName)
	for segment := range uint64(6) {
		name := segmentName(segment)
		wantRefused(t, files.with(name, other.encodeHeader(segmentMagic, header{segment: segment})), ErrOtherHost, name)
	}
}

func TestScanFindsDamageInTheLastBatch(t *testing.T) {
	fs := memfs.New()
	l, _ := open(t, fs)
	write(t, l, payload(0, 10))
	f, err := fs.Open(filepath.Join(testDir, segmentName(1)))
	check(t, err)
	_, err = f.WriteAt([]byte{0xff}, sectorBytes+stampBytes)
	check(t, err)
	if err := l.Scan(discard); !errors.Is(err, ErrDamaged) {
		t.Errorf("Scan: %v", err)
	}
}

func TestOpenFailsIfAReplayedBatchIsEvictedUnsynced(t *testing.T) {
	fs := memfs.New()
	l, _ := open(t, fs)
	write(t, l, payload(0, 10))
	fs.Kill()
	evict := func(at Batch, _ []byte) error {
		segment := uint64(at.Segment)
		f, err := fs.Open(l.dir.segmentFile(segment))
		check(t, err)
		_, err = f.WriteAt(zeros[:sectorBytes], sectorBytes)
		return err
	}
	if _, err := Open(fs, testDir, testOptions, evict); err == nil {
		t.Fatal("Open vouched for a batch that is not on disk")
	}
	_, got := open(t, fs)
	wantBatches(t, got, nil)
}

// FuzzOpen overwrites part of one file, and with restamp mends the checksums so
// that the reader meets stamps that no writer makes.
func FuzzOpen(f *testing.F) {
	l, fs := sealedLog(f)
	var written [][]byte
	check(f, l.Scan(collect(&written)))
	files := capture(f, fs)
	f.Add(uint8(0), uint16(20), []byte{3}, false, false)
	f.Add(uint8(1), uint16(700), []byte("damage"), false, true)
	f.Add(uint8(2), uint16(sectorBytes+12), []byte{0, 0, 0, 0x40}, true, false)
	f.Add(uint8(3), uint16(sectorBytes+12), []byte{0xfe, 0xff, 0xff, 0xff}, true, false)
	f.Fuzz(func(t *testing.T, file uint8, offset uint16, patch []byte, restamp, truncate bool) {
		segment, name := uint64(file%4)+1, manifestName
		if segment > 1 {
			name = segmentName(segment)
		}
		data := bytes.Clone(files[name])
		at := int(offset) % len(data)
		at += copy(data[at:], patch)
		for i := sectorBytes; restamp && i < len(data); i += sectorBytes {
			sum := l.dir.checksum(data[i:i+sectorBytes], position{segment, int64(i)})
			binary.LittleEndian.PutUint32(data[i:], sum)
		}
		if truncate {
			data = data[:at]
		}
		changed := files.with(name, data)
		fs := changed.mount(t)
		var got [][]byte
		l, err := Open(fs, testDir, testOptions, collect(&got))
		if err != nil {
			kind := ErrDamaged
			if errors.Is(err, ErrNewerFormat) {
				kind = ErrNewerFormat
			}
			wantRefused(t, changed, kind, testDir)
			return
		}
		if !restamp {
			// Only the last segment's batch can go unnoticed, along with its seal.
			wantBatches(t, got, written[:max(len(got), len(written)-1)])
		}
		write(t, l, patch)
		check(t, l.Close())
		_, again := open(t, fs)
		wantBatches(t, again, append(got, patch))
	})
}
