package memfs_test

import (
	"slices"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs"
	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
)

func TestDurableHasOnlyWhatWasSynced(t *testing.T) {
	m := memfs.New()
	check(t, vfs.WriteAtomic(m, "/kept", []byte("old")))
	f, err := m.Open("/kept")
	check(t, err)
	_, err = f.WriteAt([]byte("newer"), 0)
	check(t, err)
	_, err = m.Create("/unsynced")
	check(t, err)

	durable := m.Durable()
	check(t, f.Sync())
	names, err := durable.List("/")
	check(t, err)
	data, err := vfs.ReadFile(durable, "/kept")
	check(t, err)
	if !slices.Equal(names, []string{"kept"}) || string(data) != "old" {
		t.Errorf("the copy has the files %q, and %q in the first", names, data)
	}
}
