package feedfmt

import (
	"encoding/binary"
	"fmt"

	"github.com/rafthost/raft-host/internal/base/cursor"
)

// prefix begins the host's own commands and queries to a feed. Its first byte is not
// MessagePack, so no typed request can have it.
const prefix = "\xc1raft-host feed\x00"

// IsRequest reports whether a command or a query is for a state machine's feed.
func IsRequest(data []byte) bool {
	return len(data) >= len(prefix) && string(data[:len(prefix)]) == prefix
}

// EncodeRecordCommand returns the command that has a shard keep so many bytes of history.
func EncodeRecordCommand(limit uint64) []byte { return binary.AppendUvarint([]byte(prefix), limit) }

// DecodeRecordCommand returns zero for any other command.
func DecodeRecordCommand(data []byte) (limit uint64) {
	if IsRequest(data) {
		limit, _ = binary.Uvarint(data[len(prefix):])
	}
	return limit
}

// A Query asks for the records after a position, or with the zero position only for a Status.
type Query struct {
	After Position
	// Bytes is about how much of the history to look at.
	Bytes uint64
	// From and End leave out the Keyed records that are not [InRange].
	From, End string
}

// Encode returns the query's bytes.
func (q Query) Encode() []byte {
	b := binary.AppendUvarint(appendPosition([]byte(prefix), q.After), q.Bytes)
	return appendBytes(appendBytes(b, []byte(q.From)), []byte(q.End))
}

// DecodeQuery is the reverse of Encode.
func DecodeQuery(data []byte) (Query, error) {
	c := cursor.New(data)
	c.Take(uint64(len(prefix)))
	return Query{position(&c), c.Uint(), string(c.Bytes()), string(c.Bytes())}, c.Err()
}

// Status describes a history.
type Status struct {
	Head Position
	// Limit is the bytes that it keeps, or zero while it records nothing.
	Limit uint64
	// Renewed is the offset of its head at the latest command to record.
	Renewed uint64
	// Generation is that of the state machine's range of keys.
	Generation uint64
}

// A Page is some of a history.
type Page struct {
	Status
	// Lost reports that the position that was asked for is not in the history.
	Lost bool
	// Partial reports that the page ends among the records of one command.
	Partial bool
	// Records lie between Start and End.
	Start, End Position
	Records    []byte
}

// Encode returns the page's bytes.
func (p *Page) Encode() []byte {
	b := make([]byte, 0, len(p.Records)+96)
	b = appendPosition(appendPosition(appendPosition(b, p.Head), p.Start), p.End)
	for _, n := range [...]uint64{p.Limit, p.Renewed, p.Generation, bit(p.Lost), bit(p.Partial)} {
		b = binary.AppendUvarint(b, n)
	}
	return append(b, p.Records...)
}

// DecodePage shares the records with its input.
func DecodePage(data []byte) (p Page, err error) {
	c := cursor.New(data)
	p.Head, p.Start, p.End = position(&c), position(&c), position(&c)
	p.Limit, p.Renewed, p.Generation = c.Uint(), c.Uint(), c.Uint()
	p.Lost, p.Partial, p.Records = c.Uint() != 0, c.Uint() != 0, c.Rest()
	if c.Err() != nil {
		return Page{}, fmt.Errorf("a page of a feed: %w", c.Err())
	}
	return p, nil
}

// All yields the page's records.
func (p *Page) All(yield func(Record) bool) {
	for data, offset := p.Records, p.Start.Offset; ; {
		r, size := NextRecord(data, offset)
		if size == 0 || !yield(r) {
			return
		}
		data, offset = data[size:], r.End.Offset
	}
}

func appendPosition(b []byte, p Position) []byte {
	return binary.AppendUvarint(binary.AppendUvarint(b, p.Offset), uint64(p.Check))
}

func position(c *cursor.Cursor) Position { return Position{c.Uint(), uint32(c.Uint())} }

func bit(set bool) uint64 {
	if set {
		return 1
	}
	return 0
}
