package kv

import (
	"encoding/binary"
	"hash/crc32"

	"github.com/cockroachdb/pebble/v2"

	"github.com/rafthost/raft-host/kv/ops"
	"github.com/rafthost/raft-host/router"
	"github.com/rafthost/raft-host/shard"
)

// The database's keys. Numbers in keys are big-endian, and in values uvarints.
//
//	'd' slot:2 key             version, expiry, value
//	'f'                        formatPlain, or formatIndexed once 'y' and 'z' may be used
//	'h' shard:8 end:8          the piece of the shard's history of events that ends at that offset
//	's' shard:8 0x00           shardState, applied index, earliest expiry, history if it has one
//	's' shard:8 0x01 slot:4    the host's mark
//	't' shard:8 name           a pair of the shard's multishard.Participant
//	'w' slot:2 bucket:1        last version at which a key of the bucket was deleted or given an expiry
//	'x' slot:2 expiry:8 key    (empty)
//	'y' shard:8                the 'd' key at which building the shard's index goes on; empty once it is whole
//	'z' shard:8 key            indexEntry
//
// What belongs to a key is under its slot, not its shard, so that a shard can
// be split without copying. 'x' is each replica's own index, and may name
// expiries that no longer hold. 'z' is each replica's own too, and is built anew
// after a split. It comes last and has tables of its own, so that the compactions of
// writes that leave it alone do not rewrite it.
const (
	prefixData    = 'd'
	prefixFormat  = 'f'
	prefixHistory = 'h'
	prefixShard   = 's'
	prefixStamp   = 'w'
	prefixExpiry  = 'x'
	prefixBuild   = 'y'
	prefixIndex   = 'z'

	prefixParticipant = 't'

	formatPlain   = "1"
	formatIndexed = "2"
	slotKeyBytes  = 3
	stampBuckets  = 64
)

func appendSlot(b []byte, prefix byte, slot int) []byte {
	return append(b, prefix, byte(slot>>8), byte(slot))
}

func slotOf(stored []byte) int { return int(binary.BigEndian.Uint16(stored[1:])) }

func appendDataKey(b []byte, slot int, key []byte) []byte {
	return append(appendSlot(b, prefixData, slot), key...)
}

func appendStampKey(b []byte, slot int, key []byte) []byte {
	return append(appendSlot(b, prefixStamp, slot), byte(crc32.ChecksumIEEE(key)%stampBuckets))
}

func appendExpiryKey(b []byte, slot int, expires int64, key []byte) []byte {
	return append(binary.BigEndian.AppendUint64(appendSlot(b, prefixExpiry, slot), uint64(expires)), key...)
}

// The parts of a shard's own keys.
const (
	partState = iota
	partMarks
	partEnd
)

func appendShardID(b []byte, id shard.ID) []byte { return binary.BigEndian.AppendUint64(b, uint64(id)) }

func appendShardKey(b []byte, id shard.ID, part byte) []byte {
	return append(appendShardID(append(b, prefixShard), id), part)
}

// A span is a run of slots, as one generation of a shard owns them.
type span struct {
	first, last int
	generation  uint64
}

func (s span) holds(slot int) bool { return s.first <= slot && slot <= s.last }

func (s span) covers(part span) bool {
	return s.generation == part.generation && s.holds(part.first) && s.holds(part.last)
}

// keys returns the span as the router has it.
func (s span) keys() (r router.Range) {
	if s.first > 0 {
		r.Start = ops.SlotKey(s.first)
	}
	if s.last < ops.Slots-1 {
		r.End = ops.SlotKey(s.last + 1)
	}
	return r
}

func (s span) bounds(prefix byte) *pebble.IterOptions {
	return &pebble.IterOptions{LowerBound: appendSlot(nil, prefix, s.first), UpperBound: appendSlot(nil, prefix, s.last+1)}
}

func (s span) appendTo(b []byte) []byte {
	return appendNumbers(b, uint64(s.first), uint64(s.last), s.generation)
}

func (d *decoder) span() span {
	s := span{d.slot(), d.slot(), d.Uint()}
	d.require(s.first <= s.last)
	return s
}

// shardState is what a shard's replicas agree on, beside their keys.
type shardState struct {
	span
	// version is the last one given to any key.
	version uint64
	// flushed is the version of the last flush.
	flushed uint64
	// clock is the time of the last command, in Unix milliseconds. Keys that
	// expire by then do not exist, whether or not they are still stored.
	clock int64
}

func (s *shardState) appendTo(b []byte) []byte {
	return appendNumbers(s.span.appendTo(b), s.version, s.flushed, uint64(s.clock))
}

func (d *decoder) shardState() shardState {
	return shardState{d.span(), d.Uint(), d.Uint(), d.time()}
}

// A record is what a key holds. That of an absent key has version zero.
type record struct {
	version uint64
	expires int64
	value   []byte
}

func (r *record) expiredBy(time int64) bool { return r.expires != 0 && r.expires <= time }

func decodeRecord(b []byte) (record, error) {
	d := newDecoder(b)
	r := record{version: d.Uint(), expires: d.time()}
	r.value = d.Unread()
	return r, d.err()
}
