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
	r       *Replica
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
func (hs *health) SetHang(h *Hang) {
	was := hs.hang
	hs.hang = h
	switch {
	case hs.r.stopped:
	case was == nil && h != nil:
		hs.r.notify(Event{Kind: Stuck, Err: fmt.Errorf("shard %d: %w in %s", hs.r.id, shard.ErrStuck, h.Method)})
	case was != nil && h == nil:
		hs.r.notify(Event{Kind: Recovered})
	}
}

// Blocked reports whether the state machine is stuck, and takes no step meanwhile.
func (hs *health) Blocked() bool {
	h := hs.hang
	return h != nil && h.Blocking
}

// Health returns what is known of the member on a host, which may be this one.
func (hs *health) Health(h shard.HostID) codec.Health {
	switch self := h == hs.r.shared.Host; {
	case self && hs.r.failure != nil:
		return codec.Failed
	case self && hs.hang != nil:
		return codec.Stuck
	}
	for _, n := range hs.notices {
		if m, _ := hs.r.Log().Config().On(h); m.Addr == n.from && hs.r.worker.Ticks() < n.expires {
			return n.health
		}
	}
	return codec.Healthy
}

// SendHealth tells the other members that this replica is stuck or has failed. They
// believe it for the given number of ticks.
func (hs *health) SendHealth(ticks int) {
	if hs.r.shared.Level() == level.First {
		return
	}
	notice := codec.Message{Shard: hs.r.id, Health: hs.Health(hs.r.shared.Host), HealthTicks: uint32(ticks)}
	for _, m := range hs.r.Log().Config().Members {
		if m.Host != hs.r.shared.Host && hs.r.worker.Silence(m.Host) < raft.ElectionTicks {
			// It names no replica, since this one's configuration may be out of date.
			notice.Message = raft.Message{Kind: raft.MsgResign, From: hs.r.Raft().Self, To: raft.Addr{Host: m.Host}}
			hs.r.worker.Send(notice)
		}
	}
}

func (hs *health) note(m *codec.Message) {
	hs.forget(m.From.Host)
	hs.notices = append(hs.notices, notice{m.From, m.Health, hs.r.worker.Ticks() + uint64(m.HealthTicks)})
}

// forget drops the notice from a host, which may have restarted.
func (hs *health) forget(h shard.HostID) {
	hs.notices = slices.DeleteFunc(hs.notices, func(n notice) bool { return n.from.Host == h })
}

// describe adds to a status what the protocol cannot see. To the protocol, a
// sleeping follower is reachable for as long as its host is.
func (hs *health) describe(s *shard.Status) {
	if h := hs.hang; h != nil {
		s.StuckIn = h.Method
	}
	for i, m := range hs.r.Log().Config().Members {
		p, health := &s.Members[i], hs.Health(m.Host)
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
func (hs *health) WhereStuck() string {
	text := fmt.Sprintf("%v in %s on %s", shard.ErrStuck, hs.hang.Method, hs.r.shared.NameHosts(hs.r.shared.Host))
	var others []shard.HostID
	for _, m := range hs.r.Log().Config().Members {
		if m.Host != hs.r.shared.Host && hs.Health(m.Host) == codec.Stuck {
			others = append(others, m.Host)
		}
	}
	if len(others) > 0 {
		text += ", and also on " + hs.r.shared.NameHosts(others...)
	}
	return text
}

// checkFitToLead refuses to hand leadership to a member that could not use it.
func (hs *health) checkFitToLead(h shard.HostID) error {
	switch health := hs.Health(h); {
	case !hs.r.Leading() || h == hs.r.shared.Host:
	case health == codec.Stuck:
		return fmt.Errorf("%w on %s", shard.ErrStuck, hs.r.shared.NameHosts(h))
	case health == codec.Failed:
		return fmt.Errorf("%w on %s", shard.ErrReplicaFailed, hs.r.shared.NameHosts(h))
	}
	return nil
}

// MissingQuorum says which voters the shard lacks for a quorum, as this replica sees
// it. It is empty if the shard has a leader, or enough voters to elect one.
func (hs *health) MissingQuorum() string {
	if hs.r.Leader() != 0 || len(hs.r.Log().Config().Members) == 0 {
		return ""
	}
	s := hs.r.Status()
	joint := s.Membership.Phase == shard.Joint
	if s.OldSide.HasMajority() && (!joint || s.NewSide.HasMajority()) {
		return ""
	}
	var unreachable, failed []shard.HostID
	for i, m := range hs.r.Log().Config().Members {
		switch votes := m.Before == raft.Voter || joint && m.After == raft.Voter; {
		case !votes || s.Members[i].Reachable:
		case hs.Health(m.Host) == codec.Failed:
			failed = append(failed, m.Host)
		default:
			unreachable = append(unreachable, m.Host)
		}
	}
	var reasons []string
	if len(unreachable) > 0 {
		reasons = append(reasons, hs.r.shared.HostName(hs.r.shared.Host)+" cannot reach "+hs.r.shared.NameHosts(unreachable...))
	}
	if len(failed) > 0 {
		reasons = append(reasons, "the replica has stopped on "+hs.r.shared.NameHosts(failed...))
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
