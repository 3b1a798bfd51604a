package shard

import (
	"errors"
	"fmt"
	"math"
	"sync"

	"github.com/hashicorp/go-msgpack/v2/codec"
)

// maxDepth bounds the nesting of an encoded value.
const maxDepth = 1000

// A dialect is a handle, and its coders, which are costly to make.
type dialect struct {
	handle             codec.MsgpackHandle
	encoders, decoders sync.Pool
}

// Requests and replies may have fields that this build does not know. A snapshot
// may not, since skipping one would lose state.
var lenient, strict = newDialect(false), newDialect(true)

func newDialect(refuseUnknownFields bool) *dialect {
	d := new(dialect)
	h := &d.handle
	h.WriteExt, h.Canonical, h.CheckCircularRef = true, true, true
	// By default `json` tags count too, and `json:"-"` would drop a field from the state.
	h.TypeInfos = codec.NewTypeInfos([]string{tagKey})
	h.ErrorIfNoField, h.ErrorIfNoArrayExpand = refuseUnknownFields, true
	// checkShape has vouched for lengths and depth. Growing in steps would be quadratic.
	h.MaxInitLen, h.MaxDepth = math.MaxInt32, math.MaxInt16
	d.encoders.New = func() any { return codec.NewEncoderBytes(new([]byte), h) }
	d.decoders.New = func() any { return codec.NewDecoderBytes(nil, h) }
	return d
}

// encode appends v to prefix. It refuses what decode would.
func encode(prefix []byte, v any) ([]byte, error) {
	var data []byte
	e := lenient.encoders.Get().(*codec.Encoder)
	e.ResetBytes(&data)
	err := e.Encode(v)
	if err == nil {
		lenient.encoders.Put(e)
		err = checkShape(data)
	}
	if err != nil {
		return nil, fmt.Errorf("encoding %T: %w", v, err)
	}
	if prefix == nil {
		return data, nil
	}
	return append(prefix, data...), nil
}

func decode(d *dialect, data []byte, v any) error {
	if err := checkShape(data); err != nil {
		return err
	}
	decoder := d.decoders.Get().(*codec.Decoder)
	decoder.ResetBytes(data)
	if err := decoder.Decode(v); err != nil {
		return err
	}
	d.decoders.Put(decoder)
	return nil
}

var errTruncated = errors.New("the value is cut short")

// checkShape makes sure that data is exactly one value, not too deep, and that
// every length in it is backed by bytes, before the decoder allocates by them.
func checkShape(data []byte) error {
	rest, err := skipValue(data, 0)
	if err == nil && len(rest) > 0 {
		return fmt.Errorf("%d bytes follow the value", len(rest))
	}
	return err
}

func skipValue(data []byte, depth int) ([]byte, error) {
	if depth > maxDepth {
		return nil, fmt.Errorf("the value is nested more than %d deep", maxDepth)
	}
	if len(data) == 0 {
		return nil, errTruncated
	}
	f, data := formatOf(data[0]), data[1:]
	if len(data) < f.lengthBytes {
		return nil, errTruncated
	}
	for _, b := range data[:f.lengthBytes] {
		f.length = f.length<<8 | uint64(b)
	}
	data = data[f.lengthBytes:]
	if f.valuesEach == 0 {
		if size := f.length + f.extra; size <= uint64(len(data)) {
			return data[size:], nil
		}
		return nil, errTruncated
	}
	for range f.length * f.valuesEach {
		var err error
		if data, err = skipValue(data, depth+1); err != nil {
			return nil, err
		}
	}
	return data, nil
}

// A format is what a value's first byte says of the rest. Its length is given here
// or in the next lengthBytes. It counts bytes, to which extra is added, unless the
// value is an array or a map.
type format struct {
	lengthBytes               int
	length, extra, valuesEach uint64
}

func formatOf(b byte) format {
	switch {
	case b < 0x80 || b >= 0xe0: // small integers
		return format{}
	case b < 0x90: // short maps
		return format{length: uint64(b & 0x0f), valuesEach: 2}
	case b < 0xa0: // short arrays
		return format{length: uint64(b & 0x0f), valuesEach: 1}
	case b < 0xc0: // short strings
		return format{length: uint64(b & 0x1f)}
	case b < 0xc4: // nil and booleans
		return format{}
	case b < 0xc7: // bytes
		return format{lengthBytes: 1 << (b - 0xc4)}
	case b < 0xca: // extensions
		return format{lengthBytes: 1 << (b - 0xc7), extra: 1}
	case b < 0xcc: // floats
		return format{length: 4 << (b - 0xca)}
	case b < 0xd4: // integers
		return format{length: 1 << (b & 3)}
	case b < 0xd9: // short extensions
		return format{length: 1 << (b - 0xd4), extra: 1}
	case b < 0xdc: // strings
		return format{lengthBytes: 1 << (b - 0xd9)}
	case b < 0xde: // arrays
		return format{lengthBytes: 2 << (b - 0xdc), valuesEach: 1}
	}
	return format{lengthBytes: 2 << (b - 0xde), valuesEach: 2} // maps
}
