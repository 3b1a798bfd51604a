package mesh

import (
	"context"
	"encoding/binary"
	"fmt"
)

// Calls share one connection. A message travels in chunks, so that a large one
// delays a small one by no more than a chunk. Each chunk is a frame:
//
//	| length 4 | call 8 | kind 1 | data ... |
//
// A request is kindOpen, whose data is the route, perhaps kindTrace, any number of
// kindMore, and kindEnd. A reply is any number of kindMore, and kindEnd, kindError or
// kindNoHandler. Every call that is opened gets exactly one reply, even after
// kindCancel, and holds its share of the budget until then.
const (
	kindOpen byte = iota + 1
	kindMore
	kindEnd
	kindCancel
	kindError
	kindNoHandler
	kindTrace // from level 2
)

const (
	chunkHeaderBytes = 9
	maxChunkData     = 32 << 10
)

type chunk struct {
	call uint64
	kind byte
	data []byte
}

// A chunkConn is one side of a connection for calls.
type chunkConn struct {
	*link
	frames  *frameReader
	writing fairLock
	scratch []byte
}

func newChunkConn(l *link) *chunkConn {
	return &chunkConn{link: l, frames: newFrameReader(l.Conn, chunkHeaderBytes+maxChunkData), writing: make(fairLock, 1)}
}

// read returns a chunk, whose data is valid until the next call.
func (c *chunkConn) read() (chunk, error) {
	frame, err := c.frames.next()
	if err != nil {
		return chunk{}, err
	}
	if len(frame) < chunkHeaderBytes {
		return chunk{}, fmt.Errorf("%w: a chunk of %d bytes", errMalformed, len(frame))
	}
	return chunk{call: binary.BigEndian.Uint64(frame), kind: frame[8], data: frame[chunkHeaderBytes:]}, nil
}

// write sends chunks in one write, and ends the link if that fails.
func (c *chunkConn) write(chunks ...chunk) {
	c.writing.lock()
	defer c.writing.unlock()
	b := c.scratch[:0]
	for _, ch := range chunks {
		b = binary.BigEndian.AppendUint32(b, uint32(chunkHeaderBytes+len(ch.data)))
		b = binary.BigEndian.AppendUint64(b, ch.call)
		b = append(append(b, ch.kind), ch.data...)
	}
	c.scratch = b
	if _, err := c.Write(b); err != nil {
		c.end()
	}
}

// writeBody sends the chunks before, then a body that ends with the given
// kind. It stops short if ctx ends.
func (c *chunkConn) writeBody(ctx context.Context, call uint64, last byte, body []byte, before ...chunk) {
	for len(body) > maxChunkData {
		c.write(append(before, chunk{call, kindMore, body[:maxChunkData]})...)
		before, body = nil, body[maxChunkData:]
		if ctx.Err() != nil || c.ctx.Err() != nil {
			return
		}
	}
	c.write(append(before, chunk{call, last, body})...)
}
