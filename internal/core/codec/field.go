// Package codec turns frames, log records and runs of commands into bytes and back.
//
// Frames and records follow the schemas in proto/rafthost/wire. Their hot
// messages are written by hand, straight into shared buffers, and tests hold
// them to the generated code. Rare ones go through the generated code.
package codec

import (
	"encoding/binary"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/rafthost/raft-host/internal/base/cursor"
)

// ErrMalformed is the cause of every error in decoding.
var ErrMalformed = cursor.ErrMalformed

func appendUint(b []byte, num protowire.Number, v uint64) []byte {
	if v == 0 {
		return b
	}
	return binary.AppendUvarint(appendTag(b, num, protowire.VarintType), v)
}

func appendBool(b []byte, num protowire.Number, v bool) []byte {
	return appendUint(b, num, protowire.EncodeBool(v))
}

func appendFixed(b []byte, num protowire.Number, v uint64) []byte {
	return binary.LittleEndian.AppendUint64(appendTag(b, num, protowire.Fixed64Type), v)
}

func appendBytes(b []byte, num protowire.Number, v []byte) []byte {
	if len(v) == 0 {
		return b
	}
	return append(binary.AppendUvarint(appendTag(b, num, protowire.BytesType), uint64(len(v))), v...)
}

func appendTag(b []byte, num protowire.Number, t protowire.Type) []byte {
	return binary.AppendUvarint(b, protowire.EncodeTag(num, t))
}

// lengthBytes is the width of a nested message's length. Padding the varint
// lets the message be written before its size is known.
const lengthBytes = 5

// open starts a nested message, and returns where its body begins.
func open(b []byte, num protowire.Number) ([]byte, int) {
	b = append(appendTag(b, num, protowire.BytesType), 0, 0, 0, 0, 0)
	return b, len(b)
}

// finish fills in the length of the nested message whose body begins at start.
func finish(b []byte, start int) []byte {
	n, l := len(b)-start, b[start-lengthBytes:start]
	l[0], l[1], l[2], l[3], l[4] = byte(n)|0x80, byte(n>>7)|0x80, byte(n>>14)|0x80, byte(n>>21)|0x80, byte(n>>28)
	return b
}

// A Cursor also reads protobuf fields.
type Cursor struct{ cursor.Cursor }

// NewCursor returns a cursor at the start of b.
func NewCursor(b []byte) Cursor { return Cursor{cursor.New(b)} }

// AppendSized appends what Cursor.Bytes reads.
func AppendSized(b, v []byte) []byte { return append(binary.AppendUvarint(b, uint64(len(v))), v...) }

// field reads one protobuf field, whose value is a number or bytes.
func (c *Cursor) field() (num protowire.Number, v uint64, b []byte) {
	num, t := protowire.DecodeTag(c.Uint())
	switch t {
	case protowire.VarintType:
		v = c.Uint()
	case protowire.Fixed64Type:
		v = c.Fixed()
	case protowire.BytesType:
		b = c.Bytes()
	case protowire.Fixed32Type:
		c.Take(4)
	default:
		c.Fail(ErrMalformed)
	}
	return num, v, b
}
