package snapshotstream

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"strings"

	"github.com/klauspost/compress/s2"
)

// Every message has this layout, big-endian:
//
//	0      1        5        13        17
//	| kind | length | number | CRC-32C | payload of length bytes |
//
// The checksum covers the 13 bytes before it and the payload.
const (
	prefixBytes = 17

	version        = 1
	chunkBytes     = 64 << 10
	windowChunks   = 64
	maxReasonBytes = 1 << 10
	idBytes        = 16
)

type kind byte

const (
	kindOpen   kind = 1 // sender: number is the version; payload is the id, then the header
	kindResume kind = 2 // sender: number is the version; payload is the id
	kindChunk  kind = 3 // sender: number is the chunk's; payload is flags, the digest if last, data
	kindStart  kind = 4 // receiver: number is the first chunk to send
	kindAck    kind = 5 // receiver: number counts the chunks read; the first also grants a turn
	kindDone   kind = 6 // receiver: the handler returned nil
	kindEnd    kind = 7 // either: the transfer is over; payload is the reason
	kindPing   kind = 8 // either: a sign of life
)

const (
	flagCompressed = 1 << iota
	flagLast
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// payloadBounds gives an empty range for an unknown kind.
func (k kind) payloadBounds() (least, most uint32) {
	switch k {
	case kindOpen:
		return idBytes, idBytes + MaxHeaderBytes
	case kindResume:
		return idBytes, idBytes
	case kindChunk:
		return 1, 1 + sha256.Size + chunkBytes
	case kindEnd:
		return 0, maxReasonBytes
	case kindStart, kindAck, kindDone, kindPing:
		return 0, 0
	}
	return 1, 0
}

type message struct {
	kind    kind
	number  uint64
	payload []byte
}

func (m message) unexpected() error {
	return fmt.Errorf("%w: unexpected message of kind %d, number %d", ErrCorrupt, m.kind, m.number)
}

// encode builds a message in the memory of buf.
func encode(buf []byte, k kind, number uint64, payload ...[]byte) []byte {
	buf = append(buf[:0], make([]byte, prefixBytes)...)
	for _, part := range payload {
		buf = append(buf, part...)
	}
	buf[0] = byte(k)
	binary.BigEndian.PutUint32(buf[1:], uint32(len(buf)-prefixBytes))
	binary.BigEndian.PutUint64(buf[5:], number)
	binary.BigEndian.PutUint32(buf[13:], checksum(buf, buf[prefixBytes:]))
	return buf
}

func encodeEnd(reason error) []byte {
	text := reason.Error()
	return encode(nil, kindEnd, 0, []byte(strings.ToValidUTF8(text[:min(len(text), maxReasonBytes)], "")))
}

func checksum(prefix, payload []byte) uint32 {
	return crc32.Update(crc32.Checksum(prefix[:13], castagnoli), castagnoli, payload)
}

type decoder struct {
	from    io.Reader
	prefix  [prefixBytes]byte
	payload []byte
}

// next returns a message whose payload is valid until the following call.
func (d *decoder) next() (message, error) {
	if _, err := io.ReadFull(d.from, d.prefix[:]); err != nil {
		return message{}, lost(err)
	}
	k, length := kind(d.prefix[0]), binary.BigEndian.Uint32(d.prefix[1:])
	if least, most := k.payloadBounds(); length < least || length > most {
		return message{}, fmt.Errorf("%w: a message of kind %d cannot have %d bytes", ErrCorrupt, k, length)
	}
	d.payload = slices.Grow(d.payload[:0], int(length))[:length]
	if _, err := io.ReadFull(d.from, d.payload); err != nil {
		return message{}, lost(err)
	}
	if checksum(d.prefix[:], d.payload) != binary.BigEndian.Uint32(d.prefix[13:]) {
		return message{}, fmt.Errorf("%w: wrong checksum", ErrCorrupt)
	}
	return message{k, binary.BigEndian.Uint64(d.prefix[5:]), d.payload}, nil
}

// lost drops the cause's identity, so that a connection's io.EOF can never be
// taken for the end of a snapshot.
func lost(cause error) error { return fmt.Errorf("connection lost: %s", cause.Error()) }

// A chunk is a piece of the snapshot. All but the last are full.
type chunk struct {
	data   []byte
	digest []byte // of the whole snapshot, on the last chunk only
}

// encode builds the chunk's message in buf, compressed if there is scratch
// space and it helps.
func (c chunk) encode(buf, scratch []byte, number uint64) []byte {
	var flags byte
	if c.digest != nil {
		flags |= flagLast
	}
	if scratch != nil {
		if packed := s2.Encode(scratch, c.data); len(packed) < len(c.data) {
			c.data = packed
			flags |= flagCompressed
		}
	}
	return encode(buf, kindChunk, number, []byte{flags}, c.digest, c.data)
}

// decodeChunk copies a chunk's data from its message into buf.
func decodeChunk(buf, payload []byte) (chunk, error) {
	var c chunk
	flags, body := payload[0], payload[1:]
	if flags&^(flagCompressed|flagLast) != 0 {
		return c, fmt.Errorf("%w: unknown chunk flags %#x", ErrCorrupt, flags)
	}
	if flags&flagLast != 0 {
		if len(body) < sha256.Size {
			return c, fmt.Errorf("%w: the last chunk has no digest", ErrCorrupt)
		}
		c.digest, body = slices.Clone(body[:sha256.Size]), body[sha256.Size:]
	}
	size := len(body)
	var err error
	if flags&flagCompressed != 0 {
		if size, err = s2.DecodedLen(body); err != nil {
			return c, fmt.Errorf("%w: %w", ErrCorrupt, err)
		}
	}
	if size > chunkBytes || size < chunkBytes && c.digest == nil {
		return c, fmt.Errorf("%w: a chunk of %d bytes", ErrCorrupt, size)
	}
	if flags&flagCompressed == 0 {
		c.data = append(buf[:0], body...)
	} else if c.data, err = s2.Decode(buf, body); err != nil {
		return c, fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	return c, nil
}
