package msgpack

import (
	"encoding/binary"
	"math"
	"reflect"
	"time"
)

// The first bytes of MessagePack's formats. Where a format has several widths, the
// wider ones follow the one that is named.
const (
	codeShortMap    = 0x80
	codeShortList   = 0x90
	codeShortString = 0xa0
	codeNil         = 0xc0
	codeFalse       = 0xc2
	codeTrue        = 0xc3
	codeBytes8      = 0xc4
	codeExtension8  = 0xc7
	codeFloat32     = 0xca
	codeFloat64     = 0xcb
	codeUint8       = 0xcc
	codeInt8        = 0xd0
	codeExtension4  = 0xd6
	codeString8     = 0xd9
	codeList16      = 0xdc
	codeMap16       = 0xde

	timeExtension = 0xff
)

var bigEndian = binary.BigEndian

func appendScalar(b []byte, v reflect.Value) []byte {
	switch {
	case v.Kind() == reflect.String:
		return appendString(b, v.String())
	case v.CanInt():
		return appendInt(b, v.Int())
	case v.CanUint() && v.Uint() <= math.MaxInt8:
		return append(b, byte(v.Uint()))
	case v.CanUint():
		return appendUnsigned(b, codeUint8, v.Uint())
	case v.Kind() == reflect.Float32:
		return bigEndian.AppendUint32(append(b, codeFloat32), math.Float32bits(float32(v.Float())))
	case v.Kind() == reflect.Float64:
		return bigEndian.AppendUint64(append(b, codeFloat64), math.Float64bits(v.Float()))
	case v.Bool():
		return append(b, codeTrue)
	}
	return append(b, codeFalse)
}

func appendInt(b []byte, n int64) []byte {
	switch {
	case -32 <= n && n <= math.MaxInt8:
		return append(b, byte(n))
	case n == int64(int8(n)):
		return append(b, codeInt8, byte(n))
	case n == int64(int16(n)):
		return bigEndian.AppendUint16(append(b, codeInt8+1), uint16(n))
	case n == int64(int32(n)):
		return bigEndian.AppendUint32(append(b, codeInt8+2), uint32(n))
	}
	return bigEndian.AppendUint64(append(b, codeInt8+3), uint64(n))
}

// appendUnsigned appends a number or a length in the narrowest width of a format.
func appendUnsigned(b []byte, code8 byte, n uint64) []byte {
	switch {
	case n <= math.MaxUint8:
		return append(b, code8, byte(n))
	case n <= math.MaxUint16:
		return bigEndian.AppendUint16(append(b, code8+1), uint16(n))
	case n <= math.MaxUint32:
		return bigEndian.AppendUint32(append(b, code8+2), uint32(n))
	}
	return bigEndian.AppendUint64(append(b, code8+3), n)
}

func appendString(b []byte, s string) []byte {
	if len(s) < 32 {
		return append(append(b, codeShortString|byte(len(s))), s...)
	}
	return append(appendUnsigned(b, codeString8, uint64(len(s))), s...)
}

func appendBytes(b, data []byte) []byte {
	return append(appendUnsigned(b, codeBytes8, uint64(len(data))), data...)
}

// appendCount begins a list or a map.
func appendCount(b []byte, shortCode, code16 byte, n int) []byte {
	switch {
	case n < 16:
		return append(b, shortCode|byte(n))
	case n <= math.MaxUint16:
		return bigEndian.AppendUint16(append(b, code16), uint16(n))
	}
	return bigEndian.AppendUint32(append(b, code16+1), uint32(n))
}

// appendTime appends MessagePack's timestamp, of 4, 8 or 12 bytes.
func appendTime(b []byte, t time.Time) []byte {
	seconds, nanos := uint64(t.Unix()), uint64(t.Nanosecond())
	switch {
	case seconds>>32 == 0 && nanos == 0:
		return bigEndian.AppendUint32(append(b, codeExtension4, timeExtension), uint32(seconds))
	case seconds>>34 == 0:
		return bigEndian.AppendUint64(append(b, codeExtension4+1, timeExtension), nanos<<34|seconds)
	}
	return bigEndian.AppendUint64(bigEndian.AppendUint32(append(b, codeExtension8, 12, timeExtension), uint32(nanos)), seconds)
}
