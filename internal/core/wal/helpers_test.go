package wal

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
)

const testDir = "log"

var (
	testOptions = Options{SegmentBytes: 8 << 10, Identity: 0x1122334455667788}
	errDisk     = errors.New("disk failed")
)

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func seeded(seed int) *rand.Rand { return rand.New(rand.NewPCG(uint64(seed), 0)) }

// payload returns size bytes that depend on id.
func payload(id, size int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(1 + (id*31+i)%251)
	}
	return b
}

func collect(batches *[][]byte) func(Batch, []byte) error {
	return func(_ Batch, b []byte) error {
		*batches = append(*batches, bytes.Clone(b))
		return nil
	}
}

func discard(Batch, []byte) error { return nil }

func open(tb testing.TB, fs vfs.FS) (*Log, [][]byte) {
	tb.Helper()
	var batches [][]byte
	l, err := Open(fs, testDir, testOptions, collect(&batches))
	check(tb, err)
	return l, batches
}

func write(tb testing.TB, l *Log, batches ...[]byte) {
	tb.Helper()
	for _, b := range batches {
		check(tb, l.Write(b))
	}
}

// writeUntil writes to l, preparing segments, until it has reached a segment.
func writeUntil(tb testing.TB, l *Log, segment uint64) (batches [][]byte) {
	tb.Helper()
	for l.Extent().Current < segment {
		if l.NeedsPrepare() {
			check(tb, l.Prepare())
		}
		b := payload(len(batches), 900)
		write(tb, l, b)
		batches = append(batches, b)
	}
	return batches
}

func wantBatches(tb testing.TB, got, want [][]byte) {
	tb.Helper()
	if !slices.EqualFunc(got, want, bytes.Equal) {
		tb.Fatalf("got %d batches, which differ from the %d wanted", len(got), len(want))
	}
}

// image is the contents of a log's directory, by base name.
type image map[string][]byte

func capture(tb testing.TB, fs vfs.FS) image {
	tb.Helper()
	names, err := fs.List(testDir)
	check(tb, err)
	files := image{}
	for _, name := range names {
		files[name], err = vfs.ReadFile(fs, filepath.Join(testDir, name))
		check(tb, err)
	}
	return files
}

// with returns a copy in which one file has other contents, or is gone if nil.
func (files image) with(name string, data []byte) image {
	files = maps.Clone(files)
	files[name] = data
	if data == nil {
		delete(files, name)
	}
	return files
}

func (files image) mount(tb testing.TB) *memfs.FS {
	tb.Helper()
	fs := memfs.New()
	check(tb, fs.MkdirAll(testDir))
	for name, data := range files {
		check(tb, vfs.WriteAtomic(fs, filepath.Join(testDir, name), data))
	}
	return fs
}

// wantRefused checks that Open fails with kind, says text, and touches nothing.
func wantRefused(tb testing.TB, files image, kind error, text string) {
	tb.Helper()
	fs := files.mount(tb)
	_, err := Open(fs, testDir, testOptions, discard)
	if !errors.Is(err, kind) || !bytes.Contains(fmt.Append(nil, err), []byte(text)) {
		tb.Fatalf("Open: %v; want %q with %q", err, kind, text)
	}
	if !maps.EqualFunc(capture(tb, fs), files, bytes.Equal) {
		tb.Fatalf("Open changed the files that it refused with: %v", err)
	}
	if n := fs.OpenFiles(); n != 0 {
		tb.Fatalf("Open left %d files open", n)
	}
}
