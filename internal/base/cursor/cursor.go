// Package cursor reads hand-written binary formats without copying.
package cursor

import (
	"encoding/binary"
	"errors"
)

// ErrMalformed means that the input is cut short, or holds a bad varint.
var ErrMalformed = errors.New("malformed data")

// A Cursor reads varints and byte strings. After the first error it gives zeros.
type Cursor struct {
	rest []byte
	err  error
}

// New returns a cursor at the start of b.
func New(b []byte) Cursor { return Cursor{rest: b} }

// More reports whether there is anything left to read.
func (c *Cursor) More() bool { return len(c.rest) > 0 }

// Unread returns what is left, without reading it.
func (c *Cursor) Unread() []byte { return c.rest }

// Err returns the first error.
func (c *Cursor) Err() error { return c.err }

// Fail records err, unless it is nil or there is an earlier one.
func (c *Cursor) Fail(err error) {
	if c.err == nil && err != nil {
		c.rest, c.err = nil, err
	}
}

// Uint reads a varint.
func (c *Cursor) Uint() uint64 {
	if len(c.rest) > 0 && c.rest[0] < 0x80 {
		v := c.rest[0]
		c.rest = c.rest[1:]
		return uint64(v)
	}
	v, n := binary.Uvarint(c.rest)
	if n <= 0 {
		c.Fail(ErrMalformed)
		return 0
	}
	c.rest = c.rest[n:]
	return v
}

// Fixed reads eight bytes, little-endian.
func (c *Cursor) Fixed() uint64 {
	if b := c.Take(8); b != nil {
		return binary.LittleEndian.Uint64(b)
	}
	return 0
}

// Bytes reads a varint length and that many bytes, which alias the input.
func (c *Cursor) Bytes() []byte { return c.Take(c.Uint()) }

// Take reads n bytes, which alias the input.
func (c *Cursor) Take(n uint64) []byte {
	if n > uint64(len(c.rest)) {
		c.Fail(ErrMalformed)
		return nil
	}
	b := c.rest[:n:n]
	c.rest = c.rest[n:]
	return b
}

// Rest reads all that is left.
func (c *Cursor) Rest() []byte { return c.Take(uint64(len(c.rest))) }
