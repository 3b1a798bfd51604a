// Package feedfmt encodes a shard's history of events, and the messages that carry it.
//
// A history is one stream of bytes, which only grows at its end and shrinks at its start.
// It begins with a check, and goes on with records:
//
//	kind:1, key and value (each after its length as a uvarint), check:4
//
// The check is a hash of the command that emitted the record. So four bytes show whether a
// position is one of this history, and where a command's records end.
package feedfmt

import (
	"encoding/binary"

	"github.com/rafthost/raft-host/internal/base/cursor"
)

// CheckBytes is the size of a check.
const CheckBytes = 4

// A Position is the end of a record, or the start of a history.
type Position struct {
	Offset uint64
	Check  uint32
}

// A Kind says what a record is.
type Kind byte

// The kinds of record.
const (
	// Keyed is an event about one key, and ForAll one that every watcher gets.
	Keyed Kind = iota
	ForAll
	// Split hands keys to a child, whose history starts at the record's end. The key is the
	// child's first. The value is its ID, as a uvarint, and the end of its keys.
	Split
	// Skip stands in a page for records that were left out. The value is their size, as a
	// uvarint, and the check is that of the last.
	Skip
)

// A Record is a decoded record, whose bytes are part of the input.
type Record struct {
	Kind       Kind
	Key, Value []byte
	End        Position
}

// AppendRecord appends a record whose value is in two parts.
func AppendRecord(b []byte, kind Kind, key, head, tail []byte, check uint32) []byte {
	b = appendBytes(append(b, byte(kind)), key)
	b = binary.AppendUvarint(b, uint64(len(head)+len(tail)))
	return AppendCheck(append(append(b, head...), tail...), check)
}

// AppendCheck appends a check.
func AppendCheck(b []byte, check uint32) []byte { return binary.LittleEndian.AppendUint32(b, check) }

// CheckAt returns the check that b begins with.
func CheckAt(b []byte) uint32 { return binary.LittleEndian.Uint32(b) }

// NextRecord decodes the record that data begins with, and that starts at an offset of its
// history. The size is zero unless data holds a whole record.
func NextRecord(data []byte, offset uint64) (r Record, size int) {
	c := cursor.New(data)
	r.Kind, r.Key, r.Value = Kind(c.Uint()), c.Bytes(), c.Bytes()
	check := c.Take(CheckBytes)
	if c.Err() != nil {
		return Record{}, 0
	}
	size = len(data) - len(c.Unread())
	r.End = Position{offset + uint64(size), CheckAt(check)}
	if r.Kind == Skip {
		skipped, _ := binary.Uvarint(r.Value)
		r.End.Offset = offset + skipped
	}
	return r, size
}

// Child returns the child of a [Split], and the end of its keys.
func (r *Record) Child() (id uint64, end []byte) {
	c := cursor.New(r.Value)
	return c.Uint(), c.Rest()
}

// InRange reports whether a key is from one bound up to another. An empty end is no bound.
func InRange(key []byte, from, end string) bool {
	return string(key) >= from && (end == "" || string(key) < end)
}

func appendBytes(b, data []byte) []byte {
	return append(binary.AppendUvarint(b, uint64(len(data))), data...)
}
