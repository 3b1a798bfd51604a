package kv

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/base/backoff"
	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/shard"
)

// Records are stored by slot, so listing them in order takes a seek for each slot. From
// level 2, each replica therefore also keeps an index of its keys in plain order. The
// index is local: it is in no snapshot, and changes no answer.
//
// An entry is written in the same batch as its record, so every entry is right from
// the moment that building begins. Only a missing one proves nothing until it ends.

const (
	indexLevel = 2
	levelPoll  = time.Second
	// describedBytes is the size of a value from which its entry describes it.
	// The entry of a smaller one need not change when it is overwritten.
	describedBytes = 16 << 10
	// buildKeys and buildBytes bound one step of building, which holds up the shard.
	buildKeys  = 4096
	buildBytes = 4 << 20
	// indexCacheShare is how many times larger the block cache is than the entryCache.
	indexCacheShare = 8
	// shardPrefixBytes is the length of a prefix and a shard's ID.
	shardPrefixBytes = 9
)

// An indexEntry of a large value has the record's expiry, version and size. That of a
// small one has no version, and only promises that the key does not expire earlier.
type indexEntry struct {
	expires int64
	version uint64
	size    int
}

func (e indexEntry) describes() bool { return e.version != 0 }

func (e indexEntry) appendTo(b []byte) []byte {
	switch {
	case e.describes():
		return appendNumbers(b, uint64(e.expires), e.version, uint64(e.size))
	case e.expires != 0:
		return appendNumbers(b, uint64(e.expires))
	}
	return b
}

func decodeIndexEntry(b []byte) (e indexEntry, err error) {
	d := newDecoder(b)
	if d.More() {
		e.expires = d.time()
	}
	if d.More() {
		e.version, e.size = d.Uint(), int(d.Uint())
	}
	return e, d.finish()
}

// indexing is what the indexes of a database share.
type indexing struct {
	// cache is nil until the database has the format that allows indexes.
	cache      atomic.Pointer[entryCache]
	cacheBytes int64
	// builds has the replicas whose index is not whole. A sweep makes each take a step.
	builds schedule
}

func (i *indexing) enable()       { i.cache.CompareAndSwap(nil, newEntryCache(i.cacheBytes)) }
func (i *indexing) enabled() bool { return i.cache.Load() != nil }

// enableIndexes raises the format first. A release that would not maintain the indexes
// therefore refuses any database that has one, since commits are only lost from the end.
func (db *DB) enableIndexes() error {
	if db.indexing.enabled() {
		return nil
	}
	if err := db.pebble.Set([]byte{prefixFormat}, []byte(formatIndexed), pebble.NoSync); err != nil {
		return err
	}
	db.indexing.enable()
	return nil
}

// buildIndexes waits for the cluster's level to allow them.
func (s *Store) buildIndexes(ctx context.Context) {
	if s.cluster.Ready(ctx) != nil {
		return
	}
	for !s.db.indexing.enabled() && s.host.Level() < indexLevel {
		if !backoff.Sleep(ctx, levelPoll) {
			return
		}
	}
	if err := s.db.enableIndexes(); err != nil {
		s.db.disk.Fail(err)
		return
	}
	s.sweep(ctx, &s.db.indexing.builds)
}

type indexPhase uint8

const (
	indexAbsent indexPhase = iota
	indexBuilding
	indexWhole
)

// A keyIndex is one replica's index.
type keyIndex struct {
	shared *indexing
	staged *staged
	id     shard.ID
	// salt tells this index's keys in the cache from those of others, and of dropped ones.
	salt uint64
	// next is the stored key at which building goes on.
	next  []byte
	phase indexPhase
	// stepDue has the next commit take a step of building.
	stepDue bool
	// scheduled reports that the replica is in shared.builds.
	scheduled bool
}

func (x *keyIndex) open(shared *indexing, s *staged, id shard.ID) error {
	*x = keyIndex{shared: shared, staged: s, id: id, salt: rand.Uint64()}
	_, err := lookUp(s.pebble, x.appendKey(nil, prefixBuild, nil), func(next []byte) error {
		if x.phase = indexWhole; len(next) > 0 {
			x.phase, x.next = indexBuilding, bytes.Clone(next)
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("reading the index of shard %d: %w", id, err)
	}
	return nil
}

func (x *keyIndex) appendKey(b []byte, prefix byte, key []byte) []byte {
	return append(binary.BigEndian.AppendUint64(append(b, prefix), uint64(x.id)), key...)
}

// bounds covers the entries of some keys.
func (x *keyIndex) bounds(keys interval) *pebble.IterOptions {
	opts := &pebble.IterOptions{LowerBound: x.appendKey(nil, prefixIndex, keys.from)}
	if opts.UpperBound = x.appendKey(nil, prefixIndex, keys.end); keys.end == nil {
		opts.UpperBound = pebbledb.PrefixEnd(opts.UpperBound)
	}
	return opts
}

// update stages what a transaction's change means for the index. That is nothing
// when one small value replaces another, and does not expire earlier.
func (x *keyIndex) update(c *change) error {
	if x.phase == indexAbsent {
		return nil
	}
	if c.version != 0 && len(c.value) < describedBytes {
		if c.stored.found && c.stored.size < describedBytes && earliest(c.indexed, c.expires) == c.indexed {
			return nil
		}
		if c.expires == 0 && x.shared.cache.Load().has(x.salt, c.key) {
			return nil
		}
	}
	return x.put(c.key, c.record)
}

// put stages the entry of a record, or deletes that of an absent key.
func (x *keyIndex) put(key []byte, r record) error {
	if x.phase == indexAbsent {
		return nil
	}
	var keyRoom [64]byte
	var valueRoom [3 * binary.MaxVarintLen64]byte
	stored, cache := x.appendKey(keyRoom[:0], prefixIndex, key), x.shared.cache.Load()
	e := indexEntry{expires: r.expires}
	switch {
	case r.version == 0:
		cache.remove(x.salt, key)
		return x.staged.delete(stored, 0)
	case len(r.value) >= describedBytes:
		cache.remove(x.salt, key)
		e.version, e.size = r.version, len(r.value)
	default:
		cache.add(x.salt, key)
	}
	return x.staged.set(stored, e.appendTo(valueRoom[:0]), nil)
}

// describe tells a key's version, expiry and size, if the index knows them. An absent
// key has the zero entry.
func (x *keyIndex) describe(key []byte) (e indexEntry, described bool, err error) {
	if x.phase == indexAbsent || x.shared.cache.Load().has(x.salt, key) {
		return e, false, nil
	}
	described = x.phase == indexWhole
	err = x.staged.get(x.appendKey(nil, prefixIndex, key), func(value []byte) (err error) {
		e, err = decodeIndexEntry(value)
		described = e.describes()
		return err
	})
	return e, described, err
}

// drop stages the deletion of the index. The next commit begins a new one.
func (x *keyIndex) drop() error {
	x.phase, x.next, x.salt = indexAbsent, nil, rand.Uint64()
	if !x.shared.enabled() {
		return nil
	}
	return errors.Join(x.staged.deleteRange(x.bounds(interval{})), x.staged.writer().Delete(x.appendKey(nil, prefixBuild, nil), nil))
}

// reset is drop for a replica that is left with no keys, so that an empty index is whole.
func (x *keyIndex) reset() error {
	if err := x.drop(); err != nil || !x.shared.enabled() {
		return err
	}
	x.phase = indexWhole
	return x.staged.set(x.appendKey(nil, prefixBuild, nil), nil, nil)
}

// advance follows each commit, when nothing is staged. It begins the index, or takes
// the step that a sweep has asked for.
func (x *keyIndex) advance(s *shardState) error {
	due := x.stepDue
	x.stepDue = false
	if x.shared.enabled() && (x.phase == indexAbsent || x.phase == indexBuilding && due) {
		if err := x.step(s.span); err != nil {
			return fmt.Errorf("building the index of shard %d: %w", x.id, err)
		}
		if x.phase != indexWhole {
			x.scheduled = false // the next step is due at once
		}
	}
	x.schedule(s)
	return nil
}

// step writes the entries of some records, together with how far it has come.
func (x *keyIndex) step(slots span) error {
	from := x.next
	x.phase, x.next = indexBuilding, nil
	err := iterate(x.staged.pebble, slots.bounds(prefixData), func(it *pebble.Iterator) error {
		keys, size := 0, 0
		for ok := it.SeekGE(from); ok; ok = it.Next() {
			if keys++; keys > buildKeys || size > buildBytes {
				x.next = bytes.Clone(it.Key())
				break
			}
			r, err := recordAt(it)
			if err == nil {
				err = x.put(it.Key()[slotKeyBytes:], r)
			}
			if err != nil {
				return err
			}
			size += len(it.Key()) + len(r.value)
		}
		return nil
	})
	if err := errors.Join(err, x.staged.set(x.appendKey(nil, prefixBuild, nil), x.next, nil)); err != nil {
		return err
	}
	if x.next == nil {
		x.phase = indexWhole
	}
	return x.staged.write()
}

// schedule leaves asleep a shard that has never had a key.
func (x *keyIndex) schedule(s *shardState) {
	wanted := x.phase != indexWhole && s.version != 0
	if wanted && !x.scheduled {
		x.shared.builds.set(x.id, time.Now().UnixMilli())
	} else if !wanted && x.scheduled {
		x.shared.builds.cancel(x.id)
	}
	x.scheduled = wanted
}
