// Package packing turns a struct's fields into few bytes and back. One function lists the
// fields for both directions, so the two cannot disagree. The bytes never leave the process.
package packing

import "encoding/binary"

// A Coder either packs the fields that it is given, or unpacks into them.
type Coder struct {
	bytes     []byte
	unpacking bool
}

// Packer returns a coder that appends to b.
func Packer(b []byte) *Coder { return &Coder{bytes: b} }

// Unpacker returns a coder that reads what a packer wrote.
func Unpacker(b []byte) *Coder { return &Coder{bytes: b, unpacking: true} }

// Unpacking reports whether the coder is an unpacker.
func (c *Coder) Unpacking() bool { return c.unpacking }

// Packed returns what a packer has written.
func (c *Coder) Packed() []byte { return c.bytes }

type integer interface {
	~int | ~int64 | ~uint8 | ~uint32 | ~uint64
}

// Integers codes some integers.
func Integers[T integer](c *Coder, fields ...*T) {
	for _, f := range fields {
		if c.unpacking {
			v, n := binary.Uvarint(c.bytes)
			*f, c.bytes = T(v), c.bytes[n:]
		} else {
			c.bytes = binary.AppendUvarint(c.bytes, uint64(*f))
		}
	}
}

// Flags codes up to 64 booleans.
func Flags(c *Coder, fields ...*bool) {
	var bits uint64
	for i, f := range fields {
		if *f {
			bits |= 1 << i
		}
	}
	Integers(c, &bits)
	for i, f := range fields {
		*f = bits>>i&1 != 0
	}
}

// Bytes codes a slice of bytes. An empty one is unpacked as nil, and any other as a copy.
func Bytes(c *Coder, field *[]byte) {
	n := len(*field)
	if Integers(c, &n); c.unpacking {
		*field, c.bytes = append([]byte(nil), c.bytes[:n]...), c.bytes[n:]
	} else {
		c.bytes = append(c.bytes, *field...)
	}
}

// Length codes the length of a slice, whose elements must follow. Unpacking makes the slice.
func Length[T any](c *Coder, field *[]T) {
	n := len(*field)
	if Integers(c, &n); n != len(*field) {
		*field = make([]T, n)
	}
}
