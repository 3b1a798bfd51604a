package mesh

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/transport"
)

const (
	// FrameHeaderBytes is the room that NextFrame leaves for a frame's length.
	FrameHeaderBytes = 4
	// MaxControlFrameBytes bounds a frame on the control or bulk lane, without its header.
	MaxControlFrameBytes = 8 << 20
	// MaxLogFrameBytes bounds a frame on the log lane, without its header.
	MaxLogFrameBytes = 64 << 20

	readBufferBytes = 64 << 10
	// maxKeptBytes is the largest buffer that outlives its frame.
	maxKeptBytes   = 4 << 20
	maxDrainFrames = 1 << 16
)

var (
	frameLanes  = [...]transport.Lane{transport.Control, transport.Log, transport.Bulk}
	frameLimits = [...]int{transport.Control: MaxControlFrameBytes, transport.Log: MaxLogFrameBytes, transport.Bulk: MaxControlFrameBytes}

	errUndelivered = errors.New("a frame was refused")
)

// A sender moves one lane's frames to one peer.
type sender struct {
	*peer
	lane     transport.Lane
	outgoing <-chan struct{}
	spare    []byte
}

// send keeps a lane connected for the peer's life.
func (p *peer) send(lane transport.Lane) {
	s := sender{peer: p, lane: lane, outgoing: p.m.endpoint.Outgoing(p.id, lane)}
	// Many peers never need frames on the bulk lane, and those of level 1 refuse them.
	if lane == transport.Bulk {
		select {
		case <-s.outgoing:
		case <-p.life.Done():
		}
	}
	var retry retryDelay
	for p.life.Err() == nil {
		l, err := p.connect(p.life, lane, meshpb.Purpose_PURPOSE_FRAMES)
		if lane == transport.Control {
			p.noteDial(err)
		}
		if err != nil {
			// Frames are repeated by their owners, and a dead peer must hold no memory.
			s.drain()
		} else {
			start := time.Now()
			s.pump(l)
			if time.Since(start) >= maxBackoff {
				retry = retryDelay{}
				continue
			}
		}
		retry.wait(p.life, p.wake[lane])
	}
}

// next takes a frame, which is valid until the next call.
func (s *sender) next() []byte {
	frame := s.m.endpoint.NextFrame(s.id, s.lane, s.spare)
	s.spare = nil
	if cap(frame) <= maxKeptBytes {
		s.spare = frame
	}
	return frame
}

// drain drops the frames that are waiting. The bound keeps a steady supply of
// them from putting off the next dial.
func (s *sender) drain() {
	for range maxDrainFrames {
		if s.next() == nil {
			return
		}
	}
}

// pump writes frames until the link ends.
func (s *sender) pump(l *link) {
	defer l.end()
	// The peer never writes here. Reading shows at once that it has closed,
	// which a write would show only by losing a frame.
	s.m.running.Go(func() {
		_, _ = l.Read(make([]byte, 1))
		l.end()
	})
	if s.lane == transport.Control {
		s.connected.Store(true)
		defer s.connected.Store(false)
		s.news.Notify()
	}
	for done := l.ctx.Done(); l.ctx.Err() == nil; {
		switch frame := s.next(); {
		case len(frame) < FrameHeaderBytes:
			select {
			case <-s.outgoing:
			case <-done:
			}
		case len(frame)-FrameHeaderBytes > frameLimits[s.lane]:
			s.m.log.warn(s.name, "dropped an oversized frame", "peer", s.name, "lane", s.lane, "bytes", len(frame))
		case writeFrame(l.Conn, frame) != nil:
			return
		}
	}
}

// receive delivers a connection's frames, in place of any older connection's.
func (p *peer) receive(l *link) error {
	lane := l.Lane()
	p.mu.Lock()
	if older := p.inbound[lane]; older != nil {
		older.end()
	}
	p.inbound[lane] = l
	p.reach.dialledIn()
	p.mu.Unlock()
	select {
	case p.delivering[lane] <- struct{}{}:
		defer func() { <-p.delivering[lane] }()
	case <-l.ctx.Done():
		return nil
	}
	if !p.endpoint.enter() {
		return nil
	}
	defer p.endpoint.leave()
	frames := newFrameReader(l.Conn, frameLimits[lane])
	for {
		frame, err := frames.next()
		if err != nil || l.ctx.Err() != nil {
			return err
		}
		if err := p.m.endpoint.Deliver(p.id, lane, frame); err != nil {
			return fmt.Errorf("%w: %w", errUndelivered, err)
		}
	}
}

// writeFrame fills in a frame's header, and sends it.
func writeFrame(w io.Writer, frame []byte) error {
	binary.BigEndian.PutUint32(frame, uint32(len(frame)-FrameHeaderBytes))
	_, err := w.Write(frame)
	return err
}

func frameLength(declared uint32, limit int) (int, error) {
	if int64(declared) > int64(limit) {
		return 0, fmt.Errorf("%w: %d bytes are over the limit of %d", errMalformed, declared, limit)
	}
	return int(declared), nil
}

// A frameReader splits a stream into frames. Those that fit its read buffer
// are not copied.
type frameReader struct {
	in    *bufio.Reader
	limit int
	large []byte
}

func newFrameReader(r io.Reader, limit int) *frameReader {
	return &frameReader{in: bufio.NewReaderSize(r, readBufferBytes), limit: limit}
}

// next returns a frame, which is valid until the next call.
func (r *frameReader) next() ([]byte, error) {
	header, err := r.take(FrameHeaderBytes)
	if err != nil {
		return nil, err
	}
	size, err := frameLength(binary.BigEndian.Uint32(header), r.limit)
	if err != nil {
		return nil, err
	}
	if size <= readBufferBytes {
		return r.take(size)
	}
	frame := r.large
	if size > maxKeptBytes {
		frame = make([]byte, size)
	} else if size > len(frame) {
		frame = make([]byte, min(2*size, maxKeptBytes))
		r.large = frame
	}
	_, err = io.ReadFull(r.in, frame[:size])
	return frame[:size:size], err
}

func (r *frameReader) take(n int) ([]byte, error) {
	b, err := r.in.Peek(n)
	if err != nil {
		return nil, err
	}
	_, err = r.in.Discard(n)
	return b[:n:n], err
}
