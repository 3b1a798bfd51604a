package pebbledb

import (
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
)

// The limit is the whole process's, so this test must not be parallel.
func TestMoreTablesThanTheLimitOnOpenFilesCanBeRead(t *testing.T) {
	const files, tables = 150, 160
	var was syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &was); err != nil {
		t.Fatal(err)
	}
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: files, Max: was.Max}); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &was) }()
	db, err := Open(t.TempDir(), testConfig(vfs.Default))
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	key := func(i int) []byte { return []byte{'k', byte(i)} }
	for i := range tables { // tables that do not overlap are never merged
		if err := db.Pebble.Set(key(i), nil, pebble.NoSync); err != nil {
			t.Fatal(err)
		}
		if err := db.Flush(); err != nil {
			t.Fatal(err)
		}
	}
	if n := db.Pebble.Metrics().Total().TablesCount; n < tables {
		t.Fatalf("there are only %d tables", n)
	}
	// An open iterator keeps its table from being closed, as a full queue of tables to close does.
	for i := range tables {
		it, err := db.Pebble.NewIter(KeyRange{string(key(i)), string(key(i + 1))}.Bounds())
		if err != nil {
			t.Fatal(err)
		}
		defer it.Close()
		if !it.First() {
			t.Fatalf("table %d: %v", i, it.Error())
		}
	}
	for i := range tables {
		if found, err := LookUp(db.Pebble, key(i), func([]byte) error { return nil }); !found || err != nil {
			t.Fatalf("table %d: found %v: %v", i, found, err)
		}
	}
}
