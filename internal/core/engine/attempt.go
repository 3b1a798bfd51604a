package engine

import (
	"bytes"
	"fmt"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// flights maps the tokens of attempts in flight to their calls. A token is the
// host's epoch, a slot's generation and the slot, so a late reply fits nothing.
type flights struct {
	epoch uint16
	slots []flight
	free  []uint32
}

type flight struct {
	call       *Call
	generation uint32
}

const (
	slotBits = 24
	slotMask = 1<<slotBits - 1
)

func (f *flights) token(slot uint32) uint64 {
	return uint64(f.epoch)<<(2*slotBits) | uint64(f.slots[slot].generation&slotMask)<<slotBits | uint64(slot)
}

// spareToken returns a token that fits no flight, since the budget for requests
// keeps the slots far below the highest 256.
func (f *flights) spareToken(n uint32) uint64 {
	return uint64(f.epoch)<<(2*slotBits) | uint64(n>>8)<<slotBits | (slotMask - uint64(n&0xff))
}

func (f *flights) open(c *Call) uint64 {
	if n := len(f.free); n > 0 {
		c.slot, f.free = f.free[n-1], f.free[:n-1]
	} else {
		c.slot, f.slots = uint32(len(f.slots)), append(f.slots, flight{})
	}
	f.slots[c.slot].call = c
	return f.token(c.slot)
}

func (f *flights) find(token uint64) *Call {
	if slot := uint32(token & slotMask); int(slot) < len(f.slots) && f.token(slot) == token {
		return f.slots[slot].call
	}
	return nil
}

func (f *flights) close(c *Call) {
	f.slots[c.slot] = flight{generation: f.slots[c.slot].generation + 1}
	f.free = append(f.free, c.slot)
}

// attempt sends a call to where its leader is thought to be.
func (w *worker) attempt(c *Call) {
	if c.askingKind = false; c.kind != "" && !w.checkKind(c) {
		return
	}
	target := w.aim(c)
	if target == 0 {
		w.setBack(c, c.route.absence())
		return
	}
	if !c.expose() {
		w.drop(c)
		return
	}
	q := codec.Request{Op: c.op, Command: codec.Command{Data: c.data}}
	m := w.local(c.route)
	if c.detail != nil {
		q.ID, q.Index = c.detail.ID, c.detail.Index
	}
	if c.op == codec.OpWrite {
		q.Index = uint64(w.engine.config.AppVersion())
	}
	switch {
	case c.ordered():
		w.identify(c, m, &q.Command)
	case c.op == codec.OpRead && target != w.engine.config.Host && !c.tried && m != nil && m.Serving():
		// The leader gives only an index, and this host's replica does the reading.
		q.Op, q.Data = codec.OpReadIndex, nil
	}
	w.launch(c, target, &q)
}

// identify gives a write the host's own identity.
func (w *worker) identify(c *Call, m *member, cmd *codec.Command) {
	rt := c.route
	// Until an attempt may have taken effect, each is as good as the first.
	if !c.ambiguous {
		if c.since = rt.index; m != nil {
			c.since = max(c.since, m.Log().Commit())
		}
	}
	// The identity differs by shard, since a split's child inherits its parent's
	// table but may be on another worker, whose sequence numbers are its own.
	cmd.ID = shard.RequestID{Client: w.engine.client + 2*uint64(rt.id), Seq: c.seq, Floor: rt.writes.first.seq, Since: c.since}
	if c.prev != nil {
		cmd.After = c.prev.seq
	}
}

func (w *worker) launch(c *Call, target shard.HostID, q *codec.Request) {
	rt, self := c.route, w.engine.config.Host
	c.target, c.attemptOp, c.sentAt, c.tried = target, q.Op, uint32(w.ticks), true
	if c.ordered() {
		rt.flyingWrites++
	}
	q.Shard, q.Caller = c.shard, codec.Caller{Host: self, Token: w.routes.flights.open(c)}
	c.timing.Launch(q)
	if target != self {
		// A peer that is being removed may still count as live.
		if l := w.link(target); l != nil {
			q.Relay = rt.beyond != 0 && (c.detail == nil || c.detail.At == 0)
			l.sendRequest(q)
		}
	} else if m := w.local(rt); m != nil {
		w.serveAt(m, q)
	} else {
		w.serve(q)
	}
}

// land ends a call's attempt.
func (w *worker) land(c *Call) {
	rt := c.route
	w.routes.flights.close(c)
	c.target = 0
	if c.ordered() {
		if rt.flyingWrites--; rt.flyingWrites == 0 && rt.held && rt.eager {
			w.retry(rt)
		}
	}
}

// setBack leaves a call waiting for its next attempt.
func (w *worker) setBack(c *Call, o obstacle) {
	c.rebuff(o, w.diagnose(c.route))
	c.route.held = c.route.held || c.ordered()
}

// onReply handles the answer to an attempt. It may run inside a replica's
// method, so it never changes one, except to read after a peer's answer.
func (w *worker) onReply(r *codec.Reply) {
	if r.Code == codec.CodeFields {
		w.fields.learn(r)
		return
	}
	c := w.routes.flights.find(r.Caller.Token)
	if c == nil || c.shard != r.Shard {
		w.relayReply(r)
		return
	}
	rt, from := c.route, c.target
	w.land(c)
	rt.index = max(rt.index, r.Index)
	switch {
	case c.askingKind && w.learnKind(c, r):
	case r.Code == codec.CodeOK && c.attemptOp == codec.OpReadIndex:
		w.readAt(c, r.Index)
	case r.Code == codec.CodeOK:
		rt.lostTicks, rt.complaints = 0, complaints{}
		w.drop(c)
		if from == w.engine.config.Host && c.op == codec.OpWrite {
			r.Data = bytes.Clone(r.Data) // the original is in the table of results
		}
		c.finish(r.Data, r.Index, nil)
	case r.Code == codec.CodeExpired && c.ordered() && !c.ambiguous:
		w.setBack(c, noObstacle)
		w.retryQuickly(rt)
	case r.Code >= codec.CodeExpired || r.Code == codec.CodeNotHere && c.detail != nil && c.detail.At != 0:
		w.drop(c)
		c.finish(nil, r.Index, fmt.Errorf("shard %d: %w", c.shard, refusal(c, r)))
	default:
		w.onSetback(c, from, r)
	}
}

func (w *worker) readAt(c *Call, index uint64) {
	if m := w.local(c.route); m != nil && index <= m.Log().Last() {
		w.launch(c, w.engine.config.Host, &codec.Request{Op: codec.OpReadAt, Index: index, Command: codec.Command{Data: c.data}})
	} else {
		// This replica is behind, so the leader had better do the reading.
		w.attempt(c)
	}
}

func refusal(c *Call, r *codec.Reply) error {
	switch {
	case r.Code == codec.CodeExpired && !c.ambiguous:
		return &shard.ExpiredError{Index: r.Index}
	case r.Code == codec.CodeExpired:
		return fmt.Errorf("%w: the shard no longer remembers whether the write ran", shard.ErrOutcomeUnknown)
	case r.Code == codec.CodeNotHere && len(r.Data) == 0:
		return shard.ErrNotFound
	case c.op.Mutates() && (c.ambiguous || r.Code == codec.CodeResultTooLarge):
		return fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, r.Err())
	}
	return r.Err()
}

func (w *worker) onSetback(c *Call, from shard.HostID, r *codec.Reply) {
	rt, o := c.route, noLeader
	c.ambiguous = c.ambiguous || r.Code == codec.CodeUnknown
	elsewhere := r.Code == codec.CodeUnknown || r.Code == codec.CodeNotLeader || r.Code == codec.CodeNotHere
	switch {
	case r.Code == codec.CodeBusy || r.Code == codec.CodeOutOfOrder:
		o = noRoom
	case r.Code == codec.CodeNotHere && len(r.Data) > 0:
		o = failedReplica
	case r.Code == codec.CodeNotHere && w.local(rt) == nil && rt.index == 0:
		o = noReplica
	}
	rt.complaints.note(from, r, w.ticks)
	w.setBack(c, o)
	if !elsewhere || rt.leader != 0 && rt.leader != from {
		return
	}
	rt.leader, rt.beyond = r.Leader, 0
	if r.Leader != 0 && !w.live(r.Leader) && from != w.engine.config.Host {
		rt.leader, rt.beyond = from, r.Leader
	}
	m := w.local(rt)
	if m != nil && m.Raft().Leader == from && from != w.engine.config.Host && !m.doubted {
		m.doubted = true
		w.rouseSoon(m)
	}
	if r.Leader != 0 || m == nil {
		w.retryQuickly(rt)
	}
}

// spareHops is how many quick retries a route gets in a tick, beyond one for each peer.
const spareHops = 2

// retryQuickly skips the wait for the next tick, a few times, so that hosts which
// point at one another cannot keep a call spinning.
func (w *worker) retryQuickly(rt *route) {
	if !rt.eager && rt.hops < len(w.links)+spareHops {
		rt.hops++
		w.retry(rt)
	}
}
