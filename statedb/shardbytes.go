package statedb

import (
	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/shard"
)

// ShardBytes returns about how many bytes this host's replica of a shard takes on disk, if the
// database has one. That includes deleted data until it is compacted, and leaves out the latest writes.
func (db *DB) ShardBytes(id shard.ID) (bytes uint64, known bool) {
	err := db.disk.WhileOpen(func() (err error) {
		l := location{prefix: string(shardKey(prefixOwn, id))}
		if h := db.owners.of(id); h != nil {
			l, known = location{string(spaceKey(h.kind)), h.extent}, true
		} else if _, known, err = readRecord(db.disk.Pebble, id); !known || err != nil {
			return err
		}
		bytes, err = db.diskBytes(l)
		return err
	})
	return bytes, known && err == nil
}

func (db *DB) diskBytes(l location) (size uint64, _ error) {
	err := l.eachRange(db.disk.Pebble, func(r pebbledb.KeyRange) error {
		part, err := db.disk.DiskBytes(r)
		size += part
		return err
	})
	return size, err
}
