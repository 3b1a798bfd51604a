package engine

import (
	"fmt"
	"slices"

	"github.com/rafthost/raft-host/internal/base/kinds"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// ExpectKind comes before Submit, and has the call refused unless its shard runs the
// shard.Kind of this name. The empty name expects nothing.
func (c *Call) ExpectKind(name string) { c.kind = name }

// shardKind is what a host has learned of a shard's kind, which never changes.
type shardKind struct {
	// name is the one that the shard was created with, or empty if it is not known.
	name string
	// machine is asked for only when a call expects another name, since a Kind may
	// be registered under a name that is not its own.
	machine *machineKind
}

// machineKind is a replica's answer to a codec.KindQuery.
type machineKind struct {
	names []string
	typed bool
}

func (k shardKind) matches(name string) bool {
	switch {
	case name == k.name:
		return true
	case k.machine == nil:
		return false
	case k.machine.typed && len(k.machine.names) == 0:
		// The replica cannot say which Kind it runs. Take it for this one under
		// another name, unless that name is another Kind's own.
		return !kinds.Declared(k.name)
	}
	return slices.Contains(k.machine.names, name)
}

// checkKind reports whether a call may go to its shard. If not, it has refused the
// call, or has spent the attempt on asking for the shard's kind.
func (r *router) checkKind(c *Call) bool {
	rt := c.route
	m := r.local(rt)
	if rt.kind.name == "" && m != nil {
		rt.kind.name = m.Spec().Kind
	}
	if rt.kind.matches(c.kind) {
		return true
	}
	if rt.kind.machine != nil {
		r.drop(c)
		c.finish(nil, rt.index, fmt.Errorf("shard %d is of kind %q, not %q: %w", c.shard, rt.kind.name, c.kind, shard.ErrUndecodable))
		return false
	}
	q := codec.Request{Op: codec.OpStatus, Index: codec.StatusOfAnyReplica}
	if rt.kind.name != "" {
		q = codec.Request{Op: codec.OpReadStale, Command: codec.Command{Data: []byte(codec.KindQuery)}}
	}
	target := r.w.self
	if m == nil || !m.Serving() || c.tried {
		target = r.chooseTarget(c)
	}
	if target == 0 {
		r.postpone(c, rt.noTargetObstacle())
		return false
	}
	// Later writes wait behind this one, as after a setback.
	rt.writesPaused, c.askingKind = rt.writesPaused || c.identifiedByHost(), true
	r.send(c, target, &q)
	return false
}

// learnKind takes the reply to checkKind's question, and reports whether that is all
// there is to do with it.
func (r *router) learnKind(c *Call, reply *codec.Reply) bool {
	rt := c.route
	switch {
	case c.attemptOp == codec.OpStatus && reply.Code == codec.CodeOK:
		status, err := codec.DecodeStatus(reply.Data)
		if err != nil || status.Kind == "" {
			reply.Code = codec.CodeNotYet
			return false
		}
		rt.kind.name = status.Kind
	case c.attemptOp == codec.OpStatus && reply.Code == codec.CodeNotLeader && c.op == codec.OpReadStale && !r.w.links.live(reply.Leader):
		// In the first release only a leader tells, and a stale read must not need one.
		c.kind = ""
	case reply.Code == codec.CodeOK || reply.Code == codec.CodeQuery || reply.Code == codec.CodeResultTooLarge:
		names, typed := codec.DecodeKindNames(reply.Data)
		rt.kind.machine = &machineKind{names, typed}
	case reply.Code == codec.CodeUnknown:
		reply.Code = codec.CodeNotLeader // the question has no effect to be in doubt about
		return false
	default:
		return false
	}
	r.postpone(c, noObstacle)
	r.retry(rt)
	return true
}
