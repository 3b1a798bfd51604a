package codec

import (
	"fmt"

	"github.com/rafthost/raft-host/shard"
)

// MaxItemBytes bounds an item that is sent in pieces.
const MaxItemBytes = 32 << 20

// A Piece is part of a large item: a message, request or reply, encoded as in a frame.
type Piece struct {
	Shard shard.ID
	// Item is the item's number, and Size its length.
	Item, Size, Offset uint64
	// Data aliases the frame that it was decoded from.
	Data []byte
}

// A Placeholder keeps a large item's place among the other items of its shard.
type Placeholder struct {
	Shard shard.ID
	Item  uint64
}

// AppendPlaceholder adds a placeholder to a frame.
func AppendPlaceholder(b []byte, p Placeholder) []byte {
	b, start := open(b, 8)
	return finish(appendUint(appendUint(b, 1, uint64(p.Shard)), 2, p.Item), start)
}

// AppendPiece adds a piece to a frame.
func AppendPiece(b []byte, p Piece) []byte {
	b, start := open(b, 9)
	b = appendUint(appendUint(b, 1, uint64(p.Shard)), 2, p.Item)
	b = appendUint(appendUint(b, 3, p.Size), 4, p.Offset)
	return finish(appendBytes(b, 5, p.Data), start)
}

// AppendSentBelow tells, in a frame, that no more will come of the items below a number.
func AppendSentBelow(b []byte, item uint64) []byte { return appendUint(b, 10, item) }

func (p *Placeholder) decode(b []byte) error {
	c := NewCursor(b)
	for c.More() {
		switch num, v, _ := c.field(); num {
		case 1:
			p.Shard = shard.ID(v)
		case 2:
			p.Item = v
		}
	}
	return c.Err()
}

func (p *Piece) decode(b []byte) error {
	c := NewCursor(b)
	for c.More() {
		switch num, v, b := c.field(); num {
		case 1:
			p.Shard = shard.ID(v)
		case 2:
			p.Item = v
		case 3:
			p.Size = v
		case 4:
			p.Offset = v
		case 5:
			p.Data = b
		}
	}
	if c.Err() == nil && (p.Size > MaxItemBytes || p.Offset > p.Size || uint64(len(p.Data)) > p.Size-p.Offset) {
		return fmt.Errorf("%w: %d bytes at offset %d of an item of %d", ErrMalformed, len(p.Data), p.Offset, p.Size)
	}
	return c.Err()
}
