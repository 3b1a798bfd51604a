package feed

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/rafthost/raft-host/internal/base/cursor"
	"github.com/rafthost/raft-host/shard"
)

var (
	// ErrCursorLost means that the events after a cursor cannot all be had: they are older than the
	// kept history, or the data has been restored or recovered since. Read the present state,
	// and watch from there.
	ErrCursorLost = errors.New("the cursor is older than the kept history, or from before a restore")
	// ErrBadCursor refuses text that is not a cursor, and the cursor of a watch on other keys.
	ErrBadCursor = errors.New("invalid cursor")
)

// A Position is a place between two events of one shard. It is the same on every replica.
type Position struct {
	// Offset rises with each event.
	Offset uint64
	// Check tells this history from another. The events of one command have the same.
	Check uint32
}

// A Place is a position in a shard.
type Place struct {
	// Shard is the shard.
	Shard shard.ID
	Position
}

// A Cursor says how far a watcher has come. Store it as text, with String and [ParseCursor].
type Cursor struct {
	// Cluster is the cluster's identity, and Scope a hash of what is watched.
	Cluster uint64
	Scope   uint32
	// Places has a position in each shard that is watched, in the order of their IDs.
	Places []Place
	// Note is the application's own. It is stored with the rest, and means nothing to the library.
	Note []byte
}

// Clone returns a copy that shares nothing.
func (c Cursor) Clone() Cursor {
	c.Places, c.Note = slices.Clone(c.Places), bytes.Clone(c.Note)
	return c
}

func (c *Cursor) find(id shard.ID) (int, bool) {
	return slices.BinarySearchFunc(c.Places, id, func(p Place, id shard.ID) int { return cmp.Compare(p.Shard, id) })
}

// Set moves the cursor to a place, such as that of an event.
func (c *Cursor) Set(p Place) {
	if i, found := c.find(p.Shard); found {
		c.Places[i] = p
	} else {
		c.Places = slices.Insert(c.Places, i, p)
	}
}

// Advance moves the cursor past a whole batch.
func (c *Cursor) Advance(b *Batch) {
	if b.Child != 0 {
		c.Set(Place{b.Child, b.End.Position})
	}
	if i, found := c.find(b.End.Shard); found && b.Last {
		c.Places = slices.Delete(c.Places, i, i+1)
	} else if found {
		c.Places[i] = b.End
	}
}

const cursorFormat = 1

// String returns the cursor in letters, digits, '-' and '_'. It grows by about 12 with each shard.
func (c Cursor) String() string {
	b := binary.LittleEndian.AppendUint64(append(make([]byte, 0, 32+12*len(c.Places)+len(c.Note)), cursorFormat), c.Cluster)
	b = binary.AppendUvarint(binary.LittleEndian.AppendUint32(b, c.Scope), uint64(len(c.Places)))
	var previous shard.ID
	for _, p := range c.Places {
		b = binary.AppendUvarint(binary.AppendUvarint(b, uint64(p.Shard-previous)), p.Offset)
		b, previous = binary.LittleEndian.AppendUint32(b, p.Check), p.Shard
	}
	b = append(b, c.Note...)
	return base64.RawURLEncoding.EncodeToString(binary.LittleEndian.AppendUint32(b, crc32.ChecksumIEEE(b)))
}

// ParseCursor is the reverse of [Cursor.String]. It gives the zero Cursor for empty text.
func ParseCursor(text string) (Cursor, error) {
	if text == "" {
		return Cursor{}, nil
	}
	b, err := base64.RawURLEncoding.DecodeString(text)
	n := len(b) - crc32.Size
	if err != nil || n < 1 || crc32.ChecksumIEEE(b[:n]) != binary.LittleEndian.Uint32(b[n:]) {
		return Cursor{}, fmt.Errorf("%w %.40q: it is not one that a watch gave, or is cut short", ErrBadCursor, text)
	} else if b[0] != cursorFormat {
		return Cursor{}, fmt.Errorf("%w: it is from a later release", ErrBadCursor)
	}
	in := cursor.New(b[1:n])
	fixed32 := func() uint32 {
		if b := in.Take(4); b != nil {
			return binary.LittleEndian.Uint32(b)
		}
		return 0
	}
	c, ordered := Cursor{Cluster: in.Fixed(), Scope: fixed32()}, true
	var previous shard.ID
	for left := in.Uint(); left > 0 && in.Err() == nil; left-- {
		p := Place{previous + shard.ID(in.Uint()), Position{in.Uint(), fixed32()}}
		c.Places, ordered, previous = append(c.Places, p), ordered && p.Shard > previous && p.Offset > 0, p.Shard
	}
	if c.Note = in.Rest(); in.Err() != nil || !ordered || len(c.Places) == 0 {
		return Cursor{}, fmt.Errorf("%w: it is malformed", ErrBadCursor)
	}
	return c, nil
}
