package engine

import (
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// From level 2 a large message, request or reply goes on the bulk lane. On the log lane
// other shards would wait behind it in the transport's buffers, in its congestion window,
// and for each of its lost packets, even if it were cut up. Only a placeholder stays
// there, by which the receiver restores the shard's order: see [reassembly].

const (
	defaultPieceBytes = 15 << 10
	// piecesPerFrame keeps a frame within the buffer that the receiver reads into.
	piecesPerFrame = 4
	// bulkRoomBytes is the queue past which leaders hold large appends back. It is more
	// than one follower's window, so that one shard cannot fill it.
	bulkRoomBytes = 16 << 20
)

// A pieceQueue holds the large items for one peer. Shards take turns to send a piece
// each, and one shard's items go in order. Its lane's mutex guards it.
type pieceQueue struct {
	pieceBytes int
	byShard    map[shard.ID]*shardItems
	turns      runq.FIFO[*shardItems]
	// byNumber begins with the oldest item that is not wholly sent.
	byNumber runq.FIFO[*outgoingItem]
	last     uint64
	// reportDue asks for a frame even if there is no piece to send.
	reportDue bool
}

type shardItems struct {
	shard shard.ID
	items runq.FIFO[*outgoingItem]
}

type outgoingItem struct {
	number uint64
	size   int
	unsent []byte
}

// push keeps an encoded item, and returns its number.
func (q *pieceQueue) push(id shard.ID, encoded []byte) uint64 {
	s := q.byShard[id]
	if s == nil {
		if q.byShard == nil {
			q.byShard = make(map[shard.ID]*shardItems)
		}
		s = &shardItems{shard: id}
		q.byShard[id] = s
		q.turns.Push(s)
	}
	q.last++
	item := &outgoingItem{q.last, len(encoded), encoded}
	s.items.Push(item)
	q.byNumber.Push(item)
	return q.last
}

func (q *pieceQueue) hasFrame() bool { return q.turns.Len() > 0 || q.reportDue }

// fill adds the next pieces to an empty frame. It also returns the size of the items
// that those complete.
func (q *pieceQueue) fill(frame []byte) (_ []byte, freed int) {
	for q.turns.Len() > 0 && len(frame)-frameStart <= (piecesPerFrame-1)*q.pieceBytes {
		s := q.turns.Pop()
		item := s.items.All()[0]
		n := min(len(item.unsent), q.pieceBytes)
		frame = codec.AppendPiece(frame, codec.Piece{
			Shard: s.shard, Item: item.number, Size: uint64(item.size), Offset: uint64(item.size - len(item.unsent)), Data: item.unsent[:n],
		})
		if item.unsent = item.unsent[n:]; len(item.unsent) == 0 {
			item.unsent = nil
			freed += s.items.Pop().size
		}
		if s.items.Len() > 0 {
			q.turns.Push(s)
		} else {
			delete(q.byShard, s.shard)
		}
	}
	for q.byNumber.Len() > 0 && q.byNumber.All()[0].unsent == nil {
		q.byNumber.Pop()
	}
	q.reportDue = false
	// Items are numbered without gaps.
	return codec.AppendSentBelow(frame, q.last+1-uint64(q.byNumber.Len())), freed
}

// addLarge queues an encoded item on the bulk lane, and returns its number, or zero if
// it is dropped.
func (l *lane) addLarge(id shard.ID, encoded []byte) uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || l.bytes.Load() > laneLimitBytes {
		return 0
	}
	l.count(len(encoded))
	l.signal.Notify()
	return l.pieces.push(id, encoded)
}

// reportProgress has the bulk lane tell the peer which items it has finished with.
func (l *lane) reportProgress() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pieces.reportDue = !l.closed
	l.signal.Notify()
}

// nextPieces returns a frame of pieces. The caller holds l.mu.
func (l *lane) nextPieces() []byte {
	frame, freed := l.pieces.fill(l.emptyFrame())
	l.count(-freed)
	return frame
}
