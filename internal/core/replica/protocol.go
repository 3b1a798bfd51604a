package replica

import (
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// nodeEnv is the [raft.Env] of a replica's node. Most of it is the worker's.
type nodeEnv struct {
	Worker
	r *Replica
}

func (e nodeEnv) Send(m raft.Message) {
	msg := codec.Message{Shard: e.r.id, Message: m}
	if m.Kind == raft.MsgAppend {
		msg.Pinned = e.r.needsLowHost(m.To.Host)
	}
	if len(m.Splits) > 0 {
		msg.FitSplits(e.r.shared.Level())
	}
	e.Worker.Send(msg)
}

func (e nodeEnv) SendSnapshot(to raft.Addr) { e.r.ensureOptional().sender.send(to) }

func (e nodeEnv) ReadEntries(to raft.Addr, after uint64) bool {
	return e.r.retention.readEntries(to, after)
}

func (e nodeEnv) Leaving(h shard.HostID) bool {
	return e.r.Health(h) != codec.Healthy || e.r.SparesDisk(h) || e.Worker.Leaving(h)
}

// The methods below are those of [raft.Node] that the engine needs. After any that
// changes the node, it must call Flush.

// Leading reports whether the replica leads its shard.
func (r *Replica) Leading() bool { return r.node.Leading() }

// Leader returns the leader's host, or zero when none is known.
func (r *Replica) Leader() shard.HostID { return r.node.Leader() }

// Term returns the replica's current term.
func (r *Replica) Term() uint64 { return r.node.Term() }

// Asleep reports whether the replica needs no ticks.
func (r *Replica) Asleep() bool { return r.node.Asleep() }

// Self returns the replica's ID.
func (r *Replica) Self() raft.ReplicaID { return r.self }

// CheckLeader wakes the replica, and has it make sure that the shard has a leader.
func (r *Replica) CheckLeader() {
	if r.opening != nil {
		r.opening.checkLeader = true
	} else {
		r.node.CheckLeader()
	}
}

// PeerDown tells of a host that is silent or has restarted. True asks for CheckLeader.
func (r *Replica) PeerDown(h shard.HostID) bool {
	r.health.forget(h)
	return r.node.PeerDown(h)
}

// PeerUp tells of a host that is heard again. True asks for CheckLeader.
func (r *Replica) PeerUp(h shard.HostID) bool { return r.node.PeerUp(h) }

// SleepsInStep reports whether the replica sleeps with its leader, or with all its followers.
func (r *Replica) SleepsInStep() bool { return r.node.SleepsInStep() }

// Synced reports that the record which Store was given with seq is durable.
func (r *Replica) Synced(seq uint64) { r.node.Synced(seq) }

// HandOver starts a transfer of leadership to a host, or with zero to the best successor.
func (r *Replica) HandOver(to shard.HostID) bool { return r.node.HandOver(to) }

// HasSuccessor reports whether the replica leads, and could hand over.
func (r *Replica) HasSuccessor() bool { return r.node.HasSuccessor() }

// BetterLeader returns the host that should lead instead, for balance, or zero.
func (r *Replica) BetterLeader() shard.HostID { return r.node.BetterLeader() }

// LeadsOutOfTurn reports whether the replica leads although balance asks for another.
func (r *Replica) LeadsOutOfTurn() bool { return r.node.LeadsOutOfTurn() }

// MinMatch returns the index up to which every member holds the log.
func (r *Replica) MinMatch() uint64 { return r.node.MinMatch() }

// Outpaced returns a follower that is catching up too slowly ever to finish, if any.
func (r *Replica) Outpaced() raft.Addr { return r.node.Outpaced() }

// FinalState describes the log of a replica whose whole shard is being removed.
func (r *Replica) FinalState() raft.FinalState { return r.node.FinalState() }

// Survey describes the replica, for a plan to force its shard.
func (r *Replica) Survey() raft.Survey {
	s := r.node.Survey()
	s.Failed = r.stopped
	return s
}

// Force has the replica append a configuration although it does not lead.
func (r *Replica) Force(c *raft.Config, term uint64) { r.node.Force(c, term) }
