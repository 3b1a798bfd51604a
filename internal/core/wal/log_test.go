package wal

import (
	"errors"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
)

func TestBatchesOfAnySizeReadBack(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, fs := range []vfs.FS{vfs.OS, memfs.New()} {
		var want [][]byte
		for i, size := range []int{0, 1, bodyBytes - 1, bodyBytes, bodyBytes + 1, 20_000, 0, maxWriteBytes + 7, 3} {
			l, got := open(t, fs)
			wantBatches(t, got, want)
			if i%2 == 0 {
				check(t, l.Prepare())
			}
			want = append(want, payload(i, size))
			write(t, l, want[i])
			got = nil
			check(t, l.Scan(collect(&got)))
			wantBatches(t, got, want)
			check(t, l.Close())
		}
	}
}

func TestRefusalsLeaveTheLogUsable(t *testing.T) {
	fs := memfs.New()
	if _, err := Open(fs, testDir, Options{SegmentBytes: -1}, discard); err == nil {
		t.Error("Open took a negative segment size")
	}
	l, _ := open(t, fs)
	if err := l.Write(make([]byte, MaxPayloadBytes+1)); !errors.Is(err, ErrTooLarge) {
		t.Errorf("Write: %v", err)
	}
	write(t, l, payload(0, 1))
	check(t, l.Prepare())
	check(t, l.Close())
	for _, err := range []error{l.Write(nil), l.Seal(), l.Prepare(), l.Release(9), l.Scan(discard), l.Close()} {
		if !errors.Is(err, ErrClosed) {
			t.Errorf("after Close: %v", err)
		}
	}
	if _, err := Open(fs, testDir, testOptions, func(Batch, []byte) error { return errDisk }); !errors.Is(err, errDisk) {
		t.Errorf("Open with a failing replay: %v", err)
	}
	if n := fs.OpenFiles(); n != 0 {
		t.Errorf("%d files are still open", n)
	}
}

func TestWriteIsOneWriteAndOneSyncWithNoAllocation(t *testing.T) {
	fs := memfs.New()
	l, err := Open(fs, testDir, Options{}, discard)
	check(t, err)
	check(t, l.Prepare())
	b := payload(0, 1000)
	write(t, l, b)
	used := fs.Used()
	if used > 1<<20 {
		t.Errorf("an almost empty log takes %d bytes", used)
	}
	if allocs := testing.AllocsPerRun(50, func() { write(t, l, b) }); allocs != 0 {
		t.Errorf("Write allocates %v times", allocs)
	}
	var ops []memfs.OpKind
	fs.SetHook(func(op memfs.Op) error {
		ops = append(ops, op.Kind)
		return nil
	})
	write(t, l, b)
	check(t, l.Seal())
	check(t, l.Seal())
	if want := []memfs.OpKind{memfs.OpWrite, memfs.OpSync, memfs.OpWrite, memfs.OpSync}; !slices.Equal(ops, want) {
		t.Errorf("a write and two seals did %v, want %v", ops, want)
	}
	if fs.Used() != used {
		t.Error("writing to a prepared segment grew it")
	}
}

func TestNothingIsZeroFilledWhileBatchesAreLarge(t *testing.T) {
	l, err := Open(memfs.New(), testDir, Options{}, discard)
	check(t, err)
	for _, size := range []int{100, 2 * largeBatchBytes, 100} {
		write(t, l, slices.Repeat([][]byte{payload(0, size)}, 32)...)
		if got, want := l.NeedsPrepare(), size < largeBatchBytes; got != want {
			t.Errorf("after batches of %d bytes, NeedsPrepare is %v", size, got)
		}
	}
}

func TestReleaseBoundsDiskUseAndRecyclesFiles(t *testing.T) {
	fs := memfs.New()
	l, _ := open(t, fs)
	writeUntil(t, l, 20)
	check(t, l.Release(99))
	fs.SetHook(func(op memfs.Op) error {
		if op.Kind == memfs.OpCreate && filepath.Base(op.Name) != manifestName+".tmp" {
			t.Errorf("created %s with spares at hand", op.Name)
		}
		return nil
	})
	for segment := uint64(21); segment < 60; segment++ {
		writeUntil(t, l, segment)
		check(t, l.Release(segment))
		if used, limit := fs.Used(), (maxSpares+3)*testOptions.SegmentBytes; used > limit {
			t.Fatalf("the log takes %d bytes, want at most %d", used, limit)
		}
	}
	fs.SetHook(nil)
	want := Extent{First: 59, Current: 59, Bytes: 3 * sectorBytes}
	if got := l.Extent(); got != want {
		t.Errorf("Extent is %+v, want %+v", got, want)
	}
	// The rest of the recycled segment is full of sectors that were once valid.
	fs.Crash(seeded(0))
	if _, got := open(t, fs); len(got) != 1 {
		t.Errorf("replayed %d batches, want 1", len(got))
	}
}

func TestWriteDoesNotWaitForPrepare(t *testing.T) {
	fs := memfs.New()
	l, _ := open(t, fs)
	stalled, resume, done := make(chan struct{}), make(chan struct{}), make(chan error)
	stall := sync.OnceFunc(func() {
		close(stalled)
		<-resume
	})
	fs.SetHook(func(op memfs.Op) error {
		if op.Kind == memfs.OpSync && filepath.Base(op.Name) == fillingName {
			stall()
		}
		return nil
	})
	go func() { done <- l.Prepare() }()
	<-stalled
	want := slices.Repeat([][]byte{payload(0, 5000)}, 5)
	write(t, l, want...)
	close(resume)
	check(t, <-done)
	write(t, l, want...)
	check(t, l.Close())
	_, got := open(t, fs)
	wantBatches(t, got, slices.Concat(want, want))
}

func TestUpkeepRunsBesideWrite(t *testing.T) {
	fs := memfs.New()
	l, _ := open(t, fs)
	var want [][]byte
	for i := range 2000 {
		want = append(want, payload(i, i%1500))
	}
	var wg sync.WaitGroup
	written := make(chan struct{}, 1)
	wg.Go(func() {
		for range written {
			if err := errors.Join(l.Prepare(), l.Scan(discard), l.Release(max(l.Extent().Current, 3)-2), l.Seal()); err != nil {
				t.Error(err)
			}
		}
	})
	for i, b := range want {
		write(t, l, b)
		if i%3 == 0 {
			written <- struct{}{}
		}
	}
	close(written)
	wg.Wait()
	check(t, l.Close())
	extent := l.Extent()
	l, got := open(t, fs)
	if len(got) == 0 || len(got) == len(want) || l.Extent() != extent {
		t.Fatalf("replayed %d batches in %+v, having closed at %+v", len(got), l.Extent(), extent)
	}
	wantBatches(t, got, want[len(want)-len(got):])
}
