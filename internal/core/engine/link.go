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
	// timed are the timed requests in the frame for the log lane.
	timed telemetry.WaitingRequests
	// blocked are the leaders that wait for room on the log lane, in turn.
	blocked runq.FIFO[*managedReplica]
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
	l := &link{id: p.id, peer: p, frames: [2][]byte{newFrame(), newFrame()}, waiting: make(map[*managedReplica]bool)}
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
	lane := laneOf(m.Kind)
	l.put(lane, codec.AppendMessage(l.frames[lane], m))
}

func (l *link) sendRequest(q *codec.Request) {
	l.timed.Forward(q)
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
	var timed telemetry.WaitingRequests
	if lane == transport.Log {
		timed, l.timed = l.timed, nil
	}
	return l.peer.lanes[lane].add(frame, timed...)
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
func (l *link) claimRoom(m *managedReplica) bool {
	if l.hasRoom() {
		return true
	}
	if !l.waiting[m] {
		l.waiting[m] = true
		l.blocked.Push(m)
	}
	return false
}

// unblock lets the leaders that have waited longest use the room that there
// is, ahead of those with fresh entries.
func (ls *peerLinks) unblock() {
	for _, l := range ls.all {
		for n := l.blocked.Len(); n > 0 && l.hasRoom(); n-- {
			m := l.blocked.Pop()
			delete(l.waiting, m)
			m.Flush()
			ls.w.touch(m)
		}
	}
}
