package engine

import (
	"cmp"
	"slices"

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
	frames [2][]byte
	// riders are the timed requests in the frame for the log lane.
	riders telemetry.Riders
	// blocked are the leaders that wait for room on the log lane, in turn.
	blocked runq.FIFO[*member]
	waiting map[*member]bool
}

func (w *worker) findLink(id shard.HostID) (int, bool) {
	return slices.BinarySearchFunc(w.links, id, func(l *link, id shard.HostID) int { return cmp.Compare(l.id, id) })
}

// fewLinks is up to where a plain scan beats a binary search.
const fewLinks = 16

func (w *worker) link(id shard.HostID) *link {
	links := w.links
	if len(links) > fewLinks {
		i, _ := w.findLink(id)
		links = links[i:min(i+1, len(links))]
	}
	for _, l := range links {
		if l.id == id {
			return l
		}
	}
	return nil
}

func (w *worker) addLink(p *peer) {
	i, _ := w.findLink(p.id)
	l := &link{id: p.id, peer: p, frames: [2][]byte{newFrame(), newFrame()}, waiting: make(map[*member]bool)}
	w.links = slices.Insert(w.links, i, l)
}

func (w *worker) removeLink(id shard.HostID) {
	w.fields.forget(id)
	if i, ok := w.findLink(id); ok {
		w.links = slices.Delete(w.links, i, i+1)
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
	lane := laneOf(m.Kind)
	l.put(lane, codec.AppendMessage(l.frames[lane], m))
}

func (l *link) sendRequest(q *codec.Request) {
	l.riders.Forward(q)
	l.put(transport.Log, codec.AppendRequest(l.frames[transport.Log], q))
}

func (l *link) sendReply(r *codec.Reply) {
	l.put(transport.Log, codec.AppendReply(l.frames[transport.Log], r))
}

func (l *link) put(lane transport.Lane, frame []byte) {
	if len(frame) >= frameBytes {
		frame = l.queue(lane, frame)
	}
	l.frames[lane] = frame
}

// queue hands a frame to the peer's lane, and returns an empty one.
func (l *link) queue(lane transport.Lane, frame []byte) []byte {
	var riders telemetry.Riders
	if lane == transport.Log {
		riders, l.riders = l.riders, nil
	}
	return l.peer.lanes[lane].add(frame, riders...)
}

// flush ends a turn. It reports whether blocked leaders could go on at once.
func (l *link) flush() (again bool) {
	if l.blocked.Len() > 0 {
		l.peer.lanes[transport.Log].wanted.Store(true)
	}
	for lane, frame := range l.frames {
		if len(frame) > frameStart {
			l.frames[lane] = l.queue(transport.Lane(lane), frame)
		}
	}
	return l.blocked.Len() > 0 && l.hasRoom()
}

func (l *link) hasRoom() bool {
	return l.peer.lanes[transport.Log].hasRoom(len(l.frames[transport.Log]) - frameStart)
}

// claimRoom reports whether a leader may send entries now. If not, it is flushed
// again when its turn comes.
func (l *link) claimRoom(m *member) bool {
	if l.hasRoom() {
		return true
	}
	if !l.waiting[m] {
		l.waiting[m] = true
		l.blocked.Push(m)
	}
	return false
}

// unblockLinks lets the leaders that have waited longest use the room that there
// is, ahead of those with fresh entries.
func (w *worker) unblockLinks() {
	for _, l := range w.links {
		for n := l.blocked.Len(); n > 0 && l.hasRoom(); n-- {
			m := l.blocked.Pop()
			delete(l.waiting, m)
			m.Flush()
			w.touch(m)
		}
	}
}
