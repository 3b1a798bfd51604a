package engine

import (
	"maps"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/base/msgpack"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// maxWaitingBytes bounds the writes that wait, on one worker, for a fieldPoll.
const maxWaitingBytes = 1 << 20

// A fieldPoll finds the fields of a typed command that all of a shard's replicas
// know. The leader puts them in each entry, so that every replica rejects a command
// with any other, whatever its own build. A peer is asked once for each kind after
// it starts, and writes wait for that answer.
//
// A member that has not answered cannot be left behind in silence: it stops at the
// first field that it lacks. The leader only needs a quorum that will not.
type fieldPoll struct {
	worker *worker
	known  map[peerKind]*peerFields
	// waiting are the writes that came before the answers, in order.
	waiting      []codec.Request
	waitingBytes int64
	// opening are the shards whose own state machines are awaited.
	opening map[shard.ID]bool
}

// A peerKind includes this host's fields, since one factory may open several types.
type peerKind struct {
	host shard.HostID
	kind string
	own  msgpack.FieldSet
}

type peerFields struct {
	// fields is the latest answer, which stands while the peer is down.
	fields msgpack.FieldSet
	// epoch is the peer's boot that has been asked, first and last at these ticks.
	epoch, firstAsked, lastAsked uint64
	answered                     bool
}

func newFieldPoll(w *worker) fieldPoll {
	return fieldPoll{worker: w, known: make(map[peerKind]*peerFields), opening: make(map[shard.ID]bool)}
}

// forget is for a host that has left the cluster.
func (p *fieldPoll) forget(host shard.HostID) {
	maps.DeleteFunc(p.known, func(key peerKind, _ *peerFields) bool { return key.host == host })
}

// admit reports whether a replica may take a write now. If not, the write is served
// again later, or has been refused.
func (p *fieldPoll) admit(m *managedReplica, q *codec.Request) bool {
	if m.Gathering() || !m.Leading() || p.worker.engine.config.Level() == level.First {
		return true
	}
	own, ready := m.CommandFields()
	common := own
	switch {
	case own != "":
		common, ready = p.common(m, own)
	case !ready:
		p.whenOpen(m, func() {})
	}
	switch {
	case ready:
		m.AllowFields(common)
	case p.waitingBytes < maxWaitingBytes:
		p.waiting, p.waitingBytes = append(p.waiting, *q), p.waitingBytes+CallSize(q.Data)
	default:
		p.worker.reply(&codec.Reply{Shard: q.Shard, Caller: q.Caller, Code: codec.CodeNotYet})
	}
	return ready
}

// resume serves the waiting writes again.
func (p *fieldPoll) resume() {
	waiting := p.waiting
	p.waiting, p.waitingBytes = nil, 0
	for i := range waiting {
		p.worker.serve(&waiting[i])
	}
}

// common returns the fields that all members are known to have. It is ready once a
// quorum has answered, and the other live voters have had an election timeout to.
func (p *fieldPoll) common(m *managedReplica, own msgpack.FieldSet) (fields msgpack.FieldSet, ready bool) {
	w, config := p.worker, m.Log().Config()
	var before, after shard.Side
	count := func(side *shard.Side, role raft.Role, answered bool) {
		if role == raft.Voter {
			side.Voters++
			if answered {
				side.Reachable++
			}
		}
	}
	fields, ready = own, true
	for _, member := range config.Members {
		answered := member.Host == w.self
		if l := w.links.to(member.Host); l != nil {
			peer := p.ask(l, m.id, peerKind{member.Host, m.Spec().Kind, own})
			fields, answered = fields.Intersect(peer.fields), peer.answered
			if !answered && member.Before == raft.Voter && l.peer.live() && w.ticks-peer.firstAsked < raft.ElectionTicks {
				ready = false
			}
		}
		count(&before, member.Before, answered)
		count(&after, member.After, answered)
	}
	return fields, ready && before.HasMajority() && (config.Phase != shard.Joint || after.HasMajority())
}

// ask returns what is known of a peer, and asks it, once in a tick, for what is not.
func (p *fieldPoll) ask(l *link, id shard.ID, key peerKind) *peerFields {
	w, peer := p.worker, p.known[key]
	if peer == nil {
		peer = new(peerFields)
		p.known[key] = peer
	}
	if epoch := l.peer.epoch.Load(); epoch != peer.epoch {
		*peer = peerFields{fields: peer.fields, epoch: epoch, firstAsked: w.ticks}
	} else if peer.answered || peer.lastAsked == w.ticks {
		return peer
	}
	if peer.lastAsked = w.ticks; l.peer.live() {
		caller := codec.Caller{Host: w.self, Token: w.router.attempts.spareToken(0)}
		l.sendRequest(&codec.Request{Shard: id, Op: codec.OpFields, Caller: caller})
	}
	return peer
}

// answer tells a leader this replica's fields, once its state machine is open.
func (p *fieldPoll) answer(m *managedReplica, q *codec.Request) {
	c := &p.worker.engine.config
	reply := codec.Reply{Shard: q.Shard, Caller: q.Caller, Code: codec.CodeFields, Index: c.Epoch, Leader: c.Host}
	tell := func() bool {
		fields, opened := m.CommandFields()
		if reply.Data = []byte(fields); opened {
			p.worker.reply(&reply)
		}
		return opened
	}
	if !tell() && m.HasMachine() {
		p.whenOpen(m, func() { tell() })
	}
}

// whenOpen opens a state machine, and then calls fn and serves the waiting writes. It does
// nothing if that machine is awaited already.
func (p *fieldPoll) whenOpen(m *managedReplica, fn func()) {
	if p.opening[m.id] {
		return
	}
	p.opening[m.id] = true
	m.AfterMachine(func() {
		delete(p.opening, m.id)
		fn()
		p.resume()
	})
}

// learn takes a peer's answer.
func (p *fieldPoll) learn(r *codec.Reply) {
	if m := p.worker.replicas.loaded[r.Shard]; m != nil {
		own, _ := m.CommandFields()
		if peer := p.known[peerKind{r.Leader, m.Spec().Kind, own}]; peer != nil && peer.epoch == r.Index {
			peer.fields, peer.answered = msgpack.FieldSet(r.Data), true
			p.resume()
		}
	}
}
