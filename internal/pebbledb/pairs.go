package pebbledb

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
)

// A snapshot is a list of pairs of a key and a value, each part after its length as a
// uvarint. The first key is a magic string whose last byte is a version, and the last
// pair is empty.

const (
	streamBufferBytes = 64 << 10
	// RestoreBatchBytes is how much a restore gathers before it writes. It is under
	// the size up to which Pebble reuses a batch.
	RestoreBatchBytes = 512 << 10
)

// ErrMalformed is the error for bytes that do not have their format.
var ErrMalformed = errors.New("malformed data, or data from a newer version")

// WritePairs writes the pairs that each passes to its argument, and then the empty one.
func WritePairs(w io.Writer, each func(pair func(key, value []byte) error) error) (written int64, err error) {
	out := bufio.NewWriterSize(w, streamBufferBytes)
	var head []byte
	pair := func(key, value []byte) error {
		head = append(binary.AppendUvarint(head[:0], uint64(len(key))), key...)
		head = binary.AppendUvarint(head, uint64(len(value)))
		n, _ := out.Write(head) // the next write repeats its error
		more, err := out.Write(value)
		written += int64(n + more)
		return err
	}
	if err = each(pair); err == nil {
		err = errors.Join(pair(nil, nil), out.Flush())
	}
	return written - int64(out.Buffered()), err
}

// A PairReader reads what [WritePairs] wrote.
type PairReader struct {
	// Key and Value are the last pair that was read. Next reuses them.
	Key, Value []byte

	in               *bufio.Reader
	maxKey, maxValue uint64
}

// NewPairReader returns a reader that refuses longer keys and values than given.
func NewPairReader(r io.Reader, maxKey, maxValue uint64) *PairReader {
	return &PairReader{in: bufio.NewReaderSize(r, streamBufferBytes), maxKey: maxKey, maxValue: maxValue}
}

// Header reads the first pair, and refuses it unless its key is one of the given ones.
func (p *PairReader) Header(magics ...string) error {
	if err := p.Next(); err != nil || slices.Contains(magics, string(p.Key)) {
		return err
	}
	for _, magic := range magics {
		last := len(magic) - 1
		if len(p.Key) == len(magic) && string(p.Key[:last]) == magic[:last] && p.Key[last] > magic[last] {
			return fmt.Errorf("it has format %d, and this release reads %d", p.Key[last], magic[last])
		}
	}
	return ErrMalformed
}

// Next reads a pair.
func (p *PairReader) Next() (err error) {
	if p.Key, err = p.part(p.Key, p.maxKey); err == nil {
		p.Value, err = p.part(p.Value, p.maxValue)
	}
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}

func (p *PairReader) part(b []byte, limit uint64) ([]byte, error) {
	n, err := binary.ReadUvarint(p.in)
	if err != nil {
		return nil, err
	}
	if n > limit {
		return nil, ErrMalformed
	}
	b = slices.Grow(b[:0], int(n))[:n]
	_, err = io.ReadFull(p.in, b)
	return b, err
}

// End checks, after the empty key, that nothing follows it.
func (p *PairReader) End() error {
	_, err := p.in.ReadByte()
	if err == nil || len(p.Value) > 0 {
		return errors.New("bytes follow the end of the dump")
	} else if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
