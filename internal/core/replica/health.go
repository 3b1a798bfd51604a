package replica

import (
	"fmt"
	"slices"
	"strings"

	"github.com/rafthost/raft-host/internal/base/level"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// A replica whose state machine is stuck still votes and stores entries, since the
// shard may need it for a quorum. It gives up leadership if a healthy voter can take
// it, and is not handed any. A replica that has failed does nothing at all.
//
// Both tell the other members, again and again, in notices that expire. A notice
// rides on a MsgResign of term zero, which changes nothing in the protocol and wakes
// nobody. Level 1 has no notices. There a stuck replica only declines the leadership
// that it is offered, and the leader tries another voter next.

// health is what a replica knows of its own state machine and the other members'.
type health struct {
	hang    *Hang // nil unless its own is stuck
	notices []notice
}

type notice struct {
	from    raft.Addr
	health  codec.Health
	expires uint64 // a tick of the worker's
}

// Owns reports whether a hang is in this replica's state machine, and not in that of
// an earlier replica of the shard.
func (r *Replica) Owns(h *Hang) bool { return h.machine == r.machine }

// SetHang says in which call the state machine is stuck, or with nil that it is not.
func (r *Replica) SetHang(h *Hang) {
	was := r.hang()
	r.extra().health.hang = h
	switch {
	case r.stopped:
	case was == nil && h != nil:
		r.notify(Event{Kind: Stuck, Err: fmt.Errorf("shard %d: %w in %s", r.id, shard.ErrStuck, h.Method)})
	case was != nil && h == nil:
		r.notify(Event{Kind: Recovered})
	}
}

func (r *Replica) hang() *Hang {
	if r.rare == nil {
		return nil
	}
	return r.rare.health.hang
}

// Blocked reports whether the state machine is stuck, and takes no step meanwhile.
func (r *Replica) Blocked() bool {
	h := r.hang()
	return h != nil && h.Blocking
}

// Health returns what is known of the member on a host, which may be this one.
func (r *Replica) Health(h shard.HostID) codec.Health {
	switch self := h == r.shared.Host; {
	case self && r.failure != nil:
		return codec.Failed
	case self && r.hang() != nil:
		return codec.Stuck
	case r.rare == nil:
		return codec.Healthy
	}
	for _, n := range r.rare.health.notices {
		if m, _ := r.Log().Config().On(h); m.Addr == n.from && r.worker.Ticks() < n.expires {
			return n.health
		}
	}
	return codec.Healthy
}

// SendHealth tells the other members that this replica is stuck or has failed. They
// believe it for the given number of ticks.
func (r *Replica) SendHealth(ticks int) {
	if r.shared.Level() == level.First {
		return
	}
	notice := codec.Message{Shard: r.id, Health: r.Health(r.shared.Host), HealthTicks: uint32(ticks)}
	for _, m := range r.Log().Config().Members {
		if m.Host != r.shared.Host && r.worker.Silence(m.Host) < raft.ElectionTicks {
			// It names no replica, since this one's configuration may be out of date.
			notice.Message = raft.Message{Kind: raft.MsgResign, From: r.Raft().Self, To: raft.Addr{Host: m.Host}}
			r.worker.Send(notice)
		}
	}
}

func (r *Replica) noteHealth(m *codec.Message) {
	r.forgetHealth(m.From.Host)
	h := &r.extra().health
	h.notices = append(h.notices, notice{m.From, m.Health, r.worker.Ticks() + uint64(m.HealthTicks)})
}

// forgetHealth drops the notice from a host, which may have restarted.
func (r *Replica) forgetHealth(h shard.HostID) {
	if x := r.rare; x != nil {
		x.health.notices = slices.DeleteFunc(x.health.notices, func(n notice) bool { return n.from.Host == h })
	}
}

// describeHealth adds to a status what the protocol cannot see. To the protocol, a
// sleeping follower is reachable for as long as its host is.
func (r *Replica) describeHealth(s *shard.Status) {
	if h := r.hang(); h != nil {
		s.StuckIn = h.Method
	}
	for i, m := range r.Log().Config().Members {
		p, health := &s.Members[i], r.Health(m.Host)
		p.Stuck = health == codec.Stuck
		if health != codec.Failed || !p.Reachable {
			continue
		}
		p.Reachable = false
		if m.Before == raft.Voter {
			s.OldSide.Reachable--
		}
		if m.After == raft.Voter {
			s.NewSide.Reachable--
		}
	}
}

// WhereStuck says in which call and on which hosts the shard's state machine is
// stuck. This replica's must be.
func (r *Replica) WhereStuck() string {
	text := fmt.Sprintf("%v in %s on %s", shard.ErrStuck, r.hang().Method, r.shared.NameHosts(r.shared.Host))
	var others []shard.HostID
	for _, m := range r.Log().Config().Members {
		if m.Host != r.shared.Host && r.Health(m.Host) == codec.Stuck {
			others = append(others, m.Host)
		}
	}
	if len(others) > 0 {
		text += ", and also on " + r.shared.NameHosts(others...)
	}
	return text
}

// checkFitToLead refuses to hand leadership to a member that could not use it.
func (r *Replica) checkFitToLead(h shard.HostID) error {
	switch health := r.Health(h); {
	case !r.Raft().Leading || h == r.shared.Host:
	case health == codec.Stuck:
		return fmt.Errorf("%w on %s", shard.ErrStuck, r.shared.NameHosts(h))
	case health == codec.Failed:
		return fmt.Errorf("%w on %s", shard.ErrReplicaFailed, r.shared.NameHosts(h))
	}
	return nil
}

// MissingQuorum says which voters the shard lacks for a quorum, as this replica sees
// it. It is empty if the shard has a leader, or enough voters to elect one.
func (r *Replica) MissingQuorum() string {
	if r.Raft().Leader != 0 || len(r.Log().Config().Members) == 0 {
		return ""
	}
	s := r.Status()
	joint := s.Membership.Phase == shard.Joint
	if s.OldSide.HasMajority() && (!joint || s.NewSide.HasMajority()) {
		return ""
	}
	var unreachable, failed []shard.HostID
	for i, m := range r.Log().Config().Members {
		switch votes := m.Before == raft.Voter || joint && m.After == raft.Voter; {
		case !votes || s.Members[i].Reachable:
		case r.Health(m.Host) == codec.Failed:
			failed = append(failed, m.Host)
		default:
			unreachable = append(unreachable, m.Host)
		}
	}
	var reasons []string
	if len(unreachable) > 0 {
		reasons = append(reasons, r.shared.HostName(r.shared.Host)+" cannot reach "+r.shared.NameHosts(unreachable...))
	}
	if len(failed) > 0 {
		reasons = append(reasons, "the replica has stopped on "+r.shared.NameHosts(failed...))
	}
	return fmt.Sprintf("%v: %s", shard.ErrNoQuorum, strings.Join(reasons, ", and "))
}

// NameHosts words a list of at least one host, as in "hosts a, b and c".
func (s *Shared) NameHosts(hosts ...shard.HostID) string {
	names := make([]string, len(hosts))
	for i, h := range hosts {
		names[i] = s.HostName(h)
	}
	slices.Sort(names)
	last := len(names) - 1
	if last == 0 {
		return "host " + names[0]
	}
	return "hosts " + strings.Join(names[:last], ", ") + " and " + names[last]
}
