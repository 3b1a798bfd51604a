package statedb

import (
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"sync"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// owners says which replica may touch each key of each key space. A replica holds at
// least the keys of its stored record. It gives keys up here only once that is flushed,
// so a crash cannot give them back to it after another replica has written to them.
type owners struct {
	mu      sync.Mutex
	byShard map[shard.ID]*holding
	byKind  map[string][]*holding // in order of keys
}

// A holding is the keys of one replica. When they change it is replaced.
type holding struct {
	id   shard.ID
	kind string
	extent

	sizing sizing
}

var errHeld = errors.New("another replica on this host holds some of the shard's keys")

func (o *owners) load(from pebble.Reader) error {
	o.byShard, o.byKind = map[shard.ID]*holding{}, map[string][]*holding{}
	return pebbledb.Iterate(from, under([]byte{prefixRecord}).Bounds(), func(it *pebble.Iterator) error {
		for ok := it.First(); ok; ok = it.Next() {
			r, err := decodeRecord(it.Value())
			if err != nil {
				return err
			}
			if r.inSpace() && !o.reserve(shard.ID(binary.BigEndian.Uint64(it.Key()[1:])), r.kind, r.extent) {
				return errors.New("two of its replicas have the same keys")
			}
		}
		return nil
	})
}

// of returns nil if the shard holds no keys.
func (o *owners) of(id shard.ID) *holding {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.byShard[id]
}

// reserve reports whether the shard now holds the keys. A shard's range only shrinks,
// so one that holds some never needs more.
func (o *owners) reserve(id shard.ID, kind string, e extent) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if h := o.byShard[id]; h != nil {
		return h.kind == kind && h.covers(e.Range)
	}
	all, i := o.search(kind, e.Start)
	if i > 0 && all[i-1].contains(e.Start) || i < len(all) && e.contains(all[i].Start) {
		return false
	}
	o.add(&holding{id: id, kind: kind, extent: e})
	return true
}

// assign replaces the holdings of some shards at one instant.
func (o *owners) assign(holdings ...*holding) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, h := range holdings {
		o.remove(h.id)
	}
	for _, h := range holdings {
		o.add(h)
	}
}

func (o *owners) release(id shard.ID) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.remove(id)
}

func (o *owners) ranges(kind string) (ranges []router.Range) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, h := range o.byKind[kind] {
		ranges = append(ranges, router.Range{Start: h.Start, End: h.End, Shard: h.id, Generation: h.generation})
	}
	return ranges
}

// search returns a kind's holdings, and the place of the first that starts at or after a key.
func (o *owners) search(kind, key string) (all []*holding, i int) {
	all = o.byKind[kind]
	i, _ = slices.BinarySearchFunc(all, key, func(h *holding, key string) int { return strings.Compare(h.Start, key) })
	return all, i
}

func (o *owners) add(h *holding) {
	all, i := o.search(h.kind, h.Start)
	o.byShard[h.id], o.byKind[h.kind] = h, slices.Insert(all, i, h)
}

func (o *owners) remove(id shard.ID) {
	if h := o.byShard[id]; h != nil {
		all, i := o.search(h.kind, h.Start)
		o.byKind[h.kind] = slices.Delete(all, i, i+1)
		delete(o.byShard, id)
	}
}
