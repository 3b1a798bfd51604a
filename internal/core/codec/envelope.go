package codec

import (
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// An Envelope is a frame whose messages, requests and replies are still encoded. The one
// goroutine that reads from a peer only sorts them, and the workers decode them.
// Everything in it aliases the input.
type Envelope struct {
	Header
	Beat    Beat
	HasBeat bool
	Items   []Item
	Pieces  []Piece
	// SentBelow is as in a [Frame].
	SentBelow uint64
}

// An Item is a message, a request, a reply or a placeholder.
type Item struct {
	Shard shard.ID
	Kind  ItemKind
	// Number is the large item that a placeholder stands for.
	Number uint64
	// Encoded is a frame that holds only this item.
	Encoded []byte
}

// An ItemKind says what an item is, as far as its place in the order of its shard's items depends on that.
type ItemKind uint8

// The kinds of item.
const (
	ItemOther ItemKind = iota
	ItemRequest
	// ItemAnswer is a follower's answer to an append.
	ItemAnswer
	ItemPlaceholder
)

// keptItems is the largest array of items that an envelope keeps for the next frame.
const keptItems = 1 << 12

// Reset empties the envelope, so that it keeps nothing alive.
func (e *Envelope) Reset() {
	if cap(e.Items) > keptItems {
		e.Items = nil
	}
	clear(e.Items)
	clear(e.Pieces)
	*e = Envelope{Items: e.Items[:0], Pieces: e.Pieces[:0]}
}

// Open replaces e with a frame. It reuses e's slices.
func (e *Envelope) Open(frame []byte) error {
	e.Reset()
	c := NewCursor(frame)
	for room := MaxFrameItems; c.More(); room-- {
		rest := c.Unread()
		switch num, v, b := c.field(); num {
		case 1:
			e.Epoch = v
		case 2:
			e.ToEpoch = v
		case 3:
			e.Sequence = v
		case 4:
			e.HasBeat = true
			c.Fail(e.Beat.decode(b))
		case 5, 6, 7, 8:
			e.Items = append(e.Items, outlineItem(num, b, rest[:len(rest)-len(c.Unread())]))
		case 9:
			e.Pieces = append(e.Pieces, Piece{})
			c.Fail(e.Pieces[len(e.Pieces)-1].decode(b))
		case 10:
			e.SentBelow = v
		}
		if room <= 0 {
			c.Fail(errCrowded)
		}
	}
	return c.Err()
}

// outlineItem reads the first two fields, since every release writes an item's fields in order.
func outlineItem(field protowire.Number, fields, encoded []byte) Item {
	item, c := Item{Encoded: encoded}, NewCursor(fields)
	if num, v, _ := c.field(); num == 1 {
		item.Shard = shard.ID(v)
	}
	switch field {
	case 5:
		if num, kind, _ := c.field(); num == 2 && (kind == uint64(raft.MsgAccept) || kind == uint64(raft.MsgReject)) {
			item.Kind = ItemAnswer
		}
	case 6:
		item.Kind = ItemRequest
	case 8:
		_, item.Number, _ = c.field()
		item.Kind = ItemPlaceholder
	}
	return item
}
