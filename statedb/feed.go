package statedb

import (
	"bytes"
	"cmp"
	"fmt"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/multishard"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// An event waits in its Tx until the command has succeeded.
type event struct {
	key   string
	value []byte
}

// Emit records an event for the watchers of a key, if the command succeeds. It copies the value,
// which counts towards what the command writes, and with the key may have up to 8 MiB. See package
// [feed]. In a key space, the key must be the shard's own.
func (tx *Tx) Emit(key string, value []byte) {
	size := len(key) + len(value)
	tx.bytes += size + changeOverheadBytes
	if tx.guard != nil { // so that a key's events are in the order of their commands
		tx.fail(tx.guard(multishard.Lock{Key: firstPart(key), Write: true}))
	}
	switch {
	case !tx.contains(key):
		tx.fail(router.ErrWrongRange)
	case size > maxEventBytes:
		tx.fail(fmt.Errorf("%w: an event has %d bytes, and the limit is 8 MiB", ErrTooLarge, size))
	case tx.checkSize() && (tx.written != nil || tx.history != nil && tx.history.Recording()): // a watch may begin before a prepared command commits
		tx.events = append(tx.events, event{key, bytes.Clone(value)})
	}
}

var _ shard.Emitter = (*replica)(nil)

func (r *replica) Feed() shard.Feed { return r }

func (r *replica) ApplyFeed(command []byte, at shard.Stamp) (bool, error) {
	h := cmp.Or(r.history, new(pebbledb.History))
	if !h.Apply(command, at) {
		return false, nil
	}
	r.history = h
	return true, nil
}

func (r *replica) QueryFeed(query []byte) ([]byte, error) {
	if err := r.usable(); err != nil {
		return nil, err
	}
	read := pebbledb.ReadHistory(r.db.disk.Pebble, shardKey(prefixHistory, r.info.ID))
	return cmp.Or(r.history, new(pebbledb.History)).Query(query, feed.State{Generation: r.generation}, read)
}

func (r *replica) TakeFeed(wanted bool) []byte {
	if r.history == nil {
		return nil
	}
	return r.history.Take(wanted, feed.State{Generation: r.generation})
}

// loadHistory leaves it nil for a shard that was never watched.
func (r *replica) loadHistory() error {
	r.history = nil
	_, err := pebbledb.LookUp(r.db.disk.Pebble, shardKey(prefixHistory, r.info.ID), r.decodeHistory)
	return err
}

func (r *replica) decodeHistory(encoded []byte) error {
	r.history = new(pebbledb.History)
	return r.history.Load(encoded)
}

func (b *batch) stageHistory(id shard.ID, h *pebbledb.History) error {
	if h == nil {
		return nil
	}
	prefix := shardKey(prefixHistory, id)
	return cmp.Or(h.Stage(b.disk, b.Batch, &b.deleted, prefix), b.Set(prefix, h.Append(nil), nil))
}

func (r *replica) splitHistory(child shard.ID, e extent) error {
	if r.history == nil || !r.history.Recording() {
		return nil
	}
	return r.stage().stageHistory(child, &pebbledb.History{Log: r.history.Split(router.Range{Shard: child, Start: e.Start, End: e.End})})
}

func (s snapshot) writeHistory(pair func(key, value []byte) error) error {
	if s.history == nil {
		return nil
	}
	if err := pair([]byte(historyTable), s.history.Append(nil)); err != nil {
		return err
	}
	return s.history.WritePieces(s.Snapshot, shardKey(prefixHistory, s.id), []byte(historyTable), pair)
}

// restoreHistory takes a pair of a snapshot whose key followed historyTable.
func (r *replica) restoreHistory(b *batch, key, value []byte) error {
	switch {
	case len(key) == 0:
		return r.decodeHistory(value)
	case len(key) != 8 || r.history == nil:
		return pebbledb.ErrMalformed
	}
	return b.Set(append(shardKey(prefixHistory, r.info.ID), key...), value, nil)
}
