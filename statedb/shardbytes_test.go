package statedb

import (
	"crypto/rand"
	"errors"
	"testing"

	"github.com/rafthost/raft-host/internal/base/vfs/memfs"
	"github.com/rafthost/raft-host/shard"
)

func TestShardBytesCountsOnlyTheShardsOwnValues(t *testing.T) {
	db, sizes := testDB(t, memfs.New()), map[shard.ID]uint64{}
	for info, size := range map[*shard.Info]uint64{&wholeSpace: 100_000, {ID: 7, Kind: "own"}: 400_000} {
		noise := make([]byte, size)
		rand.Read(noise)
		d := drive(t, db, *info)
		must(t, errors.Join(d.put(1, string(noise), "key"), d.Sync(1)))
		sizes[info.ID] = 3 * size // put writes to three tables
	}
	for id, want := range sizes {
		if got, known := db.ShardBytes(id); !known || got < want || got > want*5/4 {
			t.Errorf("shard %d takes %d bytes (known: %v), want about %d", id, got, known, want)
		}
	}
	if _, known := db.ShardBytes(8); known {
		t.Error("a shard that is not here has a size")
	}
	must(t, db.Close())
	for id := range sizes {
		if _, known := db.ShardBytes(id); known {
			t.Errorf("shard %d has a size after the database is closed", id)
		}
	}
}
