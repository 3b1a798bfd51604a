package engine

import (
	"cmp"
	"slices"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// A link is one worker's side of a peer: the frames of the turn in progress.
type link struct {
	id     shard.HostID
	peer   *peer
	config *Config
	frames [2][]byte
	// timed are the timed requests in the frame for the log lane.
	timed   telemetry.WaitingRequests
	blocked [3]blockedLeaders // by lane
	// long is the peer's distance as of this tick. If it is set, sentInTick has the bytes
	// that each shard has since put on the log lane.
	long       bool
	sentInTick map[shard.ID]int
}

// entryLanes are the lanes that carry entries.
var entryLanes = [...]transport.Lane{transport.Log, transport.Bulk}

// blockedLeaders wait for room on a lane, in turn.
type blockedLeaders struct {
	turns   runq.FIFO[*managedReplica]
	waiting map[*managedReplica]bool
}

// peerLinks are a worker's links, ordered by their peers' IDs.
type peerLinks struct {
	w   *worker
	all []*link
}

func (ls *peerLinks) send(m *codec.Message, timed ...telemetry.WaitingRequest) {
	if l := ls.to(m.To.Host); l != nil {
		l.timed = append(l.timed, timed...)
		l.send(m)
	}
}

func (ls *peerLinks) silence(h shard.HostID) int {
	if h == ls.w.self {
		return 0
	}
	if l := ls.to(h); l != nil {
		return int(l.peer.silence.Load())
	}
	return raft.ElectionTicks
}

func (ls *peerLinks) live(h shard.HostID) bool { return ls.silence(h) < raft.ElectionTicks }

// allSilent reports whether there are peers, and none is live.
func (ls *peerLinks) allSilent() bool {
	return len(ls.all) > 0 && !slices.ContainsFunc(ls.all, func(l *link) bool { return l.peer.live() })
}

func (ls *peerLinks) ifLive(h shard.HostID) shard.HostID {
	if ls.live(h) {
		return h
	}
	return 0
}

func (ls *peerLinks) find(id shard.HostID) (int, bool) {
	return slices.BinarySearchFunc(ls.all, id, func(l *link, id shard.HostID) int { return cmp.Compare(l.id, id) })
}

// fewLinks is up to where a plain scan beats a binary search.
const fewLinks = 16

func (ls *peerLinks) to(id shard.HostID) *link {
	links := ls.all
	if len(links) > fewLinks {
		i, _ := ls.find(id)
		links = links[i:min(i+1, len(links))]
	}
	for _, l := range links {
		if l.id == id {
			return l
		}
	}
	return nil
}

func (ls *peerLinks) add(p *peer) {
	i, _ := ls.find(p.id)
	l := &link{id: p.id, peer: p, config: &ls.w.engine.config, frames: [2][]byte{newFrame(), newFrame()}, sentInTick: make(map[shard.ID]int)}
	for _, lane := range entryLanes {
		l.blocked[lane].waiting = make(map[*managedReplica]bool)
	}
	ls.all = slices.Insert(ls.all, i, l)
}

func (ls *peerLinks) remove(id shard.HostID) {
	ls.w.fields.forget(id)
	if i, ok := ls.find(id); ok {
		ls.all = slices.Delete(ls.all, i, i+1)
	}
}

// laneOf keeps the messages that hold leaders in place out of the queue of entries.
func laneOf(kind raft.MessageKind) transport.Lane {
	if kind == raft.MsgAppend || kind == raft.MsgAccept || kind == raft.MsgReject || kind == raft.MsgSnapshot {
		return transport.Log
	}
	return transport.Control
}

func (l *link) send(m *codec.Message) {
	if lane, bytes := laneOf(m.Kind), messageBytes(m); l.divert(m.Shard, bytes) {
		l.putLarge(m.Shard, codec.AppendMessage(make([]byte, 0, bytes+itemOverhead), m))
	} else {
		l.put(lane, codec.AppendMessage(l.frames[lane], m))
	}
}

func (l *link) sendRequest(q *codec.Request) {
	l.timed.Forward(q)
	if l.divert(q.Shard, len(q.Data)) {
		l.putLarge(q.Shard, codec.AppendRequest(make([]byte, 0, len(q.Data)+itemOverhead), q))
	} else {
		l.put(transport.Log, codec.AppendRequest(l.frames[transport.Log], q))
	}
}

func (l *link) sendReply(r *codec.Reply) {
	if l.divert(r.Shard, len(r.Data)) {
		l.putLarge(r.Shard, codec.AppendReply(make([]byte, 0, len(r.Data)+itemOverhead), r))
	} else {
		l.put(transport.Log, codec.AppendReply(l.frames[transport.Log], r))
	}
}

// isLarge reports whether a shard's next item, with a payload of so many bytes, belongs
// on the bulk lane. On a long link that goes by all that the shard has lately sent, since
// many items of middling size hold others up as one large one does.
func (l *link) isLarge(id shard.ID, bytes int) bool {
	if bytes <= frameBytes && !l.long {
		return false
	}
	c := l.config
	return bytes > c.PieceBytes/tinyPerPiece && bytes+l.sentInTick[id] > c.PieceBytes && c.Level() > level.First
}

// tinyPerPiece sets the size of the items that gain nothing from the bulk lane, since
// they are hardly larger than their placeholders.
const tinyPerPiece = 128

// divert is isLarge for an item that is about to be sent.
func (l *link) divert(id shard.ID, bytes int) bool {
	large := l.isLarge(id, bytes)
	if l.long && !large && bytes > 0 {
		l.sentInTick[id] += bytes
	}
	return large
}

// putLarge queues an encoded item on the bulk lane, and its placeholder on the log lane.
func (l *link) putLarge(id shard.ID, encoded []byte) {
	if number := l.peer.lanes[transport.Bulk].addLarge(id, encoded); number != 0 {
		l.put(transport.Log, codec.AppendPlaceholder(l.frames[transport.Log], codec.Placeholder{Shard: id, Item: number}))
	}
}

func (l *link) put(lane transport.Lane, frame []byte) {
	if len(frame) >= frameBytes {
		frame = l.queue(lane, frame)
	}
	l.frames[lane] = frame
}

// queue hands a frame to the peer's lane, and returns an empty one.
func (l *link) queue(lane transport.Lane, frame []byte) []byte {
	var timed telemetry.WaitingRequests
	if lane == transport.Log {
		timed, l.timed = l.timed, nil
	}
	return l.peer.lanes[lane].add(frame, timed...)
}

// flush ends a turn. It reports whether blocked leaders could go on at once.
func (l *link) flush() (again bool) {
	for _, lane := range entryLanes {
		if l.blocked[lane].turns.Len() > 0 {
			l.peer.lanes[lane].wanted.Store(true)
		}
	}
	for lane, frame := range l.frames {
		if len(frame) > frameStart {
			l.frames[lane] = l.queue(transport.Lane(lane), frame)
		}
	}
	return l.canUnblock(transport.Log) || l.canUnblock(transport.Bulk)
}

func (l *link) canUnblock(lane transport.Lane) bool {
	return l.blocked[lane].turns.Len() > 0 && l.hasRoom(lane)
}

func (l *link) hasRoom(lane transport.Lane) bool {
	if lane == transport.Bulk {
		return l.peer.lanes[lane].hasRoom(0, bulkRoomBytes)
	}
	return l.peer.lanes[lane].hasRoom(len(l.frames[lane])-frameStart, logRoomBytes)
}

// claimRoom reports whether a leader may send so many bytes of entries now. If not, it
// is flushed again when its turn comes.
func (l *link) claimRoom(m *managedReplica, bytes int) bool {
	lane := transport.Log
	if l.isLarge(m.id, bytes) {
		lane = transport.Bulk
	}
	if l.hasRoom(lane) {
		return true
	}
	if b := &l.blocked[lane]; !b.waiting[m] {
		b.waiting[m] = true
		b.turns.Push(m)
	}
	return false
}

// unblock lets the leaders that have waited longest use the room that there
// is, ahead of those with fresh entries.
func (ls *peerLinks) unblock() {
	for _, l := range ls.all {
		for _, lane := range entryLanes {
			b := &l.blocked[lane]
			for n := b.turns.Len(); n > 0 && l.hasRoom(lane); n-- {
				m := b.turns.Pop()
				delete(b.waiting, m)
				m.Flush()
				ls.w.touch(m)
			}
		}
	}
}

func (ls *peerLinks) tick() {
	for _, l := range ls.all {
		l.long = l.peer.distance.long.Load()
		clear(l.sentInTick)
	}
}
