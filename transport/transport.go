package transport

import (
	"context"
	"errors"
	"io"
	"strconv"
)

// A Lane is a class of traffic. A stalled connection on one lane must not
// delay another lane.
type Lane uint8

const (
	// Control carries small, urgent messages: heartbeats, votes and read rounds.
	Control Lane = iota
	// Log carries log entries, their acknowledgements and forwarded requests.
	Log
	// Bulk carries snapshots and other large transfers.
	Bulk
)

// String returns the lane's name in lower case.
func (l Lane) String() string {
	switch l {
	case Control:
		return "control"
	case Log:
		return "log"
	case Bulk:
		return "bulk"
	}
	return "lane " + strconv.Itoa(int(l))
}

// ErrClosed is returned by a Transport that has been closed.
var ErrClosed = errors.New("transport closed")

// A Transport listens on one address and dials others. Its methods are safe
// for concurrent use.
type Transport interface {
	// Dial opens a new connection on a lane. It resolves addr afresh. Any
	// number of connections to one address may be open on each lane. The
	// context bounds the dial alone, not the connection's life.
	Dial(ctx context.Context, addr string, lane Lane) (Conn, error)

	// Accept waits for the next authenticated connection that a peer dialled.
	Accept(ctx context.Context) (Conn, error)

	// Addr returns the address on which the transport listens.
	Addr() string

	// Close ends every connection and unblocks every call.
	Close() error
}

// A Conn is a reliable, ordered, two-way stream of bytes between two
// authenticated hosts. One goroutine may read while another writes and a
// third closes.
//
// Write blocks while the peer is not reading and a bounded buffer is full.
// Close unblocks Read and Write at once. Bytes whose Write has returned still
// reach a peer that keeps reading, which then gets io.EOF.
type Conn interface {
	io.ReadWriteCloser

	// Lane returns the lane that the dialler chose.
	Lane() Lane

	// RemoteAddr returns the peer's address, for messages.
	RemoteAddr() string

	// VerifyPeer returns an error unless the peer's credentials entitle it to
	// the given host name.
	VerifyPeer(name string) error
}
