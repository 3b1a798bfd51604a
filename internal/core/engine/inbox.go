package engine

import (
	"slices"
	"sync"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/shard"
)

// An inbox is how everything reaches a worker.
type inbox struct {
	signal runq.Signal

	mu       sync.Mutex
	input    input
	notified bool // There is input, and the signal has been notified of it.
	closed   bool
}

// input is what a worker handles in one turn.
type input struct {
	tick      bool
	funcs     []func()
	replies   []codec.Reply
	calls     []*Call // made on this host
	callBytes int64
	// encoded is the items from peers, and groups divides it.
	encoded []byte
	groups  []itemGroup
}

// An itemGroup is a few items that came together, and are decoded together.
type itemGroup struct {
	from    shard.HostID
	arrived telemetry.Instant
	end     int // in input.encoded
}

func (m *input) reset() {
	*m = input{
		funcs: emptied(m.funcs), replies: emptied(m.replies), calls: emptied(m.calls),
		encoded: emptiedBuffer(m.encoded), groups: emptied(m.groups),
	}
}

// keptItems is the largest array that a worker keeps between turns.
const keptItems = 1 << 14

// emptied returns a slice to reuse, which keeps nothing alive.
func emptied[T any](s []T) []T {
	if cap(s) > keptItems {
		return nil
	}
	clear(s)
	return s[:0]
}

// unlockAndRing ends a posting.
func (in *inbox) unlockAndRing() {
	notified := in.notified
	in.notified = true
	in.mu.Unlock()
	if !notified {
		in.signal.Notify()
	}
}

// wake asks for a turn with no input, to look at the log and the peers' queues.
func (in *inbox) wake() {
	in.mu.Lock()
	in.unlockAndRing()
}

// postTick merges with a tick that is still waiting, so that a worker which has
// fallen behind does not take its own delay for its peers' silence.
func (in *inbox) postTick() {
	in.mu.Lock()
	in.input.tick = true
	in.unlockAndRing()
}

func (in *inbox) post(fn func()) {
	in.mu.Lock()
	in.input.funcs = append(in.input.funcs, fn)
	in.unlockAndRing()
}

func (in *inbox) postReplies(replies []codec.Reply) {
	in.mu.Lock()
	in.input.replies = append(in.input.replies, replies...)
	in.unlockAndRing()
}

// postItems copies a peer's items. A worker that is so many bytes behind loses them, as it
// might any message.
func (in *inbox) postItems(from shard.HostID, arrived telemetry.Instant, items []codec.Item, limit int64) {
	in.mu.Lock()
	if m := &in.input; int64(len(m.encoded)) < limit {
		for group := range slices.Chunk(items, prefetchGroup) {
			for i := range group {
				m.encoded = append(m.encoded, group[i].Encoded...)
			}
			m.groups = append(m.groups, itemGroup{from, arrived, len(m.encoded)})
		}
	}
	in.unlockAndRing()
}

// postCall reports false if the calls that wait have reached a limit, or the
// engine is closed.
func (in *inbox) postCall(c *Call, limit int64) bool {
	in.mu.Lock()
	open := !in.closed && in.input.callBytes < limit
	if open {
		in.input.callBytes += c.size()
		in.input.calls = append(in.input.calls, c)
	}
	in.unlockAndRing()
	return open
}

// take swaps the waiting input for m, which is empty. It reports whether a turn is due.
func (in *inbox) take(m *input) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	due := in.notified
	in.input, *m, in.notified = *m, in.input, false
	return due
}

// close returns the calls that no turn will take.
func (in *inbox) close() []*Call {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.closed = true
	return in.input.calls
}
