// Package export writes and reads the stream in which a shard's snapshot leaves its cluster:
//
//	"RHEX", version (1 byte)
//	chunk: a wire.ExportHeader
//	chunks: what the state machine's snapshot wrote
//	a chunk of no bytes
//	the SHA-256 hash of all the above
//
// A chunk is its length, in four bytes with the most significant first, and then its bytes.
package export

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash"
	"io"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

const (
	magic   = "RHEX"
	version = 1

	chunkBytes     = 64 << 10
	maxHeaderBytes = 1 << 20
)

// Write writes a whole export, whose snapshot comes from a function. After an error the
// stream lacks its end, so no reader accepts it.
func Write(w io.Writer, header *wire.ExportHeader, snapshot func(io.Writer) error) error {
	encoded, err := proto.Marshal(header)
	if err != nil {
		return err
	}
	sum := sha256.New()
	chunks := chunkWriter{io.MultiWriter(w, sum)}
	if _, err := chunks.w.Write(append([]byte(magic), version)); err != nil {
		return err
	}
	if err := chunks.put(encoded); err != nil {
		return err
	}
	buffered := bufio.NewWriterSize(chunks, chunkBytes)
	if err := snapshot(buffered); err != nil {
		return err
	}
	if err := buffered.Flush(); err != nil {
		return err
	}
	if err := chunks.put(nil); err != nil {
		return err
	}
	_, err = w.Write(sum.Sum(nil))
	return err
}

type chunkWriter struct{ w io.Writer }

func (c chunkWriter) put(p []byte) error {
	_, err := c.w.Write(binary.BigEndian.AppendUint32(nil, uint32(len(p))))
	if err == nil && len(p) > 0 {
		_, err = c.w.Write(p)
	}
	return err
}

func (c chunkWriter) Write(p []byte) (n int, err error) {
	for n < len(p) {
		size := min(len(p)-n, chunkBytes)
		if err := c.put(p[n : n+size]); err != nil {
			return n, err
		}
		n += size
	}
	return n, nil
}

// A Reader gives the snapshot in an export. It gives io.EOF only once the hash has matched
// and the stream has ended. Until then neither the header nor the bytes can be trusted.
type Reader struct {
	Header *wire.ExportHeader

	in   io.Reader
	sum  hash.Hash
	left uint32 // of the present chunk
	err  error
}

// NewReader reads an export's header. Faults of the format are a [shard.ErrBadExport].
func NewReader(in io.Reader) (*Reader, error) {
	r := &Reader{Header: new(wire.ExportHeader), in: in, sum: sha256.New()}
	var start [len(magic) + 1]byte
	switch err := r.fill(start[:]); {
	case err != nil:
		return nil, err
	case string(start[:len(magic)]) != magic:
		return nil, bad("it does not begin with %q", magic)
	case start[len(magic)] != version:
		return nil, bad("it has format %d, and this release reads %d", start[len(magic)], version)
	}
	size, err := r.chunkLength(maxHeaderBytes)
	if err != nil {
		return nil, err
	}
	encoded := make([]byte, size)
	if err := r.fill(encoded); err != nil {
		return nil, err
	}
	if proto.Unmarshal(encoded, r.Header) != nil {
		return nil, bad("its header is damaged")
	}
	return r, nil
}

func bad(format string, args ...any) error {
	return fmt.Errorf("%w: %s", shard.ErrBadExport, fmt.Sprintf(format, args...))
}

func (r *Reader) fill(p []byte) error {
	_, err := io.ReadFull(r.in, p)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return bad("it is cut short")
	}
	r.sum.Write(p)
	return err
}

func (r *Reader) chunkLength(limit uint32) (uint32, error) {
	var b [4]byte
	if err := r.fill(b[:]); err != nil {
		return 0, err
	}
	size := binary.BigEndian.Uint32(b[:])
	if size > limit {
		return 0, bad("the length of a chunk is damaged")
	}
	return size, nil
}

func (r *Reader) Read(p []byte) (int, error) {
	if r.err == nil && r.left == 0 {
		if r.left, r.err = r.chunkLength(chunkBytes); r.err == nil && r.left == 0 {
			r.err = r.finish()
		}
	}
	if r.err != nil {
		return 0, r.err
	}
	p = p[:min(len(p), int(r.left))]
	if r.err = r.fill(p); r.err != nil {
		return 0, r.err
	}
	r.left -= uint32(len(p))
	return len(p), nil
}

// finish returns io.EOF if the stream ends as it should.
func (r *Reader) finish() error {
	want, got := r.sum.Sum(nil), make([]byte, sha256.Size)
	if err := r.fill(got); err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return bad("its checksum does not match")
	}
	if _, err := io.ReadFull(r.in, got[:1]); err != nil {
		return err
	}
	return bad("bytes follow its end")
}
