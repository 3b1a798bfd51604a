package wal

import (
	"fmt"
	"path/filepath"
	"sync"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs"
)

// BenchmarkWrite runs the log, with its upkeep beside it, against the plainest
// durable alternative: appending to a file and syncing it.
func BenchmarkWrite(b *testing.B) {
	for _, size := range []int{100, 4 << 10, 256 << 10} {
		batch := payload(0, size)
		b.Run(fmt.Sprintf("log/%d", size), func(b *testing.B) { benchmarkLog(b, batch) })
		b.Run(fmt.Sprintf("append/%d", size), func(b *testing.B) {
			f, err := vfs.OS.Create(filepath.Join(b.TempDir(), "file"))
			check(b, err)
			b.SetBytes(int64(size))
			for offset := int64(0); b.Loop(); offset += int64(size) {
				_, err := f.WriteAt(batch, offset)
				check(b, err)
				check(b, f.Sync())
			}
			check(b, f.Close())
		})
	}
}

func benchmarkLog(b *testing.B, batch []byte) {
	b.Helper()
	l, err := Open(vfs.OS, b.TempDir(), Options{}, discard)
	check(b, err)
	var wg sync.WaitGroup
	wake := make(chan struct{})
	wg.Go(func() {
		for range wake {
			if err := l.Release(l.Extent().Current); err != nil {
				b.Error(err)
			}
			if err := l.Prepare(); err != nil {
				b.Error(err)
			}
		}
	})
	b.SetBytes(int64(len(batch)))
	b.ReportAllocs()
	for b.Loop() {
		check(b, l.Write(batch))
		if l.NeedsPrepare() {
			select {
			case wake <- struct{}{}:
			default:
			}
		}
	}
	close(wake)
	wg.Wait()
	check(b, l.Close())
}

func BenchmarkScan(b *testing.B) {
	l, err := Open(vfs.OS, b.TempDir(), Options{}, discard)
	check(b, err)
	batch := payload(0, 1<<20)
	for range 64 {
		write(b, l, batch)
	}
	b.SetBytes(64 << 20)
	for b.Loop() {
		check(b, l.Scan(discard))
	}
	check(b, l.Close())
}
