package kv

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/router"
)

func tableBytes(t *testing.T, fs vfs.FS) (bytes int64) {
	t.Helper()
	names, err := fs.List("store")
	must(t, err)
	for _, name := range names {
		if strings.HasSuffix(name, ".sst") {
			info, err := fs.Stat(fs.PathJoin("store", name))
			must(t, err)
			bytes += info.Size()
		}
	}
	return bytes
}

func TestDeletedDataLeavesTheDiskAndSplitsNoShard(t *testing.T) {
	const keys, valueBytes = 1000, 4 << 10
	deleteUpTo := func(r *replica, end int) {
		for i := range end {
			r.do(on(ops.Delete, numbered(i)))
		}
		r.commit()
	}
	for name, remove := range map[string]func(r *replica, fs vfs.FS) *replica{
		"delete":     func(r *replica, _ vfs.FS) *replica { deleteUpTo(r, keys); return r },
		"nearly all": func(r *replica, _ vfs.FS) *replica { deleteUpTo(r, keys-keys/50); return r },
		"shrink and delete": func(r *replica, _ vfs.FS) *replica {
			r.fill(0, keys, 1, ops.Expiry{})
			deleteUpTo(r, keys)
			return r
		},
		"expire": func(r *replica, _ vfs.FS) *replica {
			r.now = 9000
			r.command([]byte{typeSweep})
			r.commit()
			return r
		},
		"flush": func(r *replica, _ vfs.FS) *replica {
			r.command(allSlots.appendTo([]byte{typeFlush}))
			r.commit()
			return r
		},
		"move away": func(r *replica, _ vfs.FS) *replica { must(r.t, r.Destroy()); return r },
		"flush and restart": func(r *replica, fs vfs.FS) *replica {
			r.command(allSlots.appendTo([]byte{typeFlush}))
			r.commit()
			must(r.t, r.db.Close())
			return openReplica(r.t, testDB(r.t, fs), 1, allSlots)
		},
		"delete and restart": func(r *replica, fs vfs.FS) *replica {
			// Pebble itself would compact a table that is mostly tombstones.
			for i := range 200 {
				r.do(put(numbered(keys+i), strings.Repeat("0", valueBytes)))
			}
			deleteUpTo(r, keys)
			must(r.t, r.db.Close())
			return openReplica(r.t, testDB(r.t, fs), 1, allSlots)
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				fs := vfs.NewMem()
				r := indexedReplica(t, fs)
				r.fill(0, keys, valueBytes, at(9000))
				must(t, r.db.disk.Flush())
				oversized := func() bool {
					r.db.splitBytes = 1 << 20
					key, err := r.db.oversized(t.Context(), host.Shard{}, router.Range{Shard: r.id})
					must(t, err)
					return key != ""
				}
				full := tableBytes(t, fs)
				if !oversized() {
					t.Fatalf("a full shard of %d bytes is not split", full)
				}
				if r = remove(r, fs); oversized() {
					t.Error("the shard is split on deleted data")
				}
				time.Sleep(2 * time.Minute)
				if left := tableBytes(t, fs); left > full/20 {
					t.Errorf("%d of %d bytes are left", left, full)
				}
			})
		})
	}
}

func TestAFewDeletionsRewriteNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := indexedReplica(t, vfs.NewMem())
		r.fill(0, 4000, 1<<10, ops.Expiry{})
		must(t, r.db.disk.Flush())
		for i := range 100 {
			r.do(on(ops.Delete, numbered(i)))
		}
		r.commit()
		before := r.pebble.Metrics()
		time.Sleep(2 * time.Minute)
		if after := r.pebble.Metrics(); after.Compact.Count != before.Compact.Count || after.Flush.Count != before.Flush.Count {
			t.Errorf("%d compactions and %d flushes", after.Compact.Count-before.Compact.Count, after.Flush.Count-before.Flush.Count)
		}
	})
}
