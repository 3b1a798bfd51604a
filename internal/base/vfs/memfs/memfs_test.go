package memfs_test

import (
	"bytes"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// sectors gives each letter a sector of its own.
func sectors(letters string) (b []byte) {
	for _, letter := range []byte(letters) {
		b = append(b, bytes.Repeat([]byte{letter}, memfs.SectorBytes)...)
	}
	return b
}

// describe lists the files, with the first byte of each of their sectors.
func describe(t *testing.T, m *memfs.FS) string {
	t.Helper()
	names, err := m.List(".")
	check(t, err)
	for i, name := range names {
		data, err := vfs.ReadFile(m, name)
		check(t, err)
		names[i] += "="
		for sector := range slices.Chunk(data, memfs.SectorBytes) {
			names[i] += string(rune(max(sector[0], '0')))
		}
	}
	return strings.Join(names, " ")
}

func TestWhatACrashMayLeave(t *testing.T) {
	write := func(f vfs.File, letters string, sector int64) error {
		_, err := f.WriteAt(sectors(letters), sector*memfs.SectorBytes)
		return err
	}
	for _, c := range []struct {
		name    string
		change  func(m *memfs.FS, f vfs.File) error
		visible string
		left    []string
	}{
		{"overwrite", func(_ *memfs.FS, f vfs.File) error { return write(f, "xy", 0) },
			"f=xy", []string{"f=ab", "f=ay", "f=xb", "f=xy"}},
		{"append", func(_ *memfs.FS, f vfs.File) error { return write(f, "c", 2) },
			"f=abc", []string{"f=ab", "f=ab0", "f=abc"}},
		{"truncate", func(_ *memfs.FS, f vfs.File) error { return f.Truncate(memfs.SectorBytes) },
			"f=a", []string{"f=a", "f=ab"}},
		{"sync", func(_ *memfs.FS, f vfs.File) error { return errors.Join(write(f, "yz", 1), f.Sync()) },
			"f=ayz", []string{"f=ayz"}},
		{"failed sync", func(m *memfs.FS, f vfs.File) error {
			m.FailAt(2, syscall.EIO)
			if write(f, "x", 0) != nil || f.Sync() == nil {
				return errors.New("the wrong operation failed")
			}
			return errors.Join(write(f, "y", 1), f.Sync())
		}, "f=xy", []string{"f=ay"}},
		{"rename, then reuse the name", func(m *memfs.FS, _ vfs.File) error {
			err := m.Rename("f", "g")
			_, createErr := m.Create("f")
			return errors.Join(err, createErr)
		}, "f= g=ab", []string{"f= g=ab", "f=ab", "g=ab"}},
		{"remove", func(m *memfs.FS, _ vfs.File) error { return m.Remove("f") }, "", []string{"", "f=ab"}},
		{"synced remove", func(m *memfs.FS, _ vfs.File) error { return errors.Join(m.Remove("f"), m.SyncDir(".")) },
			"", []string{""}},
	} {
		t.Run(c.name, func(t *testing.T) {
			crash := func(seed uint64) string {
				m := memfs.New()
				check(t, vfs.WriteAtomic(m, "f", sectors("ab")))
				f, err := m.Open("f")
				check(t, err)
				check(t, c.change(m, f))
				m.Kill()
				if got := describe(t, m); got != c.visible || f.Sync() == nil {
					t.Fatalf("a kill left %q, want %q and no open file", got, c.visible)
				}
				m.Crash(rand.New(rand.NewPCG(seed, 0)))
				return describe(t, m)
			}
			seen := map[string]bool{}
			for seed := range uint64(200) {
				left := crash(seed)
				if again := crash(seed); again != left {
					t.Fatalf("seed %d left %q and then %q", seed, left, again)
				}
				seen[left] = true
			}
			if got := slices.Sorted(maps.Keys(seen)); !slices.Equal(got, c.left) {
				t.Errorf("crashes left %q, want %q", got, c.left)
			}
		})
	}
}

func TestPowerCutHaltsEverythingUntilRestart(t *testing.T) {
	m := memfs.New()
	m.FailAt(2, memfs.ErrPowerCut)
	check(t, m.MkdirAll("a"))
	for range 2 {
		if err := m.MkdirAll("b"); !errors.Is(err, memfs.ErrPowerCut) {
			t.Fatalf("MkdirAll: %v", err)
		}
	}
	m.Kill()
	if names, err := m.List("."); !slices.Equal(names, []string{"a"}) {
		t.Errorf("List gave %q, %v", names, err)
	}
}

func TestFullDiskStoresWhatFits(t *testing.T) {
	m := memfs.New()
	m.SetCapacity(10)
	f, err := m.Create("f")
	check(t, err)
	if n, err := f.WriteAt(make([]byte, 12), 0); n != 10 || !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("WriteAt gave %d, %v", n, err)
	}
	_, err = f.WriteAt(make([]byte, 10), 0)
	check(t, err)
}
