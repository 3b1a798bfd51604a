package engine

import (
	"bytes"
	"cmp"
	"fmt"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// attempts maps the tokens of attempts in flight to their calls. A token is the
// host's epoch, a slot's generation and the slot, so a late reply fits nothing.
type attempts struct {
	epoch uint16
	slots []attemptSlot
	free  []uint32
	// spares counts the tokens that nextSpareToken has given out.
	spares uint32
}

type attemptSlot struct {
	call       *Call
	generation uint32
}

const (
	slotBits = 24
	slotMask = 1<<slotBits - 1
)

func (f *attempts) token(slot uint32) uint64 {
	return uint64(f.epoch)<<(2*slotBits) | uint64(f.slots[slot].generation&slotMask)<<slotBits | uint64(slot)
}

// spareToken returns a token that fits no attempt, since the budget for requests
// keeps the slots far below the highest 256.
func (f *attempts) spareToken(n uint32) uint64 {
	return uint64(f.epoch)<<(2*slotBits) | uint64(n>>8)<<slotBits | (slotMask - uint64(n&0xff))
}

// nextSpareToken returns a spare token that is not in use.
func (f *attempts) nextSpareToken() uint64 {
	f.spares++
	return f.spareToken(f.spares)
}

func (f *attempts) open(c *Call) uint64 {
	if n := len(f.free); n > 0 {
		c.slot, f.free = f.free[n-1], f.free[:n-1]
	} else {
		c.slot, f.slots = uint32(len(f.slots)), append(f.slots, attemptSlot{})
	}
	f.slots[c.slot].call = c
	return f.token(c.slot)
}

func (f *attempts) find(token uint64) *Call {
	if slot := uint32(token & slotMask); int(slot) < len(f.slots) && f.token(slot) == token {
		return f.slots[slot].call
	}
	return nil
}

func (f *attempts) close(c *Call) {
	f.slots[c.slot] = attemptSlot{generation: f.slots[c.slot].generation + 1}
	f.free = append(f.free, c.slot)
}

// attempt sends a call to where its leader is thought to be.
func (r *router) attempt(c *Call) {
	if c.askingKind = false; c.kind != "" && !r.checkKind(c) {
		return
	}
	target := r.chooseTarget(c)
	if target == 0 {
		r.postpone(c, c.route.noTargetObstacle())
		return
	}
	if !c.markMayTakeEffect() {
		r.drop(c)
		return
	}
	var q codec.Request
	q.Op, q.Data = c.op, c.data
	m := r.local(c.route)
	if c.detail != nil {
		q.ID, q.Index = c.detail.ID, c.detail.Index
	}
	if c.op == codec.OpWrite {
		q.Index = uint64(r.w.engine.config.AppVersion())
	}
	switch {
	case c.identifiedByHost():
		r.identify(c, m, &q.Command)
	case c.op == codec.OpRead && target != r.w.self && !c.tried && m != nil && m.Serving():
		// The leader gives only an index, and this host's replica does the reading.
		q.Op, q.Data = codec.OpReadIndex, nil
	}
	r.send(c, target, &q)
}

// identify gives a write the host's own identity.
func (r *router) identify(c *Call, m *managedReplica, cmd *codec.Command) {
	rt := c.route
	// Until an attempt may have taken effect, each is as good as the first.
	if !c.ambiguous {
		if c.since = rt.index; m != nil {
			c.since = max(c.since, m.Log().Commit())
		}
	}
	// No two shards may share a client, since a split's child inherits its parent's table
	// but may be on another worker, whose sequence numbers are its own. A client is never
	// zero, so the one shard that would get zero takes that of shard zero, which cannot exist.
	client := cmp.Or(r.w.engine.client^uint64(rt.id), r.w.engine.client)
	cmd.ID.Client, cmd.ID.Seq, cmd.ID.Floor, cmd.ID.Since = client, c.seq, rt.writes.first.seq, c.since
	if c.prev != nil {
		cmd.After = c.prev.seq
	}
}

func (r *router) send(c *Call, target shard.HostID, q *codec.Request) {
	rt, self := c.route, r.w.self
	c.target, c.attemptOp, c.sentAt, c.tried = target, q.Op, uint32(r.w.ticks), true
	if c.identifiedByHost() {
		rt.writesInFlight++
	}
	q.Shard, q.Caller = c.shard, codec.Caller{Host: self, Token: r.attempts.open(c)}
	c.timing.Launch(q)
	r.w.observer.Attempt(q, c.made)
	if target != self {
		// A peer that is being removed may still count as live.
		if l := r.w.links.to(target); l != nil {
			q.Relay = rt.relays(c)
			l.sendRequest(q)
		}
	} else if m := r.local(rt); m != nil {
		r.w.serveAt(m, q)
	} else {
		r.w.serve(q)
	}
}

// endAttempt ends a call's attempt.
func (r *router) endAttempt(c *Call) {
	rt := c.route
	r.attempts.close(c)
	c.target = 0
	if c.identifiedByHost() {
		if rt.writesInFlight--; rt.writesInFlight == 0 && rt.writesPaused && rt.retryAtOnce {
			r.retry(rt)
		}
	}
}

// postpone leaves a call waiting for its next attempt.
func (r *router) postpone(c *Call, o obstacle) {
	c.noteObstacle(o, r.diagnose(c.route))
	c.route.writesPaused = c.route.writesPaused || c.identifiedByHost()
}

// onReply handles the answer to an attempt. It may run inside a replica's
// method, so it never changes one, except to read after a peer's answer.
func (r *router) onReply(reply *codec.Reply) {
	if reply.Code == codec.CodeFields {
		r.w.fields.learn(reply)
		return
	}
	c := r.attempts.find(reply.Caller.Token)
	if c == nil || c.shard != reply.Shard {
		if !r.onAnswer(reply) {
			r.w.relays.onReply(reply)
		}
		return
	}
	rt, from := c.route, c.target
	r.endAttempt(c)
	rt.index = max(rt.index, reply.Index)
	switch {
	case c.askingKind && r.learnKind(c, reply):
	case reply.Code == codec.CodeOK && c.attemptOp == codec.OpReadIndex && c.op == codec.OpRead:
		r.readAt(c, reply.Index)
	case reply.Code == codec.CodeOK:
		rt.leaderlessTicks, rt.refusals = 0, refusals{}
		r.drop(c)
		if from == r.w.self && c.op == codec.OpWrite {
			reply.Data = bytes.Clone(reply.Data) // the original is in the table of results
		}
		c.finish(reply.Data, reply.Index, nil)
	case reply.Code == codec.CodeExpired && c.identifiedByHost() && !c.ambiguous:
		r.postpone(c, noObstacle)
		r.retryQuickly(rt)
	case reply.Code >= codec.CodeExpired || reply.Code == codec.CodeNotHere && c.detail != nil && c.detail.At != 0:
		r.drop(c)
		c.finish(nil, reply.Index, fmt.Errorf("shard %d: %w", c.shard, refusalError(c, reply)))
	default:
		r.onRetryable(c, from, reply)
	}
}

func (r *router) readAt(c *Call, index uint64) {
	if m := r.local(c.route); m != nil && index <= m.Log().Last() {
		r.send(c, r.w.self, &codec.Request{Op: codec.OpReadAt, Index: index, Command: codec.Command{Data: c.data}})
	} else {
		// This replica is behind, so the leader had better do the reading.
		r.attempt(c)
	}
}

func refusalError(c *Call, reply *codec.Reply) error {
	switch {
	case reply.Code == codec.CodeExpired && !c.ambiguous:
		return &shard.ExpiredError{Index: reply.Index}
	case reply.Code == codec.CodeExpired:
		return fmt.Errorf("%w: the shard no longer remembers whether the write ran", shard.ErrOutcomeUnknown)
	case reply.Code == codec.CodeNotHere && len(reply.Data) == 0:
		return shard.ErrNotFound
	case c.op.Mutates() && (c.ambiguous || reply.Code == codec.CodeResultTooLarge):
		return fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, reply.Err())
	}
	return reply.Err()
}

func (r *router) onRetryable(c *Call, from shard.HostID, reply *codec.Reply) {
	rt, o := c.route, noLeader
	c.ambiguous = c.ambiguous || reply.Code == codec.CodeUnknown
	elsewhere := reply.Code == codec.CodeUnknown || reply.Code == codec.CodeNotLeader || reply.Code == codec.CodeNotHere
	switch {
	case reply.Code == codec.CodeBusy || reply.Code == codec.CodeOutOfOrder:
		o = noRoom
	case reply.Code == codec.CodeNotHere && len(reply.Data) > 0:
		o = failedReplica
	case reply.Code == codec.CodeNotHere && r.local(rt) == nil && rt.index == 0:
		o = noReplica
	}
	rt.refusals.note(from, reply, r.w.ticks)
	r.postpone(c, o)
	if !elsewhere || rt.leader != 0 && rt.leader != from {
		return
	}
	rt.leader, rt.unreachableLeader = reply.Leader, 0
	if reply.Leader != 0 && !r.w.links.live(reply.Leader) && from != r.w.self {
		rt.leader, rt.unreachableLeader = from, reply.Leader
	}
	m := r.local(rt)
	if m != nil && m.Leader() == from && from != r.w.self && !m.leaderInDoubt {
		m.leaderInDoubt = true
		r.w.waker.wakeSoon(m)
	}
	if reply.Leader != 0 || m == nil {
		r.retryQuickly(rt)
	}
}

// extraQuickRetries is how many quick retries a route gets in a tick, beyond one for each peer.
const extraQuickRetries = 2

// retryQuickly skips the wait for the next tick, a few times, so that hosts which
// point at one another cannot keep a call spinning.
func (r *router) retryQuickly(rt *route) {
	if !rt.retryAtOnce && rt.quickRetries < len(r.w.links.all)+extraQuickRetries {
		rt.quickRetries++
		r.retry(rt)
	}
}
