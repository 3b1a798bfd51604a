package kv

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"sync/atomic"

	"github.com/rafthost/raft-host/shard"
)

const (
	sharedRoomBytes = 16 << 20
	minRoomBytes    = 4 << 10
	maxLargeReads   = 4
)

// errNoRoom means that a read's reply is larger than its view allows.
var errNoRoom = errors.New("the reply is larger than the room for it")

// A readBudget bounds the replies that callers have yet to collect, since a
// small read can ask for a large value and nothing tells in advance. The nth read
// in flight has room for an nth of sharedRoomBytes, and for no more than a short
// read unless it is expected to be long. That comes to under 150 MiB for the first
// 4,096. A read that needs more runs again once its caller waits.
type readBudget struct {
	reads atomic.Int64
	large chan struct{}
}

// enter returns a view's room. Each call needs one of leave.
func (r *readBudget) enter(expected Cost) (room byte) {
	room = byte(bits.Len64(uint64(max(sharedRoomBytes/r.reads.Add(1), minRoomBytes))) - 1)
	if expected.Work>>shortRoom != 0 && expected.Reply>>room == 0 {
		return room
	}
	return min(room, shortRoom)
}

func (r *readBudget) leave() { r.reads.Add(-1) }

// runUnbounded runs a read whose reply may have any size.
func (r *readBudget) runUnbounded(ctx context.Context, read func() error) error {
	select {
	case r.large <- struct{}{}:
		defer func() { <-r.large }()
		return read()
	case <-ctx.Done():
		return fmt.Errorf("%w (%w with reads of large values)", ctx.Err(), shard.ErrBusy)
	}
}
