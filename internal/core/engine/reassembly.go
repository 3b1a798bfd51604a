package engine

import (
	"bytes"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

const (
	// reassemblyLimitBytes is as much as the peer's bulk lane can have queued. Past it,
	// items are dropped.
	reassemblyLimitBytes = laneLimitBytes + codec.MaxItemBytes
	// itemOverhead is about what an item takes in memory besides its data.
	itemOverhead = 256
	// unclaimedTicks is how long a large item is kept after its last piece, for a
	// placeholder that is probably lost.
	unclaimedTicks = 5 * raft.ElectionTicks
)

// A reassembly puts one peer's large items together, and each in its placeholder's place.
// Until then it holds back the later items of that shard, and of no other.
//
// An item is delivered only through its placeholder, so a request arrives at most once,
// as the log lane's frames do. An item that lacks a piece is lost whole, like a frame.
// The peer's mutex guards all but the atomic fields.
type reassembly struct {
	items map[uint64]*incomingItem
	held  map[shard.ID]*runq.FIFO[*heldItems]
	bytes int
	// published is bytes as of the last frame or tick, for the other peers to read.
	published atomic.Int64
	// sequence and sentBelow are those of the bulk lane's latest frame.
	sequence, sentBelow uint64
	// waiting asks the peer to say what it has sent, in case its last frames were lost.
	waiting atomic.Bool

	// ready is what can go to the workers now.
	ready []codec.Item
}

type incomingItem struct {
	size int
	// data is nil once the item is whole or lost, and whole unless it is whole.
	data, whole []byte
	idleTicks   int
}

// heldItems are those of a shard from one placeholder to the next.
type heldItems struct {
	awaited uint64
	after   []codec.Item
	bytes   int
}

// reassemblyRoom returns what the other peers leave to one of the host's memory for
// large items.
func (e *Engine) reassemblyRoom(p *peer) int64 {
	room := e.config.MemoryBytes / 2
	for _, other := range *e.peers.Load() {
		if other != p {
			room -= other.reassembly.published.Load()
		}
	}
	return room
}

// takePieces takes a frame of the bulk lane. A new item is lost if it does not fit in
// room, unless little else waits here, so that every peer makes progress.
func (r *reassembly) takePieces(f *codec.Envelope, room int64) {
	if f.Sequence <= r.sequence {
		return
	}
	r.sequence = f.Sequence
	for _, p := range f.Pieces {
		r.takePiece(p, room)
		r.release(p.Shard, p.Item)
	}
	r.sentBelow = f.SentBelow
}

func (r *reassembly) takePiece(p codec.Piece, room int64) {
	item := r.items[p.Item]
	if item == nil {
		if r.bytes >= reassemblyLimitBytes {
			return
		}
		fits := r.bytes < frameBytes || int64(r.bytes)+int64(p.Size) <= room
		if item = new(incomingItem); p.Offset == 0 && fits {
			item.size, item.data = int(p.Size), make([]byte, 0, p.Size)
		}
		if r.items == nil {
			r.items = make(map[uint64]*incomingItem)
		}
		r.items[p.Item] = item
		r.bytes += item.size + itemOverhead
	}
	item.idleTicks = 0
	if item.data == nil {
		return
	}
	if p.Offset != uint64(len(item.data)) || p.Size != uint64(item.size) {
		r.bytes -= item.size
		*item = incomingItem{}
		return
	}
	if item.data = append(item.data, p.Data...); len(item.data) == item.size {
		item.whole, item.data = item.data, nil
	}
}

// affects reports whether a frame of the log lane must go through takeInOrder.
func (r *reassembly) affects(f *codec.Envelope) bool {
	return len(r.held) > 0 || slices.ContainsFunc(f.Items, func(item codec.Item) bool { return item.Kind == codec.ItemPlaceholder })
}

// takeInOrder takes a frame of the log lane that is not a repeat. What it makes ready aliases the frame.
func (r *reassembly) takeInOrder(f *codec.Envelope) {
	for _, item := range f.Items {
		switch queue := r.held[item.Shard]; {
		case item.Kind == codec.ItemPlaceholder:
			r.takePlaceholder(item)
		// A follower's answers need no order, and must not wait for a write that its host forwards.
		case queue == nil || item.Kind == codec.ItemAnswer:
			r.ready = append(r.ready, item)
		case r.bytes < reassemblyLimitBytes:
			last := queue.All()[queue.Len()-1]
			item.Encoded = bytes.Clone(item.Encoded)
			last.after = append(last.after, item)
			last.bytes += len(item.Encoded) + itemOverhead
			r.bytes += len(item.Encoded) + itemOverhead
		}
	}
}

func (r *reassembly) takePlaceholder(p codec.Item) {
	if r.bytes >= reassemblyLimitBytes {
		return
	}
	if r.held == nil {
		r.held = make(map[shard.ID]*runq.FIFO[*heldItems])
	}
	if r.held[p.Shard] == nil {
		r.held[p.Shard] = new(runq.FIFO[*heldItems])
	}
	r.held[p.Shard].Push(&heldItems{awaited: p.Number, bytes: itemOverhead})
	r.bytes += itemOverhead
	r.release(p.Shard, 0)
}

// release makes a shard's items ready, up to a large one that may yet arrive. The peer
// is known to have finished with that shard's large items below a number.
func (r *reassembly) release(id shard.ID, sentBelow uint64) {
	queue := r.held[id]
	if queue == nil {
		return
	}
	for queue.Len() > 0 {
		h := queue.All()[0]
		item := r.items[h.awaited]
		if (item == nil || item.data != nil) && h.awaited >= max(sentBelow, r.sentBelow) {
			return
		}
		if item != nil {
			if item.whole != nil {
				r.ready = append(r.ready, codec.Item{Shard: id, Encoded: item.whole})
			}
			r.bytes -= item.size + itemOverhead
			delete(r.items, h.awaited)
		}
		r.ready = append(r.ready, h.after...)
		r.bytes -= queue.Pop().bytes
	}
	delete(r.held, id)
}

// tick stops waiting for the items and placeholders that are lost.
func (r *reassembly) tick() {
	if len(r.held)+len(r.items) > 0 {
		for _, id := range slices.Sorted(maps.Keys(r.held)) {
			r.release(id, 0)
		}
		maps.DeleteFunc(r.items, func(number uint64, item *incomingItem) bool {
			item.idleTicks++
			unclaimed := item.idleTicks > unclaimedTicks && (item.data == nil || number < r.sentBelow)
			if unclaimed {
				r.bytes -= item.size + itemOverhead
			}
			return unclaimed
		})
	}
	r.waiting.Store(len(r.held)+len(r.items) > 0)
}

// discard drops all that waits, when the peer has fallen silent or has restarted.
func (r *reassembly) discard() { r.items, r.held, r.bytes = nil, nil, 0 }

// messageBytes is about the size of a message's payload.
func messageBytes(m *codec.Message) (n int) {
	for i := range m.Entries {
		n += int(m.Entries[i].Size())
	}
	if m.Snapshot != nil {
		n += len(m.Snapshot.Image.Inline)
	}
	return n
}
