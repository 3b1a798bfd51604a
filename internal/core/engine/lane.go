package engine

import (
	"sync"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/shard"
)

const (
	// FramePrefixBytes is the room that NextFrame leaves before a frame, for its length.
	FramePrefixBytes = 4
	frameStart       = FramePrefixBytes + codec.HeaderBytes

	// frameBytes is where frames are cut. One item may be larger.
	frameBytes = 1 << 20
	// logRoomBytes is the log lane's queue past which leaders hold their entries back.
	logRoomBytes = 4 << 20
	// laneLimitBytes is the queue past which everything is dropped.
	laneLimitBytes = 64 << 20
	// spareFrames is how many buffers a lane keeps for reuse.
	spareFrames = 2
)

// newFrame returns an empty frame: room for the prefix and the header.
func newFrame() []byte { return make([]byte, frameStart, 64) }

// A lane is the traffic of one class with one peer.
type lane struct {
	engine *Engine
	signal runq.Signal
	bytes  atomic.Int64
	// wanted is set when a worker waits for the queue to drain.
	wanted atomic.Bool

	mu       sync.Mutex
	frames   runq.FIFO[[]byte]
	pieces   pieceQueue // in place of frames, on the bulk lane
	spare    [][]byte
	sequence uint64
	closed   bool

	// tracer belongs to the one goroutine that takes the lane's frames.
	tracer *telemetry.BatchTracer

	// received belongs to the one goroutine that delivers the lane's frames, and
	// lastReceived is guarded by the peer's mutex.
	received     codec.Envelope
	lastReceived uint64
	// lastSeen is the latest frame's sequence number, whatever came of it.
	lastSeen uint64
}

func (l *lane) init(e *Engine, to shard.HostID) {
	l.pieces.pieceBytes = e.config.PieceBytes
	l.engine, l.signal, l.tracer = e, runq.NewSignal(), e.recorder.NewBatchTracer(to)
}

// add queues a frame, as part of the last one if it fits, and returns an empty
// frame in exchange.
func (l *lane) add(frame []byte, timed ...telemetry.WaitingRequest) []byte {
	defer l.signal.Notify() // Waking a thread is slow, so it comes after the lock is free for other workers.
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || l.bytes.Load() > laneLimitBytes {
		return frame[:frameStart]
	}
	l.count(len(frame) - frameStart)
	if all := l.frames.All(); len(all) > 0 && len(all[len(all)-1])+len(frame) <= frameBytes {
		all[len(all)-1] = append(all[len(all)-1], frame[frameStart:]...)
		l.trace(timed)
		return frame[:frameStart]
	}
	l.frames.Push(frame)
	l.trace(timed)
	return l.emptyFrame()
}

func (l *lane) emptyFrame() (frame []byte) {
	if n := len(l.spare); n > 0 {
		frame, l.spare = l.spare[n-1], l.spare[:n-1]
		return frame[:frameStart]
	}
	return newFrame()
}

// trace has timed requests wait for the last frame.
func (l *lane) trace(timed telemetry.WaitingRequests) {
	l.tracer.Add(l.sequence+uint64(l.frames.Len()), timed)
}

func (l *lane) count(n int) {
	l.bytes.Add(int64(n))
	l.engine.queued.Add(int64(n))
}

// next takes the oldest frame and its sequence number, or nil.
func (l *lane) next(spare []byte) (frame []byte, sequence uint64, requests telemetry.BatchRequests) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if cap(spare) >= frameStart && cap(spare) <= 4*frameBytes && len(l.spare) < spareFrames {
		l.spare = append(l.spare, spare)
	}
	switch {
	case l.frames.Len() > 0:
		frame = l.frames.Pop()
		l.count(frameStart - len(frame))
	case l.pieces.hasFrame():
		frame = l.nextPieces()
	default:
		return nil, 0, requests
	}
	l.sequence++
	return frame, l.sequence, l.tracer.Take(l.sequence)
}

// hasRoom reports whether entries may join a queue that will have so many more
// bytes. An empty queue always has room, so that slow peers cannot stop the others.
func (l *lane) hasRoom(more int, roomBytes int64) bool {
	queued := l.bytes.Load() + int64(more)
	return queued == 0 || queued < roomBytes && l.engine.queued.Used() < l.engine.queued.Limit
}

func (l *lane) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.count(-int(l.bytes.Load()))
	l.frames, l.pieces, l.closed = runq.FIFO[[]byte]{}, pieceQueue{}, true
}
