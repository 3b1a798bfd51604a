package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// makeDataDir refuses a file system in memory, on which a sync costs nothing.
func makeDataDir(parent string) (string, error) {
	parent, err := filepath.Abs(parent)
	if err != nil {
		return "", err
	}
	var fs unix.Statfs_t
	if err := unix.Statfs(parent, &fs); err != nil {
		return "", fmt.Errorf("%s: %w", parent, err)
	}
	if fs.Type == unix.TMPFS_MAGIC {
		return "", fmt.Errorf("%s is in memory: give --dir a directory on a disk", parent)
	}
	return os.MkdirTemp(parent, ".data-")
}

// fresh calls fn with an empty directory, and with none of the garbage of what ran before.
func (e *env) fresh(fn func(dir string) error) error {
	dir, err := os.MkdirTemp(e.dir, "")
	if err != nil {
		return err
	}
	debug.FreeOSMemory()
	err = errors.Join(fn(dir), os.RemoveAll(dir))
	// The deletion must not be charged to the next run's syncs.
	return errors.Join(err, syncDir(e.dir))
}

func syncDir(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

// cpuTime is the processor time that this process has used.
func cpuTime() time.Duration {
	var u syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &u) // It fails only for bad arguments.
	return time.Duration(u.Utime.Nano() + u.Stime.Nano())
}

func allocations() uint64 {
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return m.Mallocs
}

// liveHeap is the bytes that the latest collection found in use.
func liveHeap() int64 {
	sample := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(sample)
	return int64(sample[0].Value.Uint64())
}

// collectedHeap collects twice, which empties pools too, and returns liveHeap.
func collectedHeap() int64 {
	runtime.GC()
	debug.FreeOSMemory()
	return liveHeap()
}

// diskBytes is the space that a directory's files take.
func diskBytes(dir string) (n int64, err error) {
	err = filepath.Walk(dir, func(_ string, info os.FileInfo, err error) error {
		if err == nil {
			n += info.Sys().(*syscall.Stat_t).Blocks * 512
		} else if !errors.Is(err, os.ErrNotExist) {
			return err
		}
		return nil
	})
	return n, err
}

// freeAddrs returns loopback addresses on which nothing listens.
func freeAddrs(n int) ([]string, error) {
	addrs := make([]string, n)
	for i := range addrs {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		defer l.Close()
		addrs[i] = l.Addr().String()
	}
	return addrs, nil
}

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// patience bounds every wait for something that should come soon.
const patience = 5 * time.Minute

// until repeats check until it passes, and otherwise returns its last error.
func until(ctx context.Context, every time.Duration, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		err := check()
		if err == nil {
			return nil
		}
		if pause(ctx, every) != nil {
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		}
	}
}
