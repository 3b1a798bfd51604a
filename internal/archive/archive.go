// Package archive writes and reads the stream that holds a backup of a whole application:
//
//	"RHBK", version (1 byte)
//	record H: the Header
//	for each shard: record S, an Entry; records D, its export; record K to keep it, or X not to
//	record E: nothing
//	the SHA-256 hash of all the above
//
// A record is its letter, its length in four bytes with the most significant first, and then
// its bytes. The Header and the Entry are JSON.
package archive

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"slices"
	"time"

	"github.com/rafthost/raft-host/router"
)

const (
	magic   = "RHBK"
	version = 1

	recordHeader, recordShard, recordData, recordKeep, recordDrop, recordEnd = 'H', 'S', 'D', 'K', 'X', 'E'

	maxRecordBytes = 1 << 20
	bufferBytes    = 64 << 10
)

// ErrDamaged is the cause of every fault in a stream.
var ErrDamaged = errors.New("the backup is damaged or incomplete")

func damaged(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrDamaged, fmt.Sprintf(format, args...))
}

// A Header says where a backup is from.
type Header struct {
	Cluster string    `json:"cluster"`
	Started time.Time `json:"started"`
}

// An Entry says what an export is of: a named shard, or a range of a key space.
type Entry struct {
	Kind       string `json:"kind"`
	Name       string `json:"name,omitempty"`
	Start      []byte `json:"start,omitempty"`
	End        []byte `json:"end,omitempty"`
	Generation uint64 `json:"generation,omitempty"`
	// Restart marks an entry with no export, which drops all those before it.
	Restart bool `json:"restart,omitempty"`
}

// Range returns the keys of an entry that has no name.
func (e Entry) Range() router.Range {
	return router.Range{Start: string(e.Start), End: string(e.End), Generation: e.Generation}
}

// A Writer writes a backup. After its first error it writes nothing more.
type Writer struct {
	out *bufio.Writer
	sum hash.Hash
	err error
}

// NewWriter begins a backup.
func NewWriter(out io.Writer, h Header) *Writer {
	w := &Writer{out: bufio.NewWriterSize(out, bufferBytes), sum: sha256.New()}
	w.put(append([]byte(magic), version))
	encoded, err := json.Marshal(h)
	w.err = errors.Join(w.err, err)
	w.record(recordHeader, encoded)
	return w
}

func (w *Writer) put(p []byte) {
	if w.err == nil {
		w.sum.Write(p)
		_, w.err = w.out.Write(p)
	}
}

func (w *Writer) record(letter byte, p []byte) {
	w.put(binary.BigEndian.AppendUint32([]byte{letter}, uint32(len(p))))
	w.put(p)
}

// Begin starts an entry, whose export is then given to Write.
func (w *Writer) Begin(e Entry) {
	encoded, _ := json.Marshal(e) // it has only strings, bytes and a number
	w.record(recordShard, encoded)
}

func (w *Writer) Write(p []byte) (int, error) {
	for data := range slices.Chunk(p, maxRecordBytes) {
		if w.record(recordData, data); w.err != nil {
			return 0, w.err
		}
	}
	return len(p), nil
}

// End ends an entry. One that is not kept counts for nothing, so its shard can be tried again.
func (w *Writer) End(keep bool) error {
	if keep {
		w.record(recordKeep, nil)
	} else {
		w.record(recordDrop, nil)
	}
	return w.err
}

// Restart drops every entry so far.
func (w *Writer) Restart() error {
	w.Begin(Entry{Restart: true})
	return w.End(false)
}

// Finish declares the backup whole.
func (w *Writer) Finish() error {
	w.record(recordEnd, nil)
	if w.put(w.sum.Sum(nil)); w.err != nil {
		return w.err
	}
	return w.out.Flush()
}

// A Reader goes through a backup's entries. Read gives the export of the present one.
type Reader struct {
	Header Header
	// Digest is the backup's hash, once Next has returned io.EOF.
	Digest []byte

	in  *bufio.Reader
	sum hash.Hash
	// dropped are the ordinals of the entries to skip, and ordinal is that of the next entry.
	dropped []int
	ordinal int
	// inEntry is set until the present entry's last record has been read, which sets kept.
	inEntry, kept bool
	buffer, data  []byte
}

// NewReader reads the start of a backup. The reader skips the entries that [Summary.Dropped] lists.
func NewReader(in io.Reader, dropped []int) (*Reader, error) {
	r := &Reader{in: bufio.NewReaderSize(in, bufferBytes), sum: sha256.New(), dropped: dropped}
	start, err := r.take(len(magic) + 1)
	switch {
	case err != nil:
		return nil, err
	case string(start[:len(magic)]) != magic:
		return nil, damaged("it does not begin with %q", magic)
	case start[len(magic)] != version:
		return nil, damaged("it has format %d, and this release reads %d", start[len(magic)], version)
	}
	letter, encoded, err := r.record()
	if err == nil && (letter != recordHeader || json.Unmarshal(encoded, &r.Header) != nil) {
		err = damaged("its header cannot be read")
	}
	return r, err
}

// take returns bytes that are valid until it is next called.
func (r *Reader) take(n int) ([]byte, error) {
	r.buffer = slices.Grow(r.buffer[:0], n)[:n]
	_, err := io.ReadFull(r.in, r.buffer)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, damaged("it is cut short")
	}
	r.sum.Write(r.buffer)
	return r.buffer, err
}

func (r *Reader) record() (letter byte, p []byte, err error) {
	head, err := r.take(5)
	if err != nil {
		return 0, nil, err
	}
	letter, size := head[0], binary.BigEndian.Uint32(head[1:])
	if size > maxRecordBytes {
		return 0, nil, damaged("a record is too long")
	}
	p, err = r.take(int(size))
	return letter, p, err
}

// Next moves to the next entry. It returns io.EOF at the end, once the hash has matched.
func (r *Reader) Next() (e Entry, err error) {
	for {
		if _, err := io.Copy(io.Discard, r); err != nil {
			return e, err
		}
		letter, encoded, err := r.record()
		switch e = (Entry{}); {
		case err != nil:
			return e, err
		case letter == recordEnd:
			return e, r.finish()
		case letter != recordShard || json.Unmarshal(encoded, &e) != nil:
			return e, damaged("an entry cannot be read")
		}
		_, skip := slices.BinarySearch(r.dropped, r.ordinal)
		if r.inEntry, r.ordinal = true, r.ordinal+1; !skip {
			return e, nil
		}
	}
}

func (r *Reader) Read(p []byte) (int, error) {
	for len(r.data) == 0 {
		if !r.inEntry {
			return 0, io.EOF
		}
		switch letter, data, err := r.record(); {
		case err != nil:
			return 0, err
		case letter == recordData:
			r.data = data
		case letter == recordKeep || letter == recordDrop:
			r.inEntry, r.kept = false, letter == recordKeep
		default:
			return 0, damaged("an entry does not end")
		}
	}
	n := copy(p, r.data)
	r.data = r.data[n:]
	return n, nil
}

func (r *Reader) finish() error {
	want := r.sum.Sum(nil)
	if got, err := r.take(sha256.Size); err != nil {
		return err
	} else if !bytes.Equal(got, want) {
		return damaged("its checksum does not match")
	}
	if _, err := r.in.ReadByte(); err != nil {
		r.Digest = want
		return err
	}
	return damaged("bytes follow its end")
}
