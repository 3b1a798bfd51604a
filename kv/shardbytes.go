package kv

import "github.com/rafthost/raft-host/shard"

// ShardBytes returns about how many bytes this host's replica of a shard takes on disk, if it has
// one. That includes deleted data until it is compacted, and leaves out the latest writes.
func (db *DB) ShardBytes(id shard.ID) (bytes uint64, known bool) {
	slots, held := db.slotOwners.of(id)
	if !held {
		return 0, false
	}
	err := db.disk.WhileOpen(func() (err error) {
		bytes, err = db.disk.DiskBytes(dataRegion(slots.first, slots.last).KeyRange)
		return err
	})
	return bytes, err == nil
}
