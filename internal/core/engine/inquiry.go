package engine

import (
	"slices"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

const (
	// inquiryTicks is how long an inquiry takes on a quick link. It begins so much
	// before an attempt's time is up.
	inquiryTicks = 3
	// repeatTicks is how long a question may go unanswered before it is asked again.
	repeatTicks = 3
)

// An inquiry finds out whether the overdue attempts at one peer are lost, or only slow.
// No timeout can tell, since a large write may spend any time on a slow link, first on
// its way to the leader and then on its way to the followers.
//
// So the host asks for the shard's status, which hosts of every level give. A shard's
// requests and replies stay in order between two hosts. An answer therefore shows that
// the attempts before the question, and the replies before the answer, have arrived or
// never will.
type inquiry struct {
	peer  shard.HostID
	relay bool
	step  inquiryStep
	// began is the tick at which the attempts in question were overdue.
	began uint32
	// token is shared by the questions of one step, and is zero until the first.
	token   uint64
	askedAt uint32
	// last is an index at or after the attempts' entries.
	last uint64
}

// An inquiryStep is what the next answer will show.
type inquiryStep uint8

const (
	attemptsArrived inquiryStep = iota // but the leader may still be gathering them into an entry
	attemptsLogged
	attemptsApplied // once the status says so
	repliesArrived
)

// overdue reports whether, at a tick, the call's attempt had gone unanswered for too long.
func (c *Call) overdue(tick uint32) bool {
	return int32(tick-c.sentAt) >= attemptTicks<<c.timeouts-inquiryTicks
}

func (q *inquiry) concerns(c *Call) bool { return c.target == q.peer && c.overdue(q.began) }

// inquire begins the inquiries that a route needs, and asks the questions that are due.
func (r *router) inquire(rt *route) {
	now := uint32(r.w.ticks)
	rt.inquiries = slices.DeleteFunc(rt.inquiries, func(q inquiry) bool { return !rt.has(q.concerns) })
	r.recall(rt, func(c *Call) bool {
		if !c.overdue(now) || slices.ContainsFunc(rt.inquiries, func(q inquiry) bool { return q.peer == c.target }) {
			return false
		}
		if !r.w.links.live(c.target) {
			return true
		}
		rt.inquiries = append(rt.inquiries, inquiry{peer: c.target, relay: rt.relays(c), began: now})
		return false
	})
	for i := range rt.inquiries {
		q := &rt.inquiries[i]
		if q.token == 0 {
			q.token = r.attempts.nextSpareToken()
		} else if now-q.askedAt < repeatTicks {
			continue
		}
		q.askedAt = now
		if l := r.w.links.to(q.peer); l != nil {
			l.sendRequest(&codec.Request{Shard: rt.id, Op: codec.OpStatus, Relay: q.relay, Caller: codec.Caller{Host: r.w.self, Token: q.token}})
		}
	}
}

// onAnswer reports whether a reply answers an inquiry. After the last answer, the
// attempts that still have no reply are made again.
func (r *router) onAnswer(reply *codec.Reply) bool {
	rt := r.byShard[reply.Shard]
	if rt == nil {
		return false
	}
	i := slices.IndexFunc(rt.inquiries, func(q inquiry) bool { return q.token != 0 && q.token == reply.Caller.Token })
	if i < 0 {
		return false
	}
	if q := &rt.inquiries[i]; q.advance(reply, r.w.engine.config.Level()) {
		r.recall(rt, func(c *Call) bool {
			lost := q.concerns(c)
			if lost {
				c.timeouts = min(c.timeouts+1, 3)
			}
			return lost
		})
		rt.inquiries = slices.Delete(rt.inquiries, i, i+1)
	}
	return true
}

// advance takes an answer, and reports whether there is nothing more to wait for.
func (q *inquiry) advance(reply *codec.Reply, clusterLevel uint32) (over bool) {
	if reply.Code != codec.CodeOK || q.step == repliesArrived {
		return true
	}
	s, err := codec.DecodeStatus(reply.Data)
	if err != nil || s.StuckIn != "" {
		return true
	}
	if clusterLevel == level.First {
		// The status does not say whether the state machine is stuck, and another attempt will.
		s.Applied = s.Commit
	}
	if q.step == attemptsLogged {
		q.last, q.step = s.Last, attemptsApplied
	}
	if q.step == attemptsArrived || s.Applied >= q.last {
		q.step++
	}
	q.token = 0
	return false
}
