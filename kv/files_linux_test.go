package kv

import (
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2"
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
	db, err := OpenDB(t.TempDir(), Config{})
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	key := func(i int) []byte { return appendDataKey(nil, i, []byte("k")) }
	for i := range tables { // tables that do not overlap are never merged
		if err := db.pebble.Set(key(i), nil, pebble.NoSync); err != nil {
			t.Fatal(err)
		}
		if err := db.flush(); err != nil {
			t.Fatal(err)
		}
	}
	if n := db.pebble.Metrics().Total().TablesCount; n < tables {
		t.Fatalf("there are only %d tables", n)
	}
	for i := range tables {
		if found, err := lookUp(db.pebble, key(i), func([]byte) error { return nil }); !found || err != nil {
			t.Fatalf("table %d: found %v: %v", i, found, err)
		}
	}
}
