package msgpack

import (
	"errors"
	"fmt"
)

// maxDepth bounds the nesting of an encoded value.
const maxDepth = 1000

var (
	errTruncated = errors.New("the value is cut short")
	errTooDeep   = fmt.Errorf("the value is nested more than %d deep", maxDepth)
)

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
		return nil, errTooDeep
	}
	if len(data) == 0 || len(data) <= formatOf(data[0]).lengthBytes {
		return nil, errTruncated
	}
	f, data := readHeader(data)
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

// readHeader returns a value's format, with its length filled in, and what follows.
func readHeader(data []byte) (format, []byte) {
	f, data := formatOf(data[0]), data[1:]
	for _, b := range data[:f.lengthBytes] {
		f.length = f.length<<8 | uint64(b)
	}
	return f, data[f.lengthBytes:]
}

// skip returns what follows the first value in data, which has passed checkShape.
func skip(data []byte) []byte {
	rest, _ := skipValue(data, 0)
	return rest
}

// readName returns the name of a struct's field, and what follows it, from data
// that has passed checkShape.
func readName(data []byte) (name, rest []byte) {
	_, body := readHeader(data)
	rest = skip(data)
	return body[:len(body)-len(rest)], rest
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
