package statedb

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/internal/base/cursor"
	"github.com/rafthost/raft-host/internal/pebbledb"
	"github.com/rafthost/raft-host/shard"
)

// The database's keys. Numbers in keys are big-endian, and in values uvarints. A string
// follows its length, unless it ends the key or is a table's name.
//
//	'F'                             format
//	'H' shard:8                     the state of its history of events, if it was ever watched
//	'H' shard:8 end:8               the piece of that history that ends at an offset
//	'M' shard:8 slot:4              the host's mark
//	'N' shard:8 table 0x00 key      a value of a shard that has its keys to itself
//	'R' kind table 0x00 key         a value of a key space
//	'S' shard:8                     record
//	'T' shard:8 name                a pair of the shard's multishard.Participant
//
// A key space's values are not under their shard, so that it can be split without
// copying. The prefixes are capitals so that no key is also one of package kv's.
//
// The name of an application's table is stored after the byte tableOfApplication. Every
// other first byte is kept for the library's own tables, which snapshots, splits and
// Destroy already treat as they do the application's.
const (
	prefixFormat  = 'F'
	prefixHistory = 'H'
	prefixMark    = 'M'
	prefixOwn     = 'N'
	prefixSpace   = 'R'
	prefixRecord  = 'S'

	prefixParticipant = 'T'

	format             = "1"
	tableOfApplication = "a"
	tableEnd           = "\x00"
	// tableOfParticipant holds those pairs in a snapshot.
	tableOfParticipant = "t" + tableEnd
)

func shardKey(prefix byte, id shard.ID) []byte {
	return binary.BigEndian.AppendUint64(append(make([]byte, 0, 16), prefix), uint64(id))
}

func spaceKey(kind string) []byte { return appendString([]byte{prefixSpace}, kind) }

func appendCount(b []byte, n int) []byte { return binary.AppendUvarint(b, uint64(n)) }

func appendString(b []byte, s string) []byte {
	return append(appendCount(b, len(s)), s...)
}

func under(prefix []byte) pebbledb.KeyRange {
	return pebbledb.KeyRange{Start: string(prefix), End: string(pebbledb.PrefixEnd(prefix))}
}

// storedRange returns where some keys of a table lie. The prefix ends with tableEnd.
func storedRange(prefix string, keys Range) pebbledb.KeyRange {
	if keys.End == "" {
		return pebbledb.KeyRange{Start: prefix + keys.Start, End: under([]byte(prefix)).End}
	}
	return pebbledb.KeyRange{Start: prefix + keys.Start, End: prefix + keys.End}
}

// garbageLayout has one counter for each prefix, since nothing is known of how the
// application's keys are spread.
func garbageLayout() pebbledb.Layout {
	prefixes := []byte{prefixHistory, prefixMark, prefixOwn, prefixSpace, prefixRecord}
	layout := pebbledb.Layout{
		Counter: func(key []byte) (int, bool) {
			i := bytes.IndexByte(prefixes, key[0])
			return i, i >= 0
		},
		LastCounter: func(r pebbledb.KeyRange) int { return bytes.IndexByte(prefixes, r.Start[0]) },
	}
	for i, prefix := range prefixes {
		layout.Regions = append(layout.Regions, pebbledb.Region{KeyRange: under([]byte{prefix}), First: i, Last: i})
	}
	return layout
}

// An extent is the keys that one generation of a shard owns. That of a shard outside any
// key space is zero, which is every key, and is encoded as nothing.
type extent struct {
	Range
	generation uint64
}

func (e extent) inSpace() bool { return e.generation != 0 }

func (e extent) appendTo(b []byte) []byte {
	if !e.inSpace() {
		return b
	}
	return binary.AppendUvarint(appendString(appendString(b, e.Start), e.End), e.generation)
}

func decodeExtent(b []byte) (e extent, err error) {
	if len(b) == 0 {
		return e, nil
	}
	c := cursor.New(b)
	e = extent{Range{string(c.Bytes()), string(c.Bytes())}, c.Uint()}
	if c.Err() != nil || c.More() || !e.inSpace() || e.isEmpty() {
		return e, pebbledb.ErrMalformed
	}
	return e, nil
}

// A phase says what a replica's stored values are.
type phase uint8

const (
	// phaseCommitted values are the state at the record's index.
	phaseCommitted phase = iota
	// phaseRestoring values are some part of a snapshot.
	phaseRestoring
	// phaseInherited values were left by the shard's parent, and its replica has yet to commit.
	phaseInherited
)

// A record describes a replica's stored state: phase, index, kind and extent. The index
// is zero unless it is committed, and the kind is empty outside a key space.
type record struct {
	phase phase
	index uint64
	kind  string
	extent
}

func (r record) encode() []byte {
	return r.appendTo(appendString(binary.AppendUvarint(append(make([]byte, 0, 64), byte(r.phase)), r.index), r.kind))
}

func decodeRecord(b []byte) (r record, err error) {
	c := cursor.New(b)
	p := c.Uint()
	r = record{phase: phase(p), index: c.Uint(), kind: string(c.Bytes())}
	if c.Err() != nil || p > uint64(phaseInherited) {
		return r, pebbledb.ErrMalformed
	}
	r.extent, err = decodeExtent(c.Rest())
	return r, err
}

func readRecord(from pebble.Reader, id shard.ID) (r record, found bool, err error) {
	found, err = pebbledb.LookUp(from, shardKey(prefixRecord, id), func(value []byte) (err error) {
		r, err = decodeRecord(value)
		return err
	})
	if err != nil {
		return r, false, fmt.Errorf("reading the record of shard %d: %w", id, err)
	}
	return r, found, nil
}

// A location is where one replica's values are stored.
type location struct {
	// prefix comes before each table's name.
	prefix string
	extent
}

// eachRange passes use, in order, the stored ranges that hold all of the location's values.
func (l location) eachRange(from pebble.Reader, use func(pebbledb.KeyRange) error) error {
	all := under([]byte(l.prefix))
	if !l.inSpace() {
		return use(all)
	}
	// There is no list of tables, so this seeks from each one to the next.
	return pebbledb.Iterate(from, all.Bounds(), func(it *pebble.Iterator) error {
		for ok := it.First(); ok; {
			name, _, _ := bytes.Cut(it.Key()[len(l.prefix):], []byte(tableEnd))
			table := l.prefix + string(name) + tableEnd
			if err := use(storedRange(table, l.Range)); err != nil {
				return err
			}
			ok = it.SeekGE(pebbledb.PrefixEnd([]byte(table)))
		}
		return nil
	})
}

// eachPair passes use every value, after its table's name and key. They are valid during the call.
func (l location) eachPair(from pebble.Reader, use func(key, value []byte) error) error {
	return l.eachRange(from, func(r pebbledb.KeyRange) error {
		return pebbledb.Iterate(from, r.Bounds(), func(it *pebble.Iterator) error {
			for ok := it.First(); ok; ok = it.Next() {
				value, err := it.ValueAndErr()
				if err == nil {
					err = use(it.Key()[len(l.prefix):], value)
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
	})
}
