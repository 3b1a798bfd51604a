package kv

import (
	"context"

	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/shard"
)

const (
	// A read runs in line with its shard's writes only if it has room for at most
	// 1<<shortRoom bytes of reply, and its request is at most shortQueryBytes.
	shortRoom       = 18
	shortQueryBytes = 32 << 10
)

var _ shard.Viewer = (*machine)(nil)

func (v view) isShort() bool { return v.room != 0 && v.room <= shortRoom }

// IsLong sends scans, counts, and reads of many keys or of large values to a view.
func (m *machine) IsLong(query []byte) bool {
	d := newDecoder(query)
	kind := d.byte()
	if kind == typeProgress || multishard.IsRequest(query) {
		return false
	}
	return kind != typeTxn || !d.view().isShort() || len(query) > shortQueryBytes
}

// A readView is a copy of a machine that reads from a snapshot of the database.
type readView struct{ machine machine }

func (m *machine) View() (shard.View, error) {
	if err := m.db.Err(); err != nil {
		return nil, err
	}
	v := &readView{machine{db: m.db, id: m.id, shardState: m.shardState, keyIndex: m.keyIndex, frozenLocks: m.participant.Freeze()}}
	v.machine.frozen = m.pebble.NewSnapshot()
	v.machine.keyIndex.staged = &v.machine.staged
	return v, nil
}

// Query runs to its end, since each query of the store is bounded.
func (v *readView) Query(_ context.Context, query []byte) ([]byte, error) {
	return v.machine.Query(query)
}

func (v *readView) Close() error { return v.machine.frozen.Close() }
