package kv

import (
	"errors"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/shard"
)

func TestADiskThatFillsAtAnyWriteHoldsNothingUpAndLosesNothingSynced(t *testing.T) {
	for room, full := int64(0), true; full; room++ {
		disk := vfs.NewMem()
		first := openReplica(t, testDB(t, disk), 1, allSlots)
		first.do(put("k", "old"))
		first.commit()
		must(t, first.db.Close())

		var writes atomic.Int64
		filling := errorfs.Wrap(disk, errorfs.InjectorFunc(func(op errorfs.Op) error {
			if op.Kind.ReadOrWrite() == errorfs.OpIsWrite && writes.Add(1) > room {
				return syscall.ENOSPC
			}
			return nil
		}))
		synced := false
		db, err := openDB(filling, "store", Config{Logger: quiet})
		if err == nil {
			r := openReplica(t, db, 1, allSlots)
			r.do(put("k", "new"))
			if err = r.Commit(shard.Mark{Index: 2}); err == nil {
				err = r.Sync(2)
			}
			synced, err = err == nil, errors.Join(err, db.Close())
		}
		if full = writes.Load() > room; !synced && !errors.Is(err, syscall.ENOSPC) {
			t.Fatalf("with room for %d writes: %v", room, err)
		}

		if db, err = openDB(disk, "store", Config{Logger: quiet}); err != nil {
			t.Fatalf("after %d writes: %v", room, err)
		}
		if got := string(openReplica(t, db, 1, allSlots).do(on(ops.Get, "k")).Value); got != "new" && (synced || got != "old") {
			t.Fatalf("after %d writes the key holds %q, and synced is %v", room, got, synced)
		}
		must(t, db.Close())
	}
}
